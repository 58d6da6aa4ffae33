"""How near the compiled step comes to the least traffic that its strategy needs, and the planner to XLA.

    python benchmarks/sharding.py

Each recipe is compiled in fp32 for virtual CPU devices; nothing runs. The least traffic is worked out
here from the model's sizes alone, not by the planner. It exits with 1 if a limit is passed.
"""

import sys

import maxtrn
from maxtrn.config.layouts import Sizes, check_layout, split_batch
from maxtrn.config.schema import Config
from maxtrn.hardware import runtime
from maxtrn.planning.tables import table
from maxtrn.pretrained.resolving import resolve
from maxtrn.training.compile_ahead import compile_ahead

PIPELINE = "mesh.fsdp=1 mesh.stage=4 mesh.stage_repeats=4 mesh.zero1=true data.micro_batch_size=1"
CASES = {
    "8B": "llama3_8b",
    "8B, ZeRO-1": "llama3_8b mesh.fsdp=1 mesh.zero1=true",
    "70B": "llama3_70b",
    "70B, FSDP alone": "llama3_3_70b",
    "70B, pipeline": f"llama3_70b {PIPELINE}",
}
MOST_TRAFFIC, MOST_STATE_ERROR = 1.25, 0.02


def least_bytes(config: Config, sizes: Sizes, parameters: int) -> float:
    """What one device must send in a step with ring collectives, in fp32, with no bubble and nothing for the loss."""
    model, split = config.model, split_batch(config, sizes)
    tensor, stage, count = sizes["tensor"], sizes["stage"], split.accumulation * split.microbatches
    stream, weights = 4 * split.rows * config.data.seq_len * model.width, 4 * parameters / tensor / stage
    tables = 4 * 2 * model.vocab_size * model.width / tensor / stage

    def ring(size: float, axis: str) -> float:
        return size * (sizes[axis] - 1) / sizes[axis]

    # Two all-reduces forward and two backward, each a scatter and a gather. Remat repeats what it needs again:
    # the gathered input of each sub-block, and with `full` the sum after attention.
    gathers = 2 * config.mesh.sequence_parallel
    repeated = {"none": 0, "selective": gathers, "full": 3 if gathers else 2}[config.train.remat]
    return (
        count * model.layers / stage * (8 + repeated) * ring(stream, "tensor")
        # A gather each way and a scatter of the gradient; the two tables can stay gathered all step.
        + ring(count * 3 * (weights - tables) + (count + 1) * tables, "fsdp")
        + 2 * ring(weights / sizes["fsdp"], "data")
        + count * 2 * config.mesh.stage_repeats * stream / (tensor if gathers else 1) * (stage > 1)
    )


def main() -> None:
    runtime.stay_on_cpu(512)
    rows = [("", "devices", "sent GiB", "least", "ratio", "state GiB", "plan / XLA", "temporary GiB", "plan / XLA")]
    within = True
    for name, recipe in CASES.items():
        config = resolve(maxtrn.load_config(recipe.split()[0], recipe.split()[1:]))
        for devices in (64, 512):
            print(f"Compiling {name} for {devices} devices", file=sys.stderr)
            sizes = check_layout(config, devices)
            step = compile_ahead(config, sizes)
            plan, xla = step.figures().values()
            sent, least = (
                sum(xla["traffic"].values()),
                least_bytes(config, sizes, step.work.subject.model.parameter_count),
            )
            cells = [f"{sent / 2**30:,.0f}", f"{least / 2**30:,.0f}", f"{sent / least:.2f}"]
            for key in ("state_bytes", "temporary_bytes"):
                cells += [f"{xla[key] / 2**30:.2f}", f"{plan[key] / xla[key]:.3f}"]
            rows.append((name, str(devices), *cells))
            within &= (
                sent / least <= MOST_TRAFFIC and abs(plan["state_bytes"] / xla["state_bytes"] - 1) <= MOST_STATE_ERROR
            )
    print(table(rows))
    sys.exit(0 if within else 1)


if __name__ == "__main__":
    main()
