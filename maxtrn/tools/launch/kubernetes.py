"""Kubernetes: an Indexed Job with a pod for each node, and the headless Service by which they find the first."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from maxtrn.errors import EXIT_STOPPED, InputError
from maxtrn.hardware import ranks
from maxtrn.storage.s3.restarts import FAILURES, STOPS
from maxtrn.tools.launch import scheduler_commands, variables
from maxtrn.tools.launch.containers import binding
from maxtrn.tools.launch.jobs import Job

Manifest = dict[str, Any]

EFA = "vpc.amazonaws.com/efa"
INDEX = "batch.kubernetes.io/job-completion-index"
_FROM_ANNOTATIONS = {
    "JAX_PROCESS_ID": INDEX,
    FAILURES: "batch.kubernetes.io/job-index-failure-count",
    STOPS: "batch.kubernetes.io/job-index-ignored-failure-count",
}
_MISSING = "Install it, or add --dry-run to see the manifests."


@dataclasses.dataclass(frozen=True)
class Pods:
    """`volumes` are `CLAIM:/INSIDE[:ro]` or `/HOST[:/INSIDE[:ro]]`. `secret` names the Secret that holds any keys."""

    name: str
    image: str
    count: int
    resources: Mapping[str, str]
    volumes: Sequence[str] = ()
    node_selector: Mapping[str, str] = dataclasses.field(default_factory=dict)
    namespace: str | None = None
    service_account: str | None = None
    secret: str = "maxtrn"

    def __post_init__(self) -> None:
        # A pod's host name is this and its index.
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name) or len(f"{self.name}-{self.count}") > 63:
            raise InputError(f"Kubernetes cannot name a job {self.name!r}. Use up to 55 of a-z, 0-9 and inner dashes.")
        for source, target, mode in self.bindings:
            if not (source and target.startswith("/") and mode in ("", "ro", "rw")):
                raise InputError(f"The volume {source!r} needs the form CLAIM:/INSIDE[:ro] or /HOST[:/INSIDE[:ro]].")

    @property
    def bindings(self) -> list[tuple[str, str, str]]:
        return [binding(volume) for volume in self.volumes]


def _literal(text: str) -> str:
    """In a command or a variable, Kubernetes replaces `$(NAME)`, and makes `$$` into `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _environment(job: Job, pods: Pods, port: int) -> list[Manifest]:
    place = ranks.variables(f"{pods.name}-0.{pods.name}:{port}", pods.count, 0)
    entries: list[Manifest] = []
    for name, value in {**job.env, **place, FAILURES: "", STOPS: ""}.items():
        if annotation := _FROM_ANNOTATIONS.get(name):
            field = {"fieldPath": f"metadata.annotations['{annotation}']"}
            entries.append({"name": name, "valueFrom": {"fieldRef": field}})
        elif variables.is_secret(name, value):
            entries.append({"name": name, "valueFrom": {"secretKeyRef": {"name": pods.secret, "key": name}}})
        else:
            entries.append({"name": name, "value": _literal(value)})
    return entries


def _present(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}


def _pod(job: Job, pods: Pods, port: int) -> Manifest:
    # Collectives inside a node need more shared memory than a container's 64 MiB.
    volumes: list[Manifest] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[Manifest] = [{"name": "shm", "mountPath": "/dev/shm"}]
    names: dict[str, str] = {}
    for source, target, mode in pods.bindings:
        if source not in names:  # A pod that lists one claim twice never starts.
            names[source] = f"volume-{len(names)}"
            on_host, claimed = {"hostPath": {"path": source}}, {"persistentVolumeClaim": {"claimName": source}}
            volumes.append({"name": names[source], **(on_host if source.startswith("/") else claimed)})
        mounts.append(_present({"name": names[source], "mountPath": target, "readOnly": mode == "ro"}))
    container = {
        "name": "maxtrn",
        "image": pods.image,
        "command": list(map(_literal, job.argv)),
        "workingDir": job.cwd,
        "env": _environment(job, pods, port),
        "resources": _present({"limits": dict(pods.resources)}),
        "securityContext": EFA in pods.resources and {"capabilities": {"add": ["IPC_LOCK"]}},
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return _present(
        {
            "subdomain": pods.name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": int(job.grace),
            "serviceAccountName": pods.service_account,
            "nodeSelector": dict(pods.node_selector),
            # Nodes with accelerators are often tainted with the name of their resource.
            "tolerations": [{"key": name, "operator": "Exists"} for name in pods.resources if "/" in name],
            "containers": [_present(container)],
            "volumes": volumes,
        }
    )


def manifests(job: Job, pods: Pods, restarts: int) -> list[Manifest]:
    """The Job, and then its Service."""
    port, labels = job.port or ranks.PORTS[0], {"app.kubernetes.io/name": "maxtrn", "maxtrn/job": pods.name}
    metadata = _present({"name": pods.name, "namespace": pods.namespace, "labels": labels})
    # When one pod is evicted all save and stop, and all must come back. That is no failure.
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [EXIT_STOPPED]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [InputError.exit_status]}},
    ]
    batch = {
        "completionMode": "Indexed",
        "completions": pods.count,
        "parallelism": pods.count,
        "backoffLimitPerIndex": restarts,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": labels}, "spec": _pod(job, pods, port)},
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels,
        "ports": [{"name": "coordinator", "port": port}],
    }
    return [
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": batch},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# kubectl reads more words as numbers or switches than PyYAML does, such as 1e3 and y.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][\w.+-]*$|[yYnN]$"), None)


def as_text(documents: Sequence[Manifest]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**20)


def submit(documents: Sequence[Manifest], context: str | None) -> None:
    kubectl, (batch, service) = ["kubectl", *[f"--context={context}"] * bool(context)], documents
    # Without its Service a Job would hold its nodes and wait, so what would refuse that is met first.
    scheduler_commands.call([*kubectl, "apply", "--dry-run=server", "--filename=-"], as_text([service]), _MISSING)
    try:
        # `apply` would take a Job that has ended for one that is up to date, and start nothing.
        scheduler_commands.call([*kubectl, "create", "--filename=-"], as_text([batch]), _MISSING)
    except InputError as error:
        if "AlreadyExists" not in str(error):
            raise
        name = batch["metadata"]["name"]
        raise InputError(
            f"There is a Job named {name} already. Give another --name, or first run `kubectl delete job {name}`."
        ) from None
    scheduler_commands.call([*kubectl, "apply", "--filename=-"], as_text([service]), _MISSING)
