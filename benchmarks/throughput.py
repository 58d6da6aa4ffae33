"""Training speed of maxtrn's own loop beside Transformers on PyTorch, and MaxText, as ratios from one run.

    python benchmarks/throughput.py [--shape NAME] [--alone] [--maxtext] [--rounds N] [--seconds S] [KEY=VALUE ...]

The contenders take turns, so a busy machine slows them alike; a ratio is the median over the rounds of that round's
ratio. With `--alone`, each turn is a new process, and no other contender exists meanwhile. Overrides apply to maxtrn,
and those of the model's and the batch's shape to the peers as well. On a GPU they would not fit together:
`make test-gpu` runs them one after another.
"""

import argparse
import contextlib
import json
import statistics
from typing import Any

from contenders import BARE, LOOP, MAXTEXT, PEAK, Contender, MaxText

from maxtrn.hardware import host

_SMALL = "model.layers=4 model.width=256 model.heads=4 model.mlp_width=768 model.vocab_size=4096"
SHAPES = {
    "reference": f"{_SMALL} model.tie_embeddings=false data.batch_size=8 data.seq_len=256",
    "long": f"{_SMALL} model.tie_embeddings=false data.batch_size=2 data.seq_len=2048",
    "smollm2": "model.layers=30 model.width=576 model.heads=9 model.kv_heads=3 model.mlp_width=1536 "
    "model.vocab_size=49152 model.tie_embeddings=true data.batch_size=4 data.seq_len=512",
}
PEERS = [f"Transformers, {mode}, {dtype}" for mode in ("eager", "compiled") for dtype in ("fp32", "bf16")]


def race(arguments: argparse.Namespace) -> tuple[list[Contender], dict[str, list[float]]]:
    """The contenders, and each one's work a second in each round."""
    # Emulated, bf16 is some 30 times slower than fp32.
    wanted = arguments.peers or ["" if host.cpu_has_bf16() else "fp32"]
    peers = [peer for peer in PEERS if any(word in peer for word in wanted)]
    names = [LOOP, *peers, *[MAXTEXT] * arguments.maxtext, PEAK]
    overrides = [*SHAPES[arguments.shape].split(), *arguments.overrides]
    speeds: dict[str, list[float]] = {}
    largest: dict[str, Contender] = {}  # Of each name, the process with the most memory.

    def start(name: str, stack: contextlib.ExitStack) -> Contender:
        return (MaxText if name == MAXTEXT else Contender)(name, overrides, stack)

    with contextlib.ExitStack() as race_stack:
        waiting = {} if arguments.alone else {name: start(name, race_stack) for name in names}
        for number in range(arguments.rounds):
            for name in names[:: -1 if number % 2 else 1]:
                with contextlib.ExitStack() as turn_stack:
                    contender = waiting.get(name) or start(name, turn_stack)
                    for label, speed in contender.run(arguments.seconds / (3 if name == PEAK else 1)).items():
                        speeds.setdefault(label, []).append(speed)
                largest[name] = max(largest.get(name, contender), contender, key=lambda one: one.peak_bytes)
    return list(largest.values()), speeds


def compare(contenders: list[Contender], speeds: dict[str, list[float]]) -> dict[str, Any]:
    def ratios(label: str) -> list[float]:
        return [ours / theirs for ours, theirs in zip(speeds[LOOP], speeds[label], strict=True)]

    facts, peak = contenders[0].facts, statistics.median(speeds.pop(PEAK))
    medians = {label: statistics.median(values) for label, values in speeds.items()}
    best = max((label for label in speeds if label in PEERS), key=medians.__getitem__)
    mfu = facts["mfu_per_token_per_second"]
    return {
        "software": list(dict.fromkeys(one.facts["about"] for one in contenders if one.name != PEAK)),
        "tokens_per_second": medians,
        "maxtrn_ratio": {label: statistics.median(ratios(label)) for label in speeds},
        "product_gflops": peak / 1e9,
        "share_of_product": {label: speed * facts["flops_per_token"] / peak for label, speed in medians.items()},
        "mfu": {label: mfu and speed * mfu for label, speed in medians.items()},
        "peak_mib": {one.name: one.peak_bytes / 2**20 for one in contenders if one.name != PEAK},
        "fastest_peer": best,
        "ratio_to_fastest_peer": statistics.median(ratios(best)),
        "ratio_range": [min(ratios(best)), max(ratios(best))],
        "loop_overhead": 1 / statistics.median(ratios(BARE)) - 1,
    }


def show(report: dict[str, Any]) -> None:
    print(*report["software"], f"A large matrix product: {report['product_gflops']:,.0f} GFLOP/s", sep="\n")
    print(f"\n{'':<30}{'tokens/s':>10}{'maxtrn / this':>15}{'of the product':>16}{'MFU':>7}{'peak MiB':>10}")
    for label, speed in report["tokens_per_second"].items():
        mfu, memory = report["mfu"][label], report["peak_mib"].get(label)
        print(
            f"{label:<30}{speed:>10,.0f}{report['maxtrn_ratio'][label]:>15.2f}{report['share_of_product'][label]:>16.0%}"
            f"{f'{mfu:.0%}' if mfu else '':>7}{f'{memory:,.0f}' if memory else '':>10}"
        )
    low, high = report["ratio_range"]
    print(f"\nRatio to the fastest PyTorch: {report['ratio_to_fastest_peer']:.2f} (rounds: {low:.2f} to {high:.2f})")
    print(f"The loop adds {report['loop_overhead']:.1%} to the bare step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--shape", choices=SHAPES, default="reference")
    parser.add_argument("--alone", action="store_true", help="start each contender anew for each of its turns")
    parser.add_argument("--maxtext", action="store_true", help="race MaxText too, which .ci/maxtext installs")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=3.0, help="length of one turn")
    parser.add_argument("--peers", type=lambda text: text.split(";"), help='as in "eager, fp32;compiled"')
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    report = compare(*race(arguments))
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)


if __name__ == "__main__":
    main()
