"""`maxtrn generate`: continues prompts with a model, from the command line or from a file."""

import argparse
import json
import sys
from pathlib import Path

from maxtrn.cli.arguments import add_model, add_overrides, between, printable, read_model
from maxtrn.cli.sampling_flags import add_sampling_flags, read_sampling_flags
from maxtrn.config.checking import check_section
from maxtrn.config.limits import MAX_ROWS
from maxtrn.errors import InputError
from maxtrn.storage import s3
from maxtrn.storage.files import fingerprint

_FILE_KEYS = tuple(
    f"data.{key}" for key in ("fields", "format", "encoding", "overlong", "template_options", "template_date")
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_overrides(parser, f"kernels.*, mesh.* for a model too large for one device, or {', '.join(_FILE_KEYS)}")
    given = parser.add_mutually_exclusive_group(required=True).add_argument
    given("--prompt", metavar="TEXT", action="append", help="the text to continue; repeat it for a batch")
    given("--prompts", metavar="FILE", help="a table of texts or dialogues, or a text file with one on each line")
    add = parser.add_argument
    add("--output", metavar="FILE", help="for --prompts: gets a JSON line for each row; the same command resumes it")
    add("--chat", action="store_true", help="send each prompt as a user's turn, through the chat template")
    add("--system", metavar="TEXT", help="a system turn to come first; it implies --chat")
    add("--tools", metavar="FILE", help="a JSON list of the tools that the model may call; it implies --chat")
    add_sampling_flags(parser, max_tokens=128)
    add("--batch-size", metavar="N", type=between(1, MAX_ROWS), default=16, help="prompts to run at once; default: 16")
    add("--json", action="store_true", help="print a JSON line for each prompt, as is always done for several")


def run(arguments: argparse.Namespace) -> None:
    sampling = read_sampling_flags(arguments)
    if (arguments.prompts is None) != (arguments.output is None):
        raise InputError("--prompts and --output go together. Give both, or give --prompt TEXT to print the result.")
    if s3.is_url(arguments.output):
        raise InputError("--output is appended to, which S3 cannot do. Give a local file, and copy it afterwards.")
    if Path(arguments.output or "").suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".zst"):
        raise InputError(
            f"--output is written as plain JSON Lines, and {arguments.output} says otherwise. End it in .jsonl."
        )
    from maxtrn.data.chat.dialogues import Dialogue
    from maxtrn.inference.completion_files import complete_file
    from maxtrn.inference.generation import Generator
    from maxtrn.inference.prompt_files import Framing, PromptEncoder, PromptFile, read_tools_file

    tools = read_tools_file(arguments.tools) if arguments.tools else None
    framing = Framing(arguments.chat, arguments.system, tools)
    model, given = read_model(arguments, () if arguments.prompts is None else _FILE_KEYS)
    generator = Generator(model, **sampling)
    data = check_section("data", given["data"])
    encode = PromptEncoder(generator, model.text_tokenizer(), framing, data)

    if arguments.prompts is not None:
        assert model.source is not None
        weights = {"model": model.source.pin()["digest"], "precision": arguments.precision}
        reading = fingerprint(data.columns, sorted(data.ignored), dict(data.template_options), data.template_date)
        settings = weights | sampling | framing._asdict() | {"data": reading}
        output = Path(arguments.output).expanduser()
        complete_file(generator, PromptFile(arguments.prompts, encode, data), output, arguments.batch_size, settings)
        return

    dialogues = (
        Dialogue([{"role": "user", "content": text}], [], "strings", None, "--prompt") for text in arguments.prompt
    )
    continuations = generator.continue_all(list(map(encode, dialogues)), arguments.batch_size)
    for prompt, one in zip(arguments.prompt, continuations, strict=True):
        if arguments.json or len(continuations) > 1:
            print(json.dumps({"prompt": prompt, "text": one.text, "finish_reason": one.finish_reason}))
        else:
            print(printable(one.text, keep_controls=not sys.stdout.isatty()))
