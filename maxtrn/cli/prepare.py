"""`maxtrn prepare`."""

import argparse
import functools
import itertools
import json
import operator
import re
import shlex
from typing import Any

from maxtrn.cli.arguments import add_config, at_least, read_config
from maxtrn.config.checking import bpe_size
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.storage import s3
from maxtrn.storage.s3 import mirror


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, as in 0/4, not {text!r}")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--show", metavar="N", type=at_least(0), help="print the first N examples as JSON lines")
    parser.add_argument("--shard", metavar="I/N", type=_shard, help="do only the I-th of N shares of the files, from 0")
    parser.add_argument("--output", metavar="PREFIX", help="also write Megatron's PREFIX.bin and PREFIX.idx")


def _shown(tokenizer: Any, ids: Any, marks: Any) -> dict[str, Any]:
    decode = functools.partial(tokenizer.framing.decode, skip_special_tokens=False)
    runs = itertools.groupby(zip(marks.tolist(), ids.tolist(), strict=True), operator.itemgetter(0))
    return {"text": decode(ids.tolist()), "supervised": [decode([at for _, at in run]) for mark, run in runs if mark]}


def _write(corpus: Any, prefix: str, with_tokenizer: bool) -> list[str]:
    """The settings that name the files written."""
    from maxtrn.data.formats.megatron_writer import write_corpus

    if not isinstance(url := s3.place(prefix, "--output"), s3.Url):
        return write_corpus(corpus, prefix, with_tokenizer=with_tokenizer)
    if prefix.endswith("/") or not url.key:
        raise InputError(f"--output {prefix} is a folder. Give the start of the files' names, as in {url}/corpus.")
    with mirror.staging() as folder:
        settings = write_corpus(corpus, str(folder / url.name), with_tokenizer=with_tokenizer)
        names = sorted(path.name for path in folder.iterdir())
        if taken := next((url.parent / name for name in names if (url.parent / name).is_file()), None):
            raise InputError(f"{taken} exists, and is never overwritten. Remove it, or give another --output.")
        mirror.upload_folder(folder, url.parent, last=[name for name in names if name.endswith(".idx")])
    return [setting.replace(str(folder), str(url.parent)) for setting in settings]


def run(arguments: argparse.Namespace) -> None:
    if arguments.shard and (arguments.show is not None or arguments.output):
        raise InputError(f"{'--output' if arguments.output else '--show'} needs every file. Use it without --shard.")
    config = read_config(arguments)
    from maxtrn.data.cache.token_stream import FileStream, documents
    from maxtrn.data.chat.tuning import accounts
    from maxtrn.data.corpus import prepare, prepare_shard
    from maxtrn.data.sources import cache_folder

    tokenizer = None
    if config.model.init_from:  # Its family's file loads JAX, which `prepare` otherwise does without.
        from maxtrn.pretrained import starting

        tokenizer = starting.tokenizer(config)
    if arguments.shard:
        files = prepare_shard(config, *arguments.shard, tokenizer=tokenizer)
        lines = [f"{file.name}: {file.footer.tokens:,} tokens" for file in files]
    else:
        corpus = prepare(config, tokenizer=tokenizer)
        splits = (("train", corpus.train), ("valid", corpus.valid))
        lines = [f"{split}: {part.name}, {part.size}" for split, parts in splits for part in parts if part.files]
        lines += [f"rows: {accounts(corpus.files, config.data.seq_len)}"] if corpus.train[0].has_replies else []
        if arguments.output:
            is_new = tokenizer is None and bpe_size(config.data.tokenizer) is not None
            lines.append(f"Written: {shlex.join(_write(corpus, arguments.output, is_new))}")
    report = "\n".join([*lines, f"Token cache: {cache_folder(config.data)}"])
    if arguments.show is None:
        print(report)
        return
    log.info(report)
    examples = (example for part in corpus.train for example in part.stream.unsplit())
    if corpus.train[0].has_replies:
        for example in itertools.islice(examples, arguments.show):
            chosen, *rejected = (_shown(corpus.tokenizer, *side) for side in example.sides())
            print(json.dumps(chosen | ({"rejected": rejected[0]} if rejected else {})))
        return
    if corpus.labels:
        for tokens, _, label in itertools.islice(examples, arguments.show):
            text = corpus.tokenizer.framing.decode(tokens.tolist(), skip_special_tokens=False)
            print(json.dumps({"text": text, "supervised": [corpus.labels[label]]}))
        return
    # Whole documents, also those that the held-out slice takes or cuts.
    streams = (FileStream(part.files) if part.files else part.stream for part in corpus.train)
    for ids in itertools.islice(itertools.chain.from_iterable(map(documents, streams)), arguments.show):
        text = corpus.tokenizer.decode(ids.tolist())
        # A document's first token is never a target. In text that is BOS, so all of the text is.
        supervised = text if ids[0] == corpus.tokenizer.bos else corpus.tokenizer.decode(ids[1:].tolist())
        print(json.dumps({"text": text, "supervised": [supervised]}))
