"""`maxtrn convert`."""

import argparse

from maxtrn.cli.arguments import add_model, between, printable
from maxtrn.config.imports import import_parts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "SOURCE", more=("q8_0",))
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder, or a new .gguf file; here or on S3")
    parser.add_argument("--merge", action="store_true", help="write an adapter and its base as one whole model")
    parser.add_argument(
        "--shard-gb",
        metavar="GB",
        type=between(0, 10_000, float),
        default=5.0,
        help="the size of each file; default: 5",
    )
    add = parser.add_argument
    add("--format", choices=("hf", "gguf", "megatron"), help="default: gguf for a DEST.gguf, and otherwise hf")
    add(
        "--tensor",
        metavar="N",
        type=between(1, 1024),
        default=1,
        help="for megatron: tensor-parallel ranks; default: 1",
    )
    add("--stage", metavar="N", type=between(1, 1024), default=1, help="for megatron: pipeline stages; default: 1")
    add(
        "--transformer-impl",
        default="local",
        choices=("local", "transformer_engine"),
        help="for megatron: whose names the norms have; default: local",
    )


def run(arguments: argparse.Namespace) -> None:
    from maxtrn.hardware import runtime

    runtime.stay_on_cpu(1)
    import_parts(arguments.imports)
    from maxtrn.pretrained.export import convert

    names = ("precision", "shard_gb", "merge", "base", "model_config", "format", "tensor", "stage", "transformer_impl")
    options = {name: getattr(arguments, name) for name in names}
    folder = convert(arguments.model, arguments.destination, **options)
    print(printable(str(folder)))
