"""`nki.collectives`, among the devices of `simulate_ranks`. A dry run checks rank 0 alone."""

from collections.abc import Callable, Sequence

import numpy as np
from maxtrn.kernels.interpreter.constants import HBM, SBUF, SHARED_HBM, TRN2, TRN3, MemoryRegion
from maxtrn.kernels.interpreter.core import Core, instruction
from maxtrn.kernels.interpreter.dtypes import fp32
from maxtrn.kernels.interpreter.errors import kernel_error
from maxtrn.kernels.interpreter.isa import checks
from maxtrn.kernels.interpreter.memory import Values, read, write
from maxtrn.kernels.interpreter.objects import NKIObject, VirtualRegister
from maxtrn.kernels.interpreter.operators import Operator, fold
from maxtrn.kernels.interpreter.races import check_races
from maxtrn.kernels.interpreter.tensor import NkiTensor
from maxtrn.kernels.interpreter.timing import costs, formulas

Tensors = Sequence[NkiTensor]
_REDUCTIONS = ("add", "maximum", "minimum")


class ReplicaGroup(NKIObject):
    """Lists of ranks, each of which runs a collective among its own."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        lists = isinstance(groups, (list, tuple)) and all(isinstance(group, (list, tuple)) for group in groups)
        self.groups = [list(group) for group in groups] if lists else []
        ranks = [rank for group in self.groups for rank in group]
        if not ranks or len(set(ranks)) < len(ranks) or len(set(map(len, self.groups))) > 1:
            raise kernel_error("ReplicaGroup", f"{groups!r} is not one. Give equally long lists that share no rank.")


def _own_group(core: Core, replica_group: ReplicaGroup) -> list[int]:
    if not isinstance(replica_group, ReplicaGroup):
        raise core.error(f"replica_group is {replica_group!r}. Wrap the lists of ranks in ReplicaGroup.")
    for group in replica_group.groups:
        if core.rank in group:
            return group
    raise core.error(f"rank {core.rank} runs this, but is in none of {replica_group.groups}. Put it in a group.")


def _check_operands(
    core: Core, srcs: Tensors, dsts: Tensors, spaces: Sequence[MemoryRegion], priority: int | None
) -> None:
    if not all(isinstance(given, (list, tuple)) for given in (srcs, dsts)) or not srcs or len(srcs) != len(dsts):
        raise core.error("srcs and dsts are lists of tensors. Give one dst for each src.")
    for tensor in (*srcs, *dsts):
        checks.tensor(core, "each operand", tensor, spaces)
        if core.lnc == 2 and tensor.buffer is not SHARED_HBM:
            raise core.error("AWS does not say how two cores' own tensors take part. Use nl.shared_hbm, or one core.")
    if any(tensor.buffer is SBUF for tensor in (*srcs, *dsts)) and (len(srcs) > 1 or srcs[0].buffer != dsts[0].buffer):
        raise core.error("in SBUF a collective takes one src and one dst, both there. Put all the tensors in HBM.")
    if priority is not None:
        core.require(TRN3, "priority", "Leave it out.")
        checks.in_range(core, "priority", priority, 3, 0)


def _check_shapes(core: Core, srcs: Tensors, dsts: Tensors, axis: int = 0, times: int = 1, pieces: int = 1) -> None:
    """Check that each dst has the shape of its src, with `axis` divided by `pieces` and multiplied by `times`."""
    for src, dst in zip(srcs, dsts, strict=True):
        checks.dtype(core, "each dst", dst, (src.dtype,))
        if src.shape[axis] % pieces:
            raise core.error(f"axis {axis} of {src} does not divide among {pieces} ranks. Pad it.")
        shape = (*src.shape[:axis], src.shape[axis] // pieces * times, *src.shape[axis + 1 :])
        if dst.shape != shape:
            raise core.error(f"dst is {dst}, but {src} gives the shape {shape}. Give dst that shape.")


def _check_axis(core: Core, axis: int, allowed: tuple[int, ...] = (0,)) -> None:
    if axis not in allowed:
        raise core.error(f"collective_dim cannot be {axis!r} here. Use {' or '.join(map(str, allowed))}.")


def _needs_ranks(core: Core) -> None:
    if core.meet_ranks is None and not core.dry:
        raise core.error("this needs the other devices. Run the kernel with interpreter.simulate_ranks.")


def _join_cores(core: Core, place: str, tensors: Tensors) -> None:
    """Under `kernel[2]`, wait for the other core, as at a barrier on `tensors`."""
    if core.lnc == 2:
        core.meet(place, None)
        if core.index == 0:  # It resumes first, while core 1 still waits.
            for tensor in tensors:
                check_races(tensor.storage)


def _meet(
    core: Core, sent: Tensors, dsts: Tensors, how: object, senders: list[int], receive: Callable[[list[Values]], None]
) -> None:
    """Call `receive` with each sender's copies of `sent`, or with none in a dry run. Every rank must agree on `how`."""
    _needs_ranks(core)
    costs.charge(core, formulas.CONTROL)
    if not core.executions:
        return
    place = f"{core.instruction} of {list(sent)} by {how}"
    _join_cores(core, place, (*sent, *dsts))
    if core.index == 0:  # A device is one rank, whose tensors both cores share.
        own = [None if (values := read(core, tensor)) is None else values.copy() for tensor in sent]
        everyone = core.meet_ranks(place, own) if core.meet_ranks else []
        if everyone and (absent := [rank for rank in senders if rank not in range(len(everyone))]):
            raise core.error(f"there is no rank {absent[0]} among {len(everyone)}. Give arguments for every rank.")
        receive([everyone[rank] for rank in senders if everyone])
    _join_cores(core, place, (*sent, *dsts))


def _exchange(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    how: object,
    senders: list[int],
    combine: Callable[[list[Values]], np.ndarray],
) -> None:
    """Write `combine` of the senders' copies of each src to its dst."""

    def receive(copies: list[Values]) -> None:
        for at, dst in enumerate(dsts):
            if senders or core.dry:
                write(core, dst, None if core.dry else combine([tensors[at] for tensors in copies]))

    _meet(core, srcs, dsts, how, senders, receive)


def _reduced(name: str, parts: list[np.ndarray]) -> np.ndarray:
    return fold(name, fp32(np.stack(parts)), 0)[0]


@instruction(label="nki.collectives.all_reduce")
def all_reduce(
    core: Core, srcs: Tensors, dsts: Tensors, replica_group: ReplicaGroup, op: Operator, priority: int | None = None
) -> None:
    group = _own_group(core, replica_group)
    name = checks.operator(core, "op", op, _REDUCTIONS)
    _check_operands(core, srcs, dsts, (SBUF, *HBM), priority)
    _check_shapes(core, srcs, dsts)
    _exchange(core, srcs, dsts, (name, replica_group.groups), group, lambda parts: _reduced(name, parts))


@instruction(label="nki.collectives.all_gather")
def all_gather(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
) -> None:
    group = _own_group(core, replica_group)
    _check_operands(core, srcs, dsts, (SBUF, *HBM), priority)
    _check_axis(core, collective_dim, (0, 1) if srcs[0].buffer is SBUF else (0,))
    _check_shapes(core, srcs, dsts, collective_dim, times=len(group))
    how = (collective_dim, replica_group.groups)
    _exchange(core, srcs, dsts, how, group, lambda parts: np.concatenate(parts, collective_dim))


@instruction(label="nki.collectives.reduce_scatter")
def reduce_scatter(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    op: Operator,
    priority: int | None = None,
) -> None:
    group = _own_group(core, replica_group)
    name = checks.operator(core, "op", op, _REDUCTIONS)
    _check_operands(core, srcs, dsts, (SBUF, *HBM), priority)
    _check_axis(core, collective_dim)
    _check_shapes(core, srcs, dsts, pieces=len(group))

    def own_piece(parts: list[np.ndarray]) -> np.ndarray:
        return np.split(_reduced(name, parts), len(group))[group.index(core.rank)]

    _exchange(core, srcs, dsts, (name, replica_group.groups), group, own_piece)


@instruction(label="nki.collectives.all_to_all")
def all_to_all(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    collective_dim: int,
    priority: int | None = None,
) -> None:
    group = _own_group(core, replica_group)
    _check_operands(core, srcs, dsts, HBM, priority)
    _check_axis(core, collective_dim)
    _check_shapes(core, srcs, dsts, times=len(group), pieces=len(group))

    def own_pieces(parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([np.split(part, len(group))[group.index(core.rank)] for part in parts])

    _exchange(core, srcs, dsts, replica_group.groups, group, own_pieces)


@instruction(label="nki.collectives.collective_permute")
def collective_permute(
    core: Core, srcs: Tensors, dsts: Tensors, source_target_pairs: Sequence[Sequence[int]], priority: int | None = None
) -> None:
    """A rank that is no pair's target keeps its dst as it was."""
    _check_operands(core, srcs, dsts, HBM, priority)
    checks.in_range(core, "the number of tensors", len(srcs), 1)
    _check_shapes(core, srcs, dsts)
    if len({target for _, target in source_target_pairs}) < len(source_target_pairs):
        raise core.error(f"{source_target_pairs} sends twice to one rank. Name each target once.")
    senders = [source for source, target in source_target_pairs if target == core.rank]
    _exchange(core, srcs, dsts, source_target_pairs, senders, lambda parts: parts[0])


def _exchange_uneven(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata: NkiTensor,
    column: int,
    counts_known: bool,
    has_starts: bool,
) -> None:
    """Receive from each rank the run of its flattened src that `column` of its metadata names.

    The metadata's rows are the counts to send, where they start, the counts received, and where those are put.
    """
    group = _own_group(core, replica_group)
    checks.in_range(core, "the number of tensors", len(srcs), 1)
    checks.dtype(core, "dst", dsts[0], (srcs[0].dtype,))
    checks.tensor(core, "metadata_tensor", metadata, (SHARED_HBM,) if core.lnc == 2 else (SBUF, *HBM))
    checks.dtype(core, "metadata_tensor", metadata, ("uint32",))
    height = 4 if has_starts else 3
    if metadata.shape[-1] != len(group) or metadata.size not in (height * len(group), 4 * len(group)):
        raise core.error(f"metadata_tensor is {metadata}. Give it {height} rows of {len(group)}.")
    dst = dsts[0].reshape((-1,))
    slot = dsts[0].size // len(group)

    def receive(copies: list[Values]) -> None:
        if core.dry:
            write(core, dst, None)
        starts = read(core, metadata[..., 3, :]) if has_starts else np.arange(len(group)) * slot
        for at, (values, table) in enumerate(copies):
            count, start = table.reshape(2, -1)[:, column].tolist()
            to = int(starts.ravel()[at])
            if start + count > values.size or to + count > dst.size or (count > slot and not has_starts):
                raise core.error(f"the {count} elements from rank {group[at]} overrun src or dst. Mend the metadata.")
            if count:
                write(core, dst[to : to + count], values.ravel()[start : start + count])
        if not counts_known:
            counts = [table.reshape(2, -1)[0, column] for _, table in copies]
            write(core, metadata[..., 2, :], np.array(counts, np.uint32))

    _meet(core, (srcs[0], metadata[..., :2, :]), dsts, replica_group.groups, group, receive)


@instruction(since=TRN2, label="nki.collectives.all_gather_v")
def all_gather_v(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
) -> None:
    _check_operands(core, srcs, dsts, HBM, priority)
    if has_rdispls or core.lnc != 2 or len(_own_group(core, replica_group)) != 4:
        raise core.error("NKI has this only for kernel[2], groups of 4 ranks, and no has_rdispls. Use all_gather.")
    _exchange_uneven(core, srcs, dsts, replica_group, metadata_tensor, 0, recv_counts_known, False)


@instruction(label="nki.collectives.all_to_all_v")
def all_to_all_v(
    core: Core,
    srcs: Tensors,
    dsts: Tensors,
    replica_group: ReplicaGroup,
    metadata_tensor: NkiTensor,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
) -> None:
    _check_operands(core, srcs, dsts, HBM, priority)
    if has_rdispls:
        core.require(TRN3, "has_rdispls", "Leave it out.")
    column = _own_group(core, replica_group).index(core.rank)
    _exchange_uneven(core, srcs, dsts, replica_group, metadata_tensor, column, recv_counts_known, has_rdispls)


@instruction(label="nki.collectives.rank_id")
def rank_id(core: Core) -> VirtualRegister:
    _needs_ranks(core)
    costs.charge(core, formulas.CONTROL)
    return VirtualRegister(None if core.dry else core.rank, frozen=True)


MEMBERS: dict[str, object] = {
    member.__name__: member
    for member in (
        ReplicaGroup,
        all_reduce,
        all_gather,
        reduce_scatter,
        all_to_all,
        all_gather_v,
        all_to_all_v,
        collective_permute,
        rank_id,
    )
}
