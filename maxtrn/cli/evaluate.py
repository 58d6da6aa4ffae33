"""`maxtrn eval`: scores a model on a file."""

import argparse

from maxtrn.cli.arguments import add_model, add_overrides, at_least, read_model
from maxtrn.storage.files import to_json

_DATA_KEYS = (
    *("text_field", "pair_field", "label_field", "format", "encoding"),
    *("cache_dir", "micro_batch_size", "attend_across_documents", "mask_rate"),
    *("fields", "chat_template", "prompt_template", "skip_bad_rows"),
    *("overlong", "special_tokens", "template_options", "template_date"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_overrides(parser, f"mesh.*, kernels.*, or data. with one of: {', '.join(_DATA_KEYS)}")
    parser.add_argument("--data", metavar="FILE", required=True, help="a file, folder or glob, here or on S3")
    parser.add_argument("--objective", metavar="NAME", help="default: the run's, or the one that suits the model")
    parser.add_argument(
        "--seq-len",
        metavar="N",
        type=at_least(1),
        help="tokens in a row; default: the run's, or up to 2048; for examples, enough for the longest",
    )
    parser.add_argument("--reference", metavar="MODEL", help="for dpo; default: the run's own, or an adapter's base")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    model, settings = read_model(arguments, _DATA_KEYS)
    if arguments.seq_len:
        settings["seq_len"] = arguments.seq_len
    scores = model.evaluate(arguments.data, objective=arguments.objective, reference=arguments.reference, **settings)
    if arguments.json:
        print(to_json(scores))
        return
    for name, value in scores.items():
        print(f"{name}: {'n/a' if value is None else round(value, 4)}")
