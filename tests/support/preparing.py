"""For tests of what is learned from a file: a model folder with no weights, and `maxtrn prepare --show` on it."""

import json
import re

import tokenizers

from helpers import cli
from maxtrn.tokenizers.tokenizer import ByteTokenizer

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}BODY{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_CONFIG = {
    **{"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 384, "hidden_size": 32},
    **{"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 4096},
}
# The ways in which published templates spell their special tokens.
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<\w+_of_(?:turn|utterance)>|\[/?[A-Z_]{4,}\]")


def chatml(body="{{ m.content }}", before=""):
    """A ChatML template that writes each turn `m` as `body`."""
    return before + CHATML.replace("BODY", body)


def model_folder(folder, template, **settings):
    """Writes a config, and a tokenizer of bytes that has `template` and the special tokens that it spells."""
    folder.mkdir(exist_ok=True)
    backend = ByteTokenizer().library()
    backend.add_special_tokens(sorted(set(_SPECIAL.findall(template or ""))))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 256)])
    backend.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**names, "chat_template": template, **settings}))
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    return folder


def shown(capsys, *arguments):
    """The examples that `maxtrn prepare ARGUMENTS` shows."""
    status, out, err = cli(capsys, "prepare", *arguments, "--show", 9999)
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]
