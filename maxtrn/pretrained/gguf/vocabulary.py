"""Describes a tokenizer to llama.cpp, which has its own implementation of each kind that it knows.

Those are a byte-level BPE that splits text by one of a fixed list of patterns, and SentencePiece's BPE. Any other would
give the model other ids than it was trained on, and is refused.
"""

import json

import gguf

from maxtrn.errors import InputError, listing
from maxtrn.logs import log
from maxtrn.pretrained.gguf.templates import add_templates, start_of_chat
from maxtrn.storage.files import JsonObject
from maxtrn.tokenizers.tiktoken_ranks import PATTERNS
from maxtrn.tokenizers.tokenizer import Tokenizer

_SPACE = "\u2581"  # SentencePiece's sign for one.
_DIGIT = r"\p{N}"
_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# llama.cpp's name for each series of patterns, and for whether a word that is a token is taken without merging.
_SPLITTERS = {
    ((PATTERNS["gpt2"],), False): "gpt-2",
    ((_DIGIT, PATTERNS["gpt2"]), False): "smollm",
    ((PATTERNS["cl100k"],), True): "llama-bpe",
    ((PATTERNS["cl100k"],), False): "dbrx",
    ((PATTERNS["cl100k"].replace(_DIGIT + "{1,3}", _DIGIT),), False): "qwen2",
    ((PATTERNS["o200k"].replace(_DIGIT + "{1,3}", _DIGIT).replace(_CONTRACTIONS + "?", ""),), True): "tekken",
    # In a vocabulary from tiktoken, merging reaches every word that is a token.
    ((PATTERNS["gpt2"],), True): "gpt-2",
    ((PATTERNS["o200k"],), True): "gpt-4o",
    ((PATTERNS["o200k"],), False): "gpt-4o",
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int, stops: list[int]) -> None:
    """Adds the tokens, the rules that split a text into them, the chat template and the ids that end a reply."""
    definition = json.loads(tokenizer.framing.to_str())
    model = definition["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _unsupported(f"is a {model['type']} with no counterpart there")
    if max(*model["vocab"].values(), tokenizer.bos, tokenizer.eos) >= vocab_size:
        raise _unsupported(f"has more tokens than the model's {vocab_size:,}")
    if any("\0" in text and len(text) > 1 for text in model["vocab"]):  # llama.cpp would cut it off there.
        raise _unsupported("has a NUL within a token")
    added = definition["added_tokens"]
    if fussy := [token["content"] for token in added if token["lstrip"] or token["rstrip"] or token["single_word"]]:
        raise _unsupported(f"has lstrip, rstrip or single_word on {listing(fussy)}")
    chat = start_of_chat(tokenizer)
    chat_needs_space = False
    if model.get("byte_fallback"):
        prefix = _space_prefix(definition)
        _add_sentencepiece(writer, model, vocab_size)
        _add_space_prefix(writer, prefix, has_chats=chat is not None)
        if prefix == "first" and chat is not None:
            chat_needs_space = not chat.startswith((" ", *(token["content"] for token in added)))
    else:
        _add_byte_level(writer, definition)
    _add_tokens(writer, definition, vocab_size)
    _add_framing(writer, tokenizer, chat)
    if (pad := tokenizer.special("pad_token")) is not None and pad < vocab_size:
        writer.add_pad_token_id(pad)
    _add_stops(writer, tokenizer, stops)
    add_templates(writer, tokenizer, chat_needs_space)


def _unsupported(reason: str) -> InputError:
    return InputError(f"llama.cpp cannot tokenize as this model's tokenizer does, which {reason}. Use --format hf.")


def _steps(stage: JsonObject | None) -> list[JsonObject]:
    """Returns the steps of a normalizer or a pre-tokenizer, with every sequence laid flat."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    parts = stage["normalizers" if "normalizers" in stage else "pretokenizers"]
    return [step for part in parts for step in _steps(part)]


def _add_byte_level(writer: gguf.GGUFWriter, definition: JsonObject) -> None:
    normalizers = [step["type"] for step in _steps(definition["normalizer"])]
    if normalizers not in ([], ["NFC"]):
        raise _unsupported(f"normalizes text by {listing(normalizers)}")
    if normalizers:
        log.info("llama.cpp does not compose accents as this tokenizer does. Give it text in NFC, as most text is.")
    steps = _steps(definition["pre_tokenizer"])
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        raise _unsupported("is not byte-level, or puts a space before each text")
    patterns = [_pattern_of(step) for step in steps[:-1]] + [PATTERNS["gpt2"]] * steps[-1]["use_regex"]
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    # With no merges, each byte is a token however the text is split.
    splitter = _SPLITTERS.get((tuple(patterns), definition["model"]["ignore_merges"])) if merges else "gpt-2"
    if splitter is None:
        raise _unsupported("splits text by a pattern of its own")
    if splitter in ("gpt-4o", "tekken"):
        log.info("llama.cpp approximates this tokenizer's pattern. Text with combining marks may get other ids there.")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_merges(merges or ["never merged"])  # The list must not be empty. No byte spells these two.


def _pattern_of(step: JsonObject) -> str:
    """Returns the regular expression by which a step of the pre-tokenizer cuts out words, or else its type."""
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return step["pattern"].get("Regex", "") if step["type"] == "Split" and keeps_matches else step["type"]


def _space_prefix(definition: JsonObject) -> str:
    """Returns where a SentencePiece tokenizer puts a space before text, or refuses one that does anything else to it.

    That is "never"; "first", at the very start; "always", also after each special token; or "regardless", which is
    "always" even for text that begins with a space.
    """
    marks_spaces = False
    prefix = "never"
    for step in _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"]):
        is_on_spaces = step.get("pattern") == {"String": " "}
        if step["type"] == "Prepend" and step["prepend"] == _SPACE:
            prefix = "regardless"
        elif step["type"] == "Replace" and is_on_spaces and step["content"] == _SPACE:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == _SPACE and not step["split"]:
            marks_spaces = True
            prefix = step["prepend_scheme"]
        elif not (step["type"] == "Split" and is_on_spaces and marks_spaces):  # No space is left to split at.
            raise _unsupported(f"has the step {step['type']}")
    if not marks_spaces:
        raise _unsupported("is neither byte-level nor SentencePiece's")
    return prefix


def _add_space_prefix(writer: gguf.GGUFWriter, prefix: str, has_chats: bool) -> None:
    """llama.cpp has only "never" and "regardless". For the others, this says which texts get other ids."""
    if prefix == "first" and has_chats:
        writer.add_add_space_prefix(False)
        log.info(
            "llama.cpp cannot put a space before a text's start alone. Chats are exact. Begin other text with one."
        )
        return
    writer.add_add_space_prefix(prefix != "never")
    if prefix in ("first", "always"):
        also = ", and before text that follows a special token" if prefix == "first" else ""
        log.info(f"Unlike this tokenizer, llama.cpp puts a space before text that begins with one{also}.")


def _add_sentencepiece(writer: gguf.GGUFWriter, model: JsonObject, vocab_size: int) -> None:
    # llama.cpp makes the merge whose result has the highest score first, and the list of merges is in that order.
    vocabulary = model["vocab"]
    merges = model["merges"]
    scores = [-float(len(merges))] * vocab_size
    for rank, pair in reversed(list(enumerate(merges))):
        scores[vocabulary["".join(pair)]] = -float(rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores(scores)
    if (unknown := vocabulary.get(model.get("unk_token"))) is not None:
        writer.add_unk_token_id(unknown)


def _add_tokens(writer: gguf.GGUFWriter, definition: JsonObject, vocab_size: int) -> None:
    """Adds the text and the type of every row of the embedding. Rows beyond the tokenizer's are marked as unused."""
    model = definition["model"]
    tokens = {index: (f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(vocab_size)}
    byte_names = {f"<0x{byte:02X}>" for byte in range(256)} if model.get("byte_fallback") else set()
    for text, index in model["vocab"].items():
        tokens[index] = text, gguf.TokenType.BYTE if text in byte_names else gguf.TokenType.NORMAL
    for added in definition["added_tokens"]:
        # Gemma lists its runs of spaces here too. They are reached by merging, and must be decoded as spaces.
        is_merged = bool(byte_names) and _SPACE in added["content"] and added["content"] in model["vocab"]
        if added["id"] < vocab_size and not is_merged and added["content"] not in byte_names:
            tokens[added["id"]] = (
                added["content"],
                gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED,
            )
    writer.add_token_list([text for text, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])


def _add_framing(writer: gguf.GGUFWriter, tokenizer: Tokenizer, chat: str | None) -> None:
    """Says which tokens go around a text. llama.cpp puts them around a chat too, so `chat` has the last word."""
    framed = tokenizer.framing.encode("").ids
    if framed not in ([], [tokenizer.bos], [tokenizer.bos, tokenizer.eos]):
        raise _unsupported("puts other tokens than BOS and EOS around a text")
    kept = framed
    if chat is not None:
        kept = framed[:1] if chat.startswith(str(tokenizer.framing.id_to_token(tokenizer.bos))) else []
    if left_out := framed[len(kept) :]:
        names = listing(map(tokenizer.framing.id_to_token, left_out))
        log.info(f"llama.cpp will not add {names} to a text, since a chat must not get it. Write it in plain prompts.")
    writer.add_bos_token_id(tokenizer.bos)
    writer.add_add_bos_token(bool(kept))
    writer.add_add_eos_token(len(kept) == 2)


def _add_stops(writer: gguf.GGUFWriter, tokenizer: Tokenizer, stops: list[int]) -> None:
    """A file has room for three: the ends of a text, of a turn and of a message. llama.cpp stops at each."""
    ordered = list(dict.fromkeys([tokenizer.eos, *stops]))
    for add, index in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ordered, strict=False
    ):
        add(index)
    if ordered[3:]:
        left_out = listing(map(tokenizer.framing.id_to_token, ordered[3:]))
        log.warning(f"A GGUF file holds three stop tokens. Give llama.cpp the others as stop texts: {left_out}.")
