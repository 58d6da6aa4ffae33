"""The real llama.cpp as a server on the loopback address, and small tokenizers of each kind that it knows."""

import contextlib
import itertools
import json
import os
import urllib.error
import urllib.request

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from servers import free_port, needs, serving

# By default llama.cpp rounds keys and values to fp16.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
TEXTS = [
    "Déjà vu: the naïve café's crème brûlée, São Paulo, Straße, Ångström.",
    "def f(x):\n\tif x >= 1234567:\n        return {'a': [x**2, 3.14159]}  # it's OK\r\n\r\n    path = 'a/b//c';\n/",
    "two  spaces,   three,\u00a0a hard one \n \n\n and some at the end   ",
    "I'LL say we've DON'T camelCaseWords HTTPServer 2024-01-31 x86_64",
    "Привет, мир! 你好，世界。 こんにちは 🙂👍🏽 ½ ٣",  # noqa: RUF001
    "\n\nafter new lines",
]
UNSEEN = "Ünseen ŵords: ∑ 𝔘 한국어 98765"  # noqa: RUF001


class Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __call__(self, route, **body):
        request = urllib.request.Request(f"{self._url}/{route}", json.dumps(body).encode() if body else None)
        try:
            with self._opener.open(request, timeout=300) as reply:
                return json.loads(reply.read().decode(errors="replace"))
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self("health")

    def tokenize(self, text):
        """The ids of a prompt."""
        return self("tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def chat_ids(self, messages, **more):
        return self.tokenize(self("apply-template", messages=messages, **more)["prompt"])

    def greedy(self, prompt, count, **more):
        return self("completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True, **more)


@contextlib.contextmanager
def llama_server(file, *flags):
    server = Server(port := free_port())
    argv = [needs("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", port, "--offline", "--no-ui"]
    argv += ["--threads", 1, "--threads-http", 1, "--parallel", 1, "--no-warmup", "--fit", "off", *flags]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with serving(argv, file.with_suffix(".log"), server.is_ready, env=env):
        yield server


def _trained(pre_tokenizer, size, alphabet=()):
    """The vocabulary and the merges of a BPE of `TEXTS`."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=size, initial_alphabet=list(alphabet), show_progress=False)
    )
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(pair) for pair in model["merges"]]


def byte_level_vocabulary():
    """Its merges cross the borders of words, so that any other way to split a text gives other ids."""
    whole_texts = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _trained(whole_texts, 330, pre_tokenizers.ByteLevel.alphabet())
    for text in TEXTS:
        ((characters, _),) = whole_texts.pre_tokenize_str(text)
        for pair in itertools.pairwise(characters):
            if "".join(pair) not in tokens:
                tokens.append("".join(pair))
                merges.append(pair)
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def sentencepiece_vocabulary(*special):
    tokens, merges = _trained(pre_tokenizers.Metaspace(split=False), 260)
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *tokens]
    return {"vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges}


def byte_level(*steps, use_regex=False, ignore_merges=False, **settings):
    """Transformers' tokenizer that splits text by `steps`, and puts BOS before it. A string is a pattern."""
    import transformers

    backend = tokenizers.Tokenizer(models.BPE(**byte_level_vocabulary(), ignore_merges=ignore_merges))
    steps = [pre_tokenizers.Split(tokenizers.Regex(one), "isolated") if isinstance(one, str) else one for one in steps]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|first|>", "<|last|>"])
    bos = ("<|first|>", backend.token_to_id("<|first|>"))
    backend.post_processor = processors.TemplateProcessing(single="<|first|> $A", special_tokens=[bos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|first|>", eos_token="<|last|>", **settings
    )
