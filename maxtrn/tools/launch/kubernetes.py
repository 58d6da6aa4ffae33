"""Writes and submits a Kubernetes Indexed Job with a pod for each node, and the Service by which they find rank 0."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import yaml

from maxtrn.errors import EXIT_STOPPED, InputError
from maxtrn.hardware import ranks
from maxtrn.redaction import is_secret
from maxtrn.storage.s3.restarts import FAILURES, STOPS
from maxtrn.tools.launch import scheduler_commands, stalls
from maxtrn.tools.launch.containers import Mount
from maxtrn.tools.launch.spec import LaunchSpec

Manifest = dict[str, object]  # A Kubernetes object, or a part of one.

EFA_RESOURCE = "vpc.amazonaws.com/efa"
INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
# The variables that differ from pod to pod, and the annotation in which the Job controller puts each.
_ANNOTATIONS = {
    "JAX_PROCESS_ID": INDEX_LABEL,
    FAILURES: "batch.kubernetes.io/job-index-failure-count",
    STOPS: "batch.kubernetes.io/job-index-ignored-failure-count",
}
DISK_RESOURCE = "ephemeral-storage"
_STALL_CHECK = "stall-check"  # The name of the init container.
_MAIN_CONTAINER = {"kubectl.kubernetes.io/default-container": "maxtrn"}
_IF_MISSING = "Install it, or add --dry-run to see the manifests."


@dataclasses.dataclass(frozen=True)
class Pods:
    """The pods of a launch, each of which runs one rank.

    Attributes:
        name: The name of the Job and of its Service.
        image: An image that has maxtrn installed.
        count: The number of pods.
        resources: The limits of each pod, as in `{"nvidia.com/gpu": "8"}`.
        volumes: Each is `CLAIM:/INSIDE[:ro]` or `/HOST[:/INSIDE[:ro]]`.
        node_selector: The labels that a node must have.
        namespace: The namespace, if not kubectl's current one.
        service_account: The pods' service account, if not the default one.
        secret: The name of the Secret that holds the secret variables.
        disk_gib: The room that each pod needs on its node's own disk, if that is known to be much.
        training: The CONFIG and the overrides, if the pods train.
    """

    name: str
    image: str
    count: int
    resources: Mapping[str, str]
    volumes: Sequence[str] = ()
    node_selector: Mapping[str, str] = dataclasses.field(default_factory=dict)
    namespace: str | None = None
    service_account: str | None = None
    secret: str = "maxtrn"
    disk_gib: int = 0
    training: Sequence[str] = ()

    def __post_init__(self) -> None:
        # A pod's host name is the Job's name and the pod's index, and must be a DNS label.
        if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", self.name) or len(f"{self.name}-{self.count}") > 63:
            raise InputError(f"Kubernetes cannot name a job {self.name!r}. Use up to 55 of a-z, 0-9 and inner dashes.")
        for source, target, mode in self.mounts:
            if not (source and target.startswith("/") and mode in ("", "ro", "rw")):
                raise InputError(f"The volume {source!r} needs the form CLAIM:/INSIDE[:ro] or /HOST[:/INSIDE[:ro]].")

    @property
    def mounts(self) -> list[Mount]:
        return [Mount.parse(volume) for volume in self.volumes]


def _escape(text: str) -> str:
    """Escapes an argument or a variable, in which Kubernetes would replace `$(NAME)` and turn `$$` into `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _without_empty(fields: Manifest) -> Manifest:
    return {name: value for name, value in fields.items() if value}


def _environment(spec: LaunchSpec, pods: Pods, port: int) -> list[Manifest]:
    rank_variables = ranks.variables(f"{pods.name}-0.{pods.name}:{port}", pods.count, 0)
    entries: list[Manifest] = []
    for name, value in {**spec.env, **rank_variables, FAILURES: "", STOPS: ""}.items():
        if name in _ANNOTATIONS:
            field = {"fieldPath": f"metadata.annotations['{_ANNOTATIONS[name]}']"}
            entries.append({"name": name, "valueFrom": {"fieldRef": field}})
        elif is_secret(name, value):
            entries.append({"name": name, "valueFrom": {"secretKeyRef": {"name": pods.secret, "key": name}}})
        else:
            entries.append({"name": name, "value": _escape(value)})
    return entries


def _volumes(pods: Pods) -> tuple[list[Manifest], list[Manifest]]:
    """Returns the pod's volumes, and its container's mounts of them."""
    # Collectives inside a node need more shared memory than a container's 64 MiB.
    volumes: list[Manifest] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts: list[Manifest] = [{"name": "shm", "mountPath": "/dev/shm"}]
    names: dict[str, str] = {}
    for source, target, mode in pods.mounts:
        if source not in names:  # A pod that lists one claim twice never starts.
            names[source] = f"volume-{len(names)}"
            if source.startswith("/"):
                volumes.append({"name": names[source], "hostPath": {"path": source}})
            else:
                volumes.append({"name": names[source], "persistentVolumeClaim": {"claimName": source}})
        mounts.append(_without_empty({"name": names[source], "mountPath": target, "readOnly": mode == "ro"}))
    return volumes, mounts


def _pod(spec: LaunchSpec, pods: Pods, port: int) -> Manifest:
    volumes, mounts = _volumes(pods)
    # A request has the pod placed on a node with that much room. A limit would have it evicted for using more.
    requests = {DISK_RESOURCE: f"{pods.disk_gib}Gi"} if pods.disk_gib else {}
    container: Manifest = {
        "name": "maxtrn",
        "image": pods.image,
        "command": [_escape(argument) for argument in spec.argv],
        "workingDir": spec.cwd,
        "env": _environment(spec, pods, port),
        "resources": _without_empty({"limits": dict(pods.resources), "requests": requests}),
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}} if EFA_RESOURCE in pods.resources else None,
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    # It has the rank's resources, which a quota may demand of it. A pod is charged for the greater, not for the sum.
    stall_argv = [spec.python, "-m", stalls.__name__, *pods.training]
    stall_check = container | {"name": _STALL_CHECK, "command": [_escape(argument) for argument in stall_argv]}
    return _without_empty(
        {
            "subdomain": pods.name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": int(spec.grace),
            "serviceAccountName": pods.service_account,
            "nodeSelector": dict(pods.node_selector),
            # Nodes with accelerators are often tainted with the name of their resource.
            "tolerations": [{"key": name, "operator": "Exists"} for name in pods.resources if "/" in name],
            "initContainers": [_without_empty(stall_check)],
            "containers": [_without_empty(container)],
            "volumes": volumes,
        }
    )


def manifests(spec: LaunchSpec, pods: Pods, restarts: int) -> tuple[Manifest, Manifest]:
    """Returns the Job and its headless Service. Kubernetes replaces a pod that fails up to `restarts` times."""
    port = spec.port or ranks.PORTS[0]
    labels = {"app.kubernetes.io/name": "maxtrn", "maxtrn/job": pods.name}
    metadata = _without_empty({"name": pods.name, "namespace": pods.namespace, "labels": labels})
    stalled = {"containerName": _STALL_CHECK, "operator": "In", "values": [stalls.EXIT_STALLED]}
    failure_rules = [
        {"action": "FailJob", "onExitCodes": stalled},
        # When one pod is evicted, all save and stop, and all must come back. That does not count as a failure.
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [EXIT_STOPPED]}},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [InputError.exit_status]}},
    ]
    job = {
        "completionMode": "Indexed",
        "completions": pods.count,
        "parallelism": pods.count,
        "backoffLimitPerIndex": restarts,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": failure_rules},
        "template": {"metadata": {"labels": labels, "annotations": _MAIN_CONTAINER}, "spec": _pod(spec, pods, port)},
    }
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": labels,
        "ports": [{"name": "coordinator", "port": port}],
    }
    return (
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    )


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# kubectl reads more words as numbers or booleans than PyYAML does, such as 1e3 and y. This has them quoted.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][\w.+-]*$|[yYnN]$"), None)


def to_yaml(*documents: Manifest) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**20)


def check_installed() -> None:
    scheduler_commands.find("kubectl", _IF_MISSING)


def submit(name: str, job: Manifest, service: Manifest, context: str | None) -> None:
    """Creates the Job, which is called `name`, and its Service. `context` is one of kubectl's."""
    kubectl = ["kubectl", f"--context={context}"] if context else ["kubectl"]

    def send(document: Manifest, *arguments: str) -> None:
        scheduler_commands.call([*kubectl, *arguments, "--filename=-"], to_yaml(document), _IF_MISSING)

    # Without its Service a Job would hold its nodes and wait, so the server is first asked whether it accepts that.
    send(service, "apply", "--dry-run=server")
    try:
        # `apply` would take a Job that has ended for one that is up to date, and start nothing.
        send(job, "create")
    except scheduler_commands.SchedulerError as error:
        if "AlreadyExists" not in error.stderr:
            raise
        raise InputError(
            f"There is a Job named {name} already. Give another --name, or first run `kubectl delete job {name}`."
        ) from None
    send(service, "apply")
