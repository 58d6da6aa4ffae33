"""`maxtrn check --compile`. XLA's GPU compiler can crash, so it runs in a child process, which runs this module."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from maxtrn.errors import InputError
from maxtrn.hardware import absent_gpus
from maxtrn.hardware.chips import MACHINES
from maxtrn.logs import log
from maxtrn.planning.plan import Plan, with_vocabulary
from maxtrn.tools.check import compiling
from maxtrn.tools.check.elsewhere import sizes_to_check
from maxtrn.tools.check.inputs import read_to_check
from maxtrn.tools.check.report import CheckReport, Finding

_REMEDY = "Try kernels.attention=xla, then a smaller mesh, to see which is to blame."


class Request(NamedTuple):
    """What the child is to compile. It reads the recipe itself, to get any models and kernels that it registers."""

    recipe: str
    overrides: list[str]
    machine: str
    nodes: int


def add_to_report(request: Request, report: CheckReport, memory_gib: float | None = None) -> None:
    """Compiles in a child process, and adds its figures to `report`, or its failure as a finding."""
    machine = MACHINES[request.machine].with_usable_gib(memory_gib)
    log.info(f"Compiling the train step for the {machine.chip.name}. A large model takes a few minutes")
    with tempfile.TemporaryDirectory() as folder:
        reply_file = Path(folder, "reply.json")
        command = [sys.executable, "-m", __name__, str(reply_file)]
        child = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, errors="replace")
        reply = json.loads(reply_file.read_text()) if reply_file.exists() else {}
    if "refusal" in reply:
        raise InputError(reply["refusal"])
    if "figures" in reply:
        compiling.describe(reply["figures"], machine, request.nodes, report)
    else:
        report.add_findings(_failure(reply.get("error"), child))


def _failure(error: str | None, child: subprocess.CompletedProcess[str]) -> Finding:
    if error:
        return Finding("XLA's GPU compiler cannot compile the train step.", _REMEDY, error)
    if child.returncode == -signal.SIGKILL:
        return Finding("The compiler was killed, probably for want of this machine's memory.", "Lower model.layers.")
    how = f"of {signal.Signals(-child.returncode).name}" if child.returncode < 0 else f"with status {child.returncode}"
    # XLA's last message is followed by a stack of addresses, which says less.
    lines = [line for line in child.stderr.splitlines() if line.strip() and not line.lstrip().startswith(("@", "*"))]
    return Finding(f"XLA's GPU compiler died {how} on the train step.", _REMEDY, lines[-1][:600] if lines else "")


def _compile(request: Request) -> dict[str, object]:
    """Runs in the child. Returns its reply, which has one of the keys `figures`, `refusal` and `error`."""
    machine = MACHINES[request.machine]
    compiling.start_compiler(machine)
    try:
        absent_gpus.check_toolchain(machine)
        config, _ = read_to_check(request.recipe, request.overrides, machine)
        config = with_vocabulary(config).replace("kernels", interpret=False)
        sizes, unsuited = sizes_to_check(config, machine, request.nodes)
        if not unsuited:
            config = Plan.of(config, machine, request.nodes).as_run().config
        setup, compiled = compiling.compile_step(config, sizes, machine)
        return {"figures": compiling.read_figures(setup, compiled, machine)}
    except InputError as error:
        return {"refusal": str(error)}
    except Exception as error:  # A compiler or a user's kernel may raise anything.
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_compile(Request(*json.load(sys.stdin)))))
