"""`maxtrn generate`: continues prompts with a model."""

import argparse
import json
import sys

from maxtrn.cli.arguments import add_model, add_overrides, between, printable, read_model
from maxtrn.config.limits import MAX_NEW_TOKENS, MAX_ROWS, MAX_VOCABULARY
from maxtrn.errors import InputError

_MAX_FACTOR = 10**6  # Of a temperature or a penalty.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_overrides(parser, "kernels.*, or mesh.* for a model too large for one device")
    add = parser.add_argument
    add("--prompt", metavar="TEXT", action="append", required=True, help="the text to continue; repeat it for a batch")
    add("--chat", action="store_true", help="send each prompt as a user's turn, through the chat template")
    add("--system", metavar="TEXT", help="a system turn to come first; it implies --chat")
    add("--max-tokens", metavar="N", type=between(0, MAX_NEW_TOKENS), default=128, help="default: 128")
    add(
        "--temperature",
        metavar="T",
        type=between(0, _MAX_FACTOR, float),
        help="0 is greedy; default: the model's, else 0.8",
    )
    add(
        "--top-k",
        metavar="K",
        type=between(0, MAX_VOCABULARY),
        help="draw from the K likeliest tokens; default: the model's, else all",
    )
    add("--top-p", metavar="P", type=between(0, 1, float), help="then from the fewest whose probabilities sum to P")
    add(
        "--min-p", metavar="P", type=between(0, 1, float), help="then from those at least P times as likely as the best"
    )
    add(
        "--repetition-penalty",
        metavar="R",
        type=between(0, _MAX_FACTOR, float),
        help="above 1, tokens that have occurred are less likely; default: the model's, else 1",
    )
    add("--ignore", metavar="KEY", action="append", default=[], help="a key of the generation config not to follow")
    add("--stop", metavar="TEXT", action="append", default=[], help="a text or special token to stop at; repeatable")
    add("--seed", metavar="N", type=between(0, 2**64 - 1), default=0, help="default: 0")
    add("--batch-size", metavar="N", type=between(1, MAX_ROWS), default=16, help="prompts to run at once; default: 16")
    add("--json", action="store_true", help="print a JSON line for each prompt, as is always done for several")


def run(arguments: argparse.Namespace) -> None:
    if arguments.top_p == 0:
        raise InputError(f"--top-p must be above 0 and at most 1, not {arguments.top_p}.")
    if arguments.repetition_penalty == 0:
        raise InputError("--repetition-penalty must be above 0. For no penalty, give 1.")
    prompts = arguments.prompt
    if arguments.chat or arguments.system is not None:
        system_turn = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        prompts = [[*system_turn, {"role": "user", "content": prompt}] for prompt in prompts]
    model, _ = read_model(arguments)
    continuations = model.generate(
        prompts,
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        min_p=arguments.min_p,
        repetition_penalty=arguments.repetition_penalty,
        stop=arguments.stop,
        ignore=arguments.ignore,
        batch_size=arguments.batch_size,
        details=True,
    )
    for prompt, one in zip(arguments.prompt, continuations, strict=True):
        if arguments.json or len(continuations) > 1:
            print(json.dumps({"prompt": prompt, "text": one.text, "finish_reason": one.finish_reason}))
        else:
            print(printable(one.text, keep_controls=not sys.stdout.isatty()))
