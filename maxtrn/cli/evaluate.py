"""`maxtrn eval`: scores a model on a file, or on benchmarks."""

import argparse
import json

from maxtrn.cli import evaluate_tasks
from maxtrn.cli.arguments import add_model, add_overrides, between, printable, read_model
from maxtrn.config.limits import MAX_SEQ_LEN
from maxtrn.errors import InputError
from maxtrn.storage.files import to_json

_DATA_FLAGS = ("objective", "seq_len", "reference")
_DATA_KEYS = (
    *("text_field", "pair_field", "label_field", "format", "encoding"),
    *("cache_dir", "micro_batch_size", "seq_len", "options"),
    *("attend_across_documents", "learn_document_starts", "mask_rate"),
    *("fields", "chat_template", "prompt_template", "skip_bad_rows"),
    *("overlong", "special_tokens", "template_options", "template_date"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_overrides(parser, f"mesh.*, kernels.*, train.options.*, or data. with one of: {', '.join(_DATA_KEYS)}")
    given = parser.add_mutually_exclusive_group(required=True).add_argument
    given("--data", metavar="FILE", help="a file, folder or glob, here or on S3")
    given(
        "--tasks", metavar="A,B", action="append", help="files in CORE's forms, a bundle's folder, or lm-eval's tasks"
    )
    parser.add_argument("--objective", metavar="NAME", help="default: the one it was trained with; lm for plain text")
    parser.add_argument(
        "--seq-len",
        metavar="N",
        type=between(1, MAX_SEQ_LEN),
        help="tokens in a row; default: the model's, which runs from it keep; for examples, the longest",
    )
    parser.add_argument("--reference", metavar="MODEL", help="for dpo, or the teacher for distill; default: the run's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate_tasks.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    mode, idle = ("--tasks", _DATA_FLAGS) if arguments.tasks else ("--data", evaluate_tasks.FLAGS)
    for name in idle:
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} has no effect with {mode}. Leave it out.")
    if arguments.tasks:
        evaluate_tasks.run(arguments)
        return
    if arguments.seq_len and any(override.startswith("data.seq_len=") for override in arguments.overrides):
        raise InputError("--seq-len and data.seq_len are the same setting. Give only one.")
    model, given = read_model(arguments, ("train.options", *(f"data.{key}" for key in _DATA_KEYS)))
    settings = given["data"]
    if arguments.seq_len:
        settings["seq_len"] = arguments.seq_len
    evaluation = model.evaluate(
        arguments.data,
        objective=arguments.objective,
        reference=arguments.reference,
        objective_options=given["train"].get("options"),
        **settings,
    )
    if arguments.json:
        print(to_json(evaluation))
        return
    for name, value in evaluation.items():
        print(printable(f"{name}: {_shown(name, value)}"))


def _shown(name: str, value: object) -> str:
    if name.startswith(("data.", "train.")):  # A setting is shown exactly, and on one line.
        return json.dumps(value)
    if value is None:
        return "n/a"
    return str(round(value, 4) if isinstance(value, float) else value)
