"""Builds log lines as each trainer's own logging code lays them out, and applies the gates to them."""

from maxtrn.tools.validate.gate_settings import GateSettings
from maxtrn.tools.validate.gates.training import gate_run
from maxtrn.tools.validate.parsing.reading import read_log


def maxtext(step, loss, seconds=1.25, speed=3400.0):
    return (
        f"I1225 06:04:16.478460 1398 metric_logger.py:318] completed step: {step}, seconds: {seconds:.3f}, "
        f"TFLOP/s/device: {speed / 20:.3f}, Tokens/s/device: {speed:.3f}, total_weights: {65536 - step}, "
        f"loss: {loss:.3f}, lm_loss: 99.000, perplexity: inf"
    )


def megatron(step, loss, total=4, ms=800.0, tflops=400.0, skipped=0, nans=0):
    shown = f" lm loss: {loss:.6E} |" if loss >= 0 else ""  # Megatron leaves out a loss that is NaN or negative.
    return (
        f" [2026-08-21 12:42:22.123456] iteration {step:8d}/{total:8d} | consumed samples: {step * 128:12d} | "
        f"elapsed time per iteration (ms): {ms:.1f} | throughput per GPU (TFLOP/s/GPU): {tflops:.1f} | "
        f"learning rate: 3.000000E-04 | global batch size:   128 |{shown} loss scale: 1.0 | grad norm: 1.204 | "
        f"number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |"
    )


def torchtitan(step, loss, speed=11767, rank=0):
    return (
        f"[rank{rank}]:[titan] 2026-08-21 12:42:22,123 - root - INFO - \x1b[31mstep: {step:2}  "
        f"\x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm:  1.2040  "
        f"\x1b[38;2;54;234;195mmemory: 41.20GiB(52.10%)  \x1b[34mtps: {speed:,}  "
        f"\x1b[36mtflops: 1,410.20  \x1b[35mmfu: 41.50%\x1b[39m"
    )


def torchtitan_start(total, at=1):
    """Returns the lines that TorchTitan prints as it starts a run of `total` steps at step `at`."""
    return [
        "[rank0]:[titan] - INFO - Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]",
        "[rank0]:[titan] - INFO - Trainer is initialized with local batch size 2, global batch size 8, "
        f"gradient accumulation steps 1, sequence length 8192, total steps {total} (warmup 2).",
        f"[rank0]:[titan] - INFO - Training starts at step {at}.",
    ]


def write_log(folder, lines, name="job.log"):
    """Writes `lines` to a file in `folder`, and returns its path."""
    path = folder / name
    path.write_text("".join(line + "\n" for line in lines))
    return path


def gates_of(source, thresholds=None, settings=None):
    """Applies every gate to a log. Returns them by name, without the prefix `training.`."""
    settings = settings or GateSettings()
    cell = gate_run("cell", read_log(source, settings), thresholds or {}, settings)
    return {row.name.removeprefix("training."): row for row in cell.metrics}


def failed(found):
    """Returns the names of the gates that failed, among those that `gates_of` found."""
    return {name for name, row in found.items() if row.status == "FAIL"}
