"""`maxtrn generate`."""

import argparse
import sys

from maxtrn.cli.arguments import add_model, add_overrides, at_least, printable, read_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_overrides(parser, "mesh.* settings, for a model too large for one device")
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the text to continue")
    parser.add_argument("--max-tokens", metavar="N", type=at_least(0), default=128, help="default: 128")
    parser.add_argument(
        "--temperature", metavar="T", type=at_least(0, float), default=0.8, help="0 is greedy; default: 0.8"
    )
    parser.add_argument("--seed", metavar="N", type=at_least(0), default=0, help="default: 0")


def run(arguments: argparse.Namespace) -> None:
    model, _ = read_model(arguments)
    text = model.generate(arguments.prompt, arguments.max_tokens, arguments.temperature, arguments.seed)
    print(printable(text, keep_controls=not sys.stdout.isatty()))
