"""A real API server and Job controller. There is no node, so a pod's command is run here as a node would run it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import cli, refused
from servers import AWKWARD, SHOWING, TOKEN, until

pytest_plugins = ["servers"]
pytestmark = pytest.mark.slow


def expanded(text, env):
    """By the rule in Kubernetes' reference for `Container.command`."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


def annotated(pod):
    """The variables that come from its annotations. One that is missing gives an empty value."""
    fields = {one["name"]: one.get("valueFrom", {}).get("fieldRef") for one in pod["spec"]["containers"][0]["env"]}
    known = pod["metadata"]["annotations"]
    return {name: known.get(field["fieldPath"].split("'")[1], "") for name, field in fields.items() if field}


def test_job_is_accepted_and_its_pods_get_their_ranks_and_text(kubectl, capsys, tmp_path, monkeypatch):
    def pods():
        items = json.loads(kubectl("get", "pods", "--output=json"))["items"]
        return sorted(
            (pod for pod in items if pod["status"]["phase"] == "Pending"), key=lambda pod: pod["spec"]["hostname"]
        )

    def end(pod, code):
        state = {"name": "maxtrn", "state": {"terminated": {"exitCode": code}}, "image": "x", "imageID": ""}
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": [state | {"ready": False}]}})
        kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", f"--patch={patch}")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    Path("my recipe.py").write_text(SHOWING)
    flags = (
        *("k8s", "--image=x", "--name=mine", "--nodes=2", "--neuron=16", "--efa=8", "--resource=memory=9Gi"),
        *("--volume=claim:/data", "--volume=claim:/again:ro", "--volume=/scratch", "--node-selector=zone=1e3"),
        *(f"--env=VALUE={AWKWARD}", "--env=SWITCH=y", "--secret=HF_TOKEN", f"--python={sys.executable}"),
    )
    command = "--", "config", "show", "my recipe.py", f"train.sample_prompt={AWKWARD}", "--json"
    assert cli(capsys, "launch", *flags, *command)[:2] == (0, "mine\n")
    assert "a Job named mine already" in refused(capsys, "launch", *flags, *command)
    assert "must be an integer" in refused(capsys, "launch", *flags, "--name=b", "--resource=amd.com/gpu=0.5", *command)
    kubectl("create", "service", "clusterip", "taken", "--tcp=80")
    assert "clusterIP" in refused(capsys, "launch", *flags, "--name=taken", *command)
    assert kubectl("get", "jobs", "--output=name") == "job.batch/mine\n"
    until(lambda: len(pods()) == 2)
    first, second = pods()
    service = json.loads(kubectl("get", "service", "mine", "--output=json"))["spec"]
    assert service["clusterIP"] == "None" and service["selector"].items() <= first["metadata"]["labels"].items()
    (container,) = second["spec"]["containers"]
    assert container["resources"]["limits"] == {
        "aws.amazon.com/neuron": "16",
        "vpc.amazonaws.com/efa": "8",
        "memory": "9Gi",
    }

    env = {}
    for entry in container["env"]:
        source = entry.get("valueFrom", {})
        if "fieldRef" in source:
            env[entry["name"]] = annotated(second)[entry["name"]]
        else:
            secrets = {("maxtrn", "HF_TOKEN"): "from the Secret"}
            found = source and secrets[source["secretKeyRef"]["name"], source["secretKeyRef"]["key"]]
            env[entry["name"]] = found or expanded(entry["value"], env)
    assert env["JAX_COORDINATOR_ADDRESS"] == f"{first['spec']['hostname']}.{first['spec']['subdomain']}:20000"
    argv = [expanded(word, env) for word in container["command"]]
    shown = subprocess.run(argv, env=os.environ | env, capture_output=True, check=True).stdout
    assert json.loads(shown)["train"]["sample_prompt"] == AWKWARD and TOKEN not in json.dumps(second)
    assert json.loads(Path("seen1").read_text()) == {"VALUE": AWKWARD, "HF_TOKEN": "from the Secret"}

    # A pod that saved and stopped comes back, though no restart is allowed. Bad input ends the Job.
    end(second, 75)
    until(lambda: [pod["metadata"]["uid"] != second["metadata"]["uid"] for pod in pods()] == [True, True])
    counts = [[annotated(pod)[name] for name in ("MAXTRN_FAILURES", "MAXTRN_STOPS")] for pod in pods()]
    assert counts == [["0", ""], ["0", "1"]]
    end(first, 2)
    until(lambda: "exit code 2" in kubectl("get", "job", "mine", "--output=jsonpath={.status.conditions}"))


def test_a_job_that_gets_nowhere_is_ended(kubectl, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli(capsys, "launch", "k8s", "--image=x", "--name=stalled", "--", "config", "list")[0] == 0
    listing = "get", "pods", "--selector=job-name=stalled", "--output=json"
    (pod,) = until(lambda: json.loads(kubectl(*listing))["items"])
    (check,) = pod["spec"]["initContainers"]
    code = subprocess.run([sys.executable, *check["command"][1:]], env=os.environ | {"MAXTRN_STOPS": "10"}).returncode
    state = {"name": check["name"], "state": {"terminated": {"exitCode": code}}, "image": "x", "imageID": ""}
    patch = json.dumps({"status": {"phase": "Failed", "initContainerStatuses": [state | {"ready": False}]}})
    kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", f"--patch={patch}")
    conditions = until(lambda: kubectl("get", "job", "stalled", "--output=jsonpath={.status.conditions}"))
    assert "PodFailurePolicy" in conditions and "stall-check" in conditions
