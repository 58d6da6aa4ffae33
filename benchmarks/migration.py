"""Plan every sample job of NxD Training, NeMo and Primus at full size, and train it shrunk on this CPU.

python benchmarks/migration.py [--plan-only] [NAME ...]
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from pathlib import Path

import jax

import maxtrn
from maxtrn.config.loading import load_foreign
from maxtrn.hardware.chips import find_machine
from maxtrn.logs import log
from maxtrn.planning.fitting import overrides_to_fit
from maxtrn.planning.plan import Plan
from maxtrn.pretrained.resolving import resolve

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from foreign_jobs import samples, shrunk


def planned(path: Path) -> list[str]:
    """On the hardware that the file was written for."""
    translation, settings = load_foreign(path, ["--config.model.init_from=None"])
    trainium = "trn2.48xlarge" if "trn2" in path.name else "trn1.32xlarge"
    machine = find_machine(path.parent.name.lower() if translation.tool == "Primus" else trainium)
    if translation.tool == "NeMo":
        machine = find_machine("trn1.2xlarge")
    plan = Plan.of(resolve(settings), machine, translation.nodes)
    facts, changes = plan.to_dict(), "" if plan.fits else " ".join(overrides_to_fit(plan)) or "another mesh"
    memory = f"{facts['bytes_per_device'] / 2**30:.1f} of {facts['usable_bytes_per_device'] / 2**30:.1f}"
    return [f"{translation.nodes} x {machine.name}", f"{facts['parameters']:,}", memory, changes]


def trained(path: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        trainer = maxtrn.Trainer(maxtrn.load_config(path, shrunk(path, Path(folder))))
        trainer.fit()
        rows = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        losses = " ".join(f"{row['loss']:.3f}" for row in rows if "loss" in row)
        kinds = f"{trainer.config.train.objective}, {trainer.layout.describe()}"
        return [kinds, losses, f"{time.process_time() - started:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", metavar="NAME", nargs="*", help="only the files whose paths have one of these")
    parser.add_argument("--plan-only", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    jax.devices()  # Started now, so that no job settles on fewer for the rest.
    log.setLevel(logging.ERROR)
    header = [
        "File",
        "Hardware",
        "Parameters",
        "GiB",
        "To fit",
        *([] if arguments.plan_only else ["Shrunk", "Losses", "CPU s"]),
    ]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for path in samples():
        if any(name in str(path) for name in arguments.names or [""]):
            cells = [f"{path.parent.name}/{path.stem}", *planned(path), *([] if arguments.plan_only else trained(path))]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
