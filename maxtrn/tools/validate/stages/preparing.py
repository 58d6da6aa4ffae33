"""The stages that make the hosts ready, and the one that puts them back."""

import re
import shlex

from maxtrn.errors import TrainingError, counted, listing
from maxtrn.tools.launch import causes, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.host_tasks import ANSWER_SECONDS, NamedContainer
from maxtrn.tools.validate import fabric
from maxtrn.tools.validate.nodes import flag
from maxtrn.tools.validate.session import Session, Skipped
from maxtrn.version import __version__

_WHICH = "import sys, maxtrn, maxtrn.tools.validate; print('maxtrn', maxtrn.__version__, sys.executable)"


def launch_container(session: Session) -> str:
    plan, container = session.plan, session.plan.container
    answers = running.run([Command(["true"], host) for host in session.hosts], timeout=ANSWER_SECONDS)
    if silent := [answer for answer in answers if not answer.ok]:
        reasons = [flag(session.nodes[one.rank], "unreachable", causes.explain(one, "Its shell")) for one in silent]
        raise TrainingError("\n".join(reasons))
    if container:
        session.cleanup.enter_context(NamedContainer(session.hosts, container))
    tries = " || ".join(f"{shlex.join([python, '-c', _WHICH])} 2>&1" for python in session.python_candidates())
    outputs = session.shell("launch_container", f"{session.here()}; {tries}; true")
    found = [re.search(f"^maxtrn {re.escape(__version__)} (.+)", output, re.MULTILINE) for output in outputs]
    where = f"in {container.image or container.name}" if container else "with no container"
    if all(found):
        session.pythons = [match[1] for match in found if match]
    elif plan.on_maxtrn:
        lacking = listing(node.name for node, match in zip(session.nodes, found, strict=True) if not match)
        raise TrainingError(
            f"No Python on {lacking}, {where}, has maxtrn {__version__}. Install it there, name the one that has it "
            "with --python, or name an image with --image."
        )
    return f"{counted(len(session.hosts), 'host')}, {where}."


def setup_rdma(session: Session) -> str:
    plan = session.plan
    listings = session.shell("setup_rdma", fabric.setup_script(plan.framework.network, plan.container is not None))
    named = session.hosts[0].env.get("NCCL_IB_HCA", "")
    if problems := fabric.judge_ports(session.nodes, listings, plan.needs_rdma, named):
        raise TrainingError("\n".join(problems))
    if not (ports := fabric.active_ports(listings[0])):
        raise Skipped("No host has an RDMA or EFA port, so collectives between hosts use TCP.")
    return f"Each host has {fabric.describe(ports)}."


def setup_tokenizer(session: Session) -> str:
    if not (script := session.plan.tokenizer):
        raise Skipped("This workload needs no tokenizer fetched beforehand.")
    session.shell("setup_tokenizer", shlex.join(["exec", "bash", "-c", script]))
    return "Each host has the tokenizer."


def build(session: Session) -> str:
    if not (script := session.plan.build):
        raise Skipped("maxtrn needs neither Aorta's source nor a build of RCCL.")
    # One host at a time, since they may share the folder.
    for rank in range(len(session.hosts)):
        [result] = running.run([session.command("build", rank, ["bash", "-c", script])], timeout=session.plan.timeout)
        session.logs[session.log("build", rank)] = session.nodes[rank].name
        if not result.ok:
            raise TrainingError(causes.explain(result, f"The build on {session.nodes[rank].name}"))
    return "Aorta is in place."


def teardown(session: Session) -> str:
    session.cleanup.close()
    container = session.plan.container
    if container and container.lifetime != "per_run":
        return f"No rank is left. The container {container.name} stays, as its lifetime is {container.lifetime}."
    return "No rank or container is left." if container else "No rank is left."
