"""Several processes that train one model: joining them, and having them agree."""

import concurrent.futures
import contextlib
import ipaddress
import json
import logging
import math
import os
import resource
import socket
import zlib
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.hardware import deadlines, ranks
from maxtrn.logs import log
from maxtrn.storage.files import JsonValue

_JOIN_SECONDS = 300
_LONGEST_JOIN = 10**6
_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"


def join() -> int:
    """Connect to the other processes that the environment names, if any, and return how many there are.

    It is our own variables or `srun`'s that name them. JAX's own detection would probe cloud metadata servers.
    """
    if not jax.distributed.is_initialized():
        os.environ.update(ranks.from_slurm(os.environ))
        values = [os.environ.get(name, "") for name in ranks.JOINING]
        if not any(values) or values[1] == "1":
            return 1
        _connect(*values)
    count, rank = (os.environ.get(name) for name in ranks.JOINING[1:])
    if not (count and rank):
        # The program has joined by itself. Asking JAX in public would start its devices, whose count is yet to be set.
        from jax._src.distributed import global_state

        count = str(global_state.num_processes)
        rank = str(global_state.process_id)
    if int(rank):
        log.setLevel(logging.ERROR)
    return int(count)


def _connect(address: str, count: str, rank: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and all(text.isdecimal() for text in (port, count, rank)) and int(rank) < int(count)):
        found = ", ".join(f"{name}={os.environ.get(name, '')!r}" for name in ranks.JOINING)
        raise InputError(f"Several processes need a HOST:PORT, a count, and a rank below it. Found {found}.")
    if ranks.TETHERED in os.environ:  # Elsewhere the name may be still to come, as a pod's is.
        _check_known(host.strip("[]"))
    _raise_memlock_limit()
    # gRPC would go by the web proxy that many clusters set, and wait there in vain.
    if any(os.environ.get(f"{kind}_proxy") for kind in ("grpc", "https", "http")):
        direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = ",".join(filter(None, (direct, host.strip("[]"))))  # noqa: SIM112
        jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # The loop handles SIGTERM itself.
    patience = min(deadlines.given(os.environ).get("start", _JOIN_SECONDS), _LONGEST_JOIN)
    # In a thread, since a signal would otherwise wait for as long as the other processes take to come.
    joining = concurrent.futures.ThreadPoolExecutor(1).submit(
        jax.distributed.initialize,
        address,
        int(count),
        int(rank),
        local_device_ids=ranks.own_gpus(os.environ),
        cluster_detection_method="deactivate",
        initialization_timeout=math.ceil(patience),
        coordinator_bind_address=bind_address(host, port, os.environ) if int(rank) == 0 else None,
    )
    try:
        joining.result()
    except RuntimeError as error:
        raise MaxtrnError(f"Cannot join the processes at {address}: {error}") from None


def _raise_memlock_limit() -> None:
    """RDMA and EFA pin memory, and Slurm gives its tasks the login node's soft limit on that, often 8 MiB or less."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def bind_address(host: str, port: str, environ: ranks.Variables) -> str:
    """Returns where the coordinator listens: at the address `host`, by which the others reach it, and at no other.

    The coordinator asks for no password, and JAX's default is every interface.
    """
    if environ.get(_BIND_VARIABLE):
        return environ[_BIND_VARIABLE]
    name = host.strip("[]")
    own = _own_addresses(name)
    if not own and name.startswith(f"{socket.gethostname()}."):
        own = _own_addresses(socket.gethostname())  # A pod knows its own address before the cluster's DNS does.
    # Debian gives a host's own name a loopback address, which is not what that name means to other hosts.
    if not (name == "localhost" or name in map(str, own) or ranks.is_on_one_host(environ)):
        own = [address for address in own if not address.is_loopback]
    if not own:
        log.warning(
            f"This host cannot tell which of its addresses the others know as {name}, so the coordinator listens on "
            f"all. To close the rest, give that address as --coordinator or vpc_ip, or set {_BIND_VARIABLE}."
        )
        return f"[::]:{port}"
    address = min(own, key=lambda address: address.version)
    return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"


def _own_addresses(name: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Returns those addresses of `name` that this host can listen on. One that a gateway translates is not such."""
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    own = []
    for family, _, _, _, endpoint in found:
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind(endpoint)
            own.append(ipaddress.ip_address(endpoint[0]))
    # A host's own name often has link-local addresses too, which the others do not know it by.
    return [address for address in own if address.version == 4 or not address.is_link_local]


def _check_known(coordinator: str) -> None:
    """JAX would ask for the name again and again, in silence."""
    try:
        socket.getaddrinfo(coordinator, None)
    except socket.gaierror as error:
        if error.errno != socket.EAI_AGAIN:
            raise InputError(
                f"This host knows no {coordinator}, which is to coordinate. Give an address of it that all the hosts "
                "can reach: as --coordinator, or as its vpc_ip in a cluster file."
            ) from None


def is_first() -> bool:
    """Returns whether this is the process that writes the logs."""
    return jax.process_index() == 0


def gather(*values: int) -> np.ndarray:
    """`[processes, len(values)]`. Every process must call it at the same point."""
    own = np.array(values, np.int32)
    return own[None] if jax.process_count() == 1 else multihost_utils.process_allgather(own)


def least(count: int) -> int:
    """Returns the least of the processes' counts, which may be too large for `gather`."""
    return min(_gather_count(count))


def most(count: int) -> int:
    """Returns the greatest of the processes' counts, which may be too large for `gather`."""
    return max(_gather_count(count))


def _gather_count(count: int) -> list[int]:
    return [high * 2**31 + low for high, low in gather(*divmod(count, 2**31)).tolist()]


def gather_json(value: JsonValue) -> list[JsonValue]:
    """Returns the `value` of each process, as JSON gives it back. Every process must call it at the same point."""
    text = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(text)]
    size = max(4096, 1 << int(gather(len(text)).max()).bit_length())  # Each size is compiled, so there are few.
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(size), np.int32))
    return [json.loads(row.tobytes()) for row in rows]


def first_says(value: object) -> bool:
    """Returns the first process's answer, for a question about files that it may be about to change."""
    return bool(gather(bool(value))[0, 0])


def check_same(values: Mapping[str, object]) -> None:
    """Processes that differ in any of these would hang, or quietly train on something that no one asked for."""
    digests = gather(*(zlib.crc32(repr(value).encode()) >> 1 for value in values.values()))
    if (differs := digests != digests[0]).any():
        names = ", ".join(name for name, odd in zip(values, differs.any(0), strict=True) if odd)
        raise InputError(
            f"Process {differs.any(1).argmax()} differs from process 0 in {names}. "
            "Start every process with the same recipe, overrides and data."
        )


def hosts() -> list[int]:
    """For each process, the rank of the first process on its host."""
    names = gather(zlib.crc32(socket.gethostname().encode()) >> 1)[:, 0].tolist()
    return [names.index(name) for name in names]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If this block fails in one process, it does in all and with the same status, so that none waits for ever."""
    try:
        yield
    except MaxtrnError as error:
        gather(error.exit_status)
        raise
    if (failed := gather(0)[:, 0]).any():
        kind = InputError if failed.max() == InputError.exit_status else TrainingError
        raise kind(f"Process {failed.argmax()} could not start; its own message says why.")
