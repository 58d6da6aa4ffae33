"""Reads Adam's state from a Megatron-LM checkpoint, as tensors with the names and the shards of its weights.

| Format | Optimizer | The state is |
|---|---|---|
| legacy | plain | Numbered through PyTorch's groups of parameters, in each rank's file |
| legacy | distributed | In flat buffers, in a second file of each rank |
| `torch_dist` | plain; `fully_reshardable` | Named and shaped like the weights |
| `torch_dist` | `fully_sharded_model_space` | Named like the weights, with each shard flattened |
| `torch_dist` | `dp_reshardable`; `dp_zero_gather_scatter` | In each rank's flat buffers |

A job with expert parallelism chains several optimizers, of which the last has the experts.
"""

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxtrn.pretrained.foreign import megatron_buffers, ranks, views
from maxtrn.pretrained.foreign.megatron_args import MegatronArgs
from maxtrn.pretrained.foreign.megatron_buffers import Buffer, NoMoments, State, is_master_of
from maxtrn.pretrained.foreign.ranks import AdamState, Rank, whole_number
from maxtrn.pretrained.foreign.torch_dist import OPTIMIZER, ChunkIndex
from maxtrn.pretrained.foreign.torch_files import attributes, read_torch
from maxtrn.pretrained.foreign.views import View

_BUFFER_FILE = "distrib_optim.pt"
_KINDS = ("exp_avg", "exp_avg_sq", "param")  # Megatron's names for the parts of a `State`.
_EMBEDDING = "embedding.word_embeddings.weight"
_NOT_SAVED = "it was saved without its optimizer"
_UNKNOWN_FORM = "its optimizer's state is in a form that is not read"
_MISPLACED = "the master weights in its optimizer's state do not line up with the model's"
_OF_A_RANK = OPTIMIZER + r"distributed\.dp_group_idx_(?P<rank>\d+)\."
_BUCKET = re.compile(_OF_A_RANK + r"gbuf_idx_(?P<buffer>\d+)\.dtype_.*\.bucket_idx_(?P<bucket>\d+)\.param")
_GATHERED = re.compile(_OF_A_RANK + "param_state/shard_0_1")
_SETTINGS = re.compile(_OF_A_RANK + "optimizer/shard_0_1")
_BY_NAME = re.compile(OPTIMIZER + r"state\.(?P<kind>\w+)\.(?P<name>.*)")

_Parameters = dict[tuple[int, str], View]  # A rank's weights in the model's order, by virtual stage and name.


def read_or_explain(args: MegatronArgs, read: Callable[[], AdamState]) -> AdamState | str:
    """Returns what `read` does, or a clause that says why the state cannot be had."""
    if args.get("optimizer", "adam") != "adam":
        return "its optimizer was not Adam"
    if args.get("use_precision_aware_optimizer") is True:
        return "the state of Megatron's precision-aware optimizer is not read"
    try:
        return read()
    except NoMoments as why:
        return str(why)
    except (LookupError, TypeError, AttributeError, ValueError):  # Its pickles have passed their checksums.
        return _UNKNOWN_FORM


def _chain(saved: Any) -> list[Any]:
    """Returns the part of each chained optimizer in `saved`, which may be of a single one."""
    if isinstance(saved, dict) and set(saved) == set(range(len(saved))):
        return [saved[at] for at in range(len(saved))]
    return saved if isinstance(saved, list) else [saved]


def _steps(optimizers: Sequence[Any]) -> int:
    """Returns Adam's count. PyTorch keeps it with each parameter, and Apex and Transformer Engine with each group."""
    counts = []
    for optimizer in optimizers:
        inner = optimizer.get("optimizer", optimizer)
        counts += [group.get("step") for group in inner.get("param_groups", ())]
        states = inner.get("state", {}).items()
        counts += [state if key == "common_step" else state.get("step") for key, state in states]
    numbers = [count.read(()).item() if isinstance(count, View) else count for count in counts]
    steps = max((whole_number(number) or 0 for number in numbers), default=0)  # An empty group does not count along.
    if not steps:
        raise NoMoments("its optimizer holds no count of steps")
    return steps


def _coalesced(saved: Any) -> list[Buffer]:
    """Returns the buffers, one for each virtual stage, that one optimizer gathered from its data-parallel ranks."""
    if saved["buckets_coalesced"] is not True:
        raise NoMoments(_UNKNOWN_FORM)
    by_type = (saved[at] for at in range(len(saved) - 1))
    return [Buffer(State(*(flat[kind] for kind in _KINDS)), True) for one in by_type for flat in one.values()]


def _is_expert(name: str) -> bool:
    return ".experts." in name


def read_legacy(
    path: Path,
    files: Mapping[Rank, Path],
    saved: Mapping[Rank, Any],
    weights: Mapping[Rank, Sequence[Mapping[str, View]]],
) -> AdamState:
    """Reads the legacy format, given each rank's file, its `optimizer`, and its weights by virtual stage."""
    if not all(saved.values()):
        raise NoMoments(_NOT_SAVED)
    states = {}
    for rank, stages in weights.items():
        parameters = {(turn, name): view for turn, stage in enumerate(stages) for name, view in stage.items()}
        optimizers = _chain(saved[rank])
        if "state" in optimizers[0].get("optimizer", optimizers[0]):
            states[rank] = dict(_in_groups(parameters, optimizers))
        else:
            states[rank] = dict(_in_buffer_file(parameters, files[rank].with_name(_BUFFER_FILE), rank))

    def gathered(part: int) -> ranks.Tensors:
        by_rank: dict[Rank, list[dict[str, View]]] = {rank: [{} for _ in weights[rank]] for rank in weights}
        for rank, own in states.items():
            for (turn, name), state in own.items():
                if view := state[part]:
                    by_rank[rank][turn][name] = view
        return ranks.gather(path, by_rank, local_layers=True)

    return AdamState(gathered(0), gathered(1), gathered(2), _steps(_chain(saved[Rank()])))


def _in_groups(parameters: _Parameters, optimizers: Sequence[Any]) -> Iterator[tuple[tuple[int, str], State]]:
    """Yields each parameter's state from a plain optimizer, whose groups list their parameters in the model's order."""
    groups = {}
    for optimizer in optimizers:
        inner = optimizer.get("optimizer", optimizer)
        masters = optimizer.get("fp32_from_fp16_params")
        for at, group in enumerate(inner["param_groups"]):
            states = [inner["state"][number] for number in group["params"]]
            key = (bool(group.get("is_expert_parallel")), group["wd_mult"] == 0)
            if states and key in groups:
                raise NoMoments("its optimizer has groups of parameters that cannot be told apart")
            if states:
                pairs = zip(states, masters[at] if masters else [None] * len(states), strict=True)
                groups[key] = collections.deque(
                    State(one["exp_avg"], one["exp_avg_sq"], master) for one, master in pairs
                )
    has_expert_group = any(is_expert for is_expert, _ in groups)
    for (turn, name), weights in parameters.items():
        state = groups[has_expert_group and _is_expert(name), len(weights.shape) == 1].popleft()
        if state.first.shape != weights.shape or (state.master and not is_master_of(state.master, weights)):
            raise NoMoments(_MISPLACED)
        yield (turn, name), state
    if any(groups.values()):
        raise NoMoments(_UNKNOWN_FORM)


def _in_buffer_file(parameters: _Parameters, file: Path, rank: Rank) -> Iterator[tuple[tuple[int, str], State]]:
    """Yields each parameter's state from the distributed optimizer's own file."""
    if not file.exists():
        raise NoMoments(f"{file.parent.name} has no {file.name}")
    chain = _chain(read_torch(file))
    experts = [key for key in parameters if _is_expert(key[1])] if len(chain) > 1 else []
    parts = [(experts, [chain.pop()])] if experts else []
    if not rank.expert:  # The other ranks of expert parallelism leave the rest to the first.
        parts.append(([key for key in parameters if key not in experts], chain))
    for keys, optimizers in parts:
        buffers = [buffer for optimizer in optimizers for buffer in _coalesced(optimizer)]
        states = megatron_buffers.locate([parameters[key] for key in reversed(keys)], buffers[::-1])
        if states is None:
            raise NoMoments(_MISPLACED)
        yield from zip(keys, reversed(states), strict=True)


def read_distributed(index: ChunkIndex, common: Mapping[str, Any]) -> AdamState:
    """Reads the state in the `torch_dist` format. `common` is what the checkpoint holds once for all its ranks."""
    if not any(re.match(OPTIMIZER, name) for name in index.names):
        raise NoMoments(_NOT_SAVED)
    if any(map(_BY_NAME.fullmatch, index.names)):
        states = _by_name(index)
    else:
        states = _in_buffers(index, attributes(common["args"]))
    own_settings = next(filter(_SETTINGS.fullmatch, index.names), None)
    steps = _steps([index.pickled(own_settings)] if own_settings else _chain(common["optimizer"]))
    first, second, master = (
        {name: own for name, shards in states.items() if (own := [view for state in shards if (view := state[part])])}
        for part in range(3)
    )
    return AdamState(first, second, master, steps)


def _by_name(index: ChunkIndex) -> dict[str, list[State]]:
    """Returns the state of each weight, where the entries are named after the weights."""
    kinds: dict[str, dict[str, View]] = collections.defaultdict(dict)
    for found in filter(None, map(_BY_NAME.fullmatch, index.names)):
        view = _unflattened(index.tensor(found[0]), index.shape(found["name"]))
        kinds[found["kind"].removeprefix("fp32_")] |= index.unstacked(found["name"], view)
    masters = kinds["param"]
    states = {}
    for name, (weights,) in index.weights.items():
        state = State(kinds["exp_avg"][name], kinds["exp_avg_sq"][name], masters[name] if masters else None)
        # With several buckets, `fully_reshardable` may save each tensor from the wrong place in its buffer.
        if state.master and not is_master_of(state.master, weights):
            raise NoMoments(_MISPLACED)
        states[name] = [state]
    return states


def _unflattened(view: View, shape: tuple[int, ...]) -> View:
    """Returns `view` in `shape`. If it has one more axis, it is a grid of shards, each flat along that last axis."""
    if view.shape == shape:
        return view
    grid = view.shape[:-1]
    shard_shape = tuple(size // count for size, count in zip(shape, grid, strict=True))
    if np.prod(shard_shape) != view.shape[-1] or tuple(np.multiply(shard_shape, grid)) != shape:
        raise NoMoments(_UNKNOWN_FORM)
    flats = [view]
    for _ in grid:
        flats = [inner for outer in flats for inner in views.unstacked(outer)]
    corners = [np.multiply(at, shard_shape).tolist() for at in np.ndindex(grid)]
    return views.mosaic(shape, corners, [views.reshaped(flat, shard_shape) for flat in flats])


def _stored_buffers(index: ChunkIndex) -> dict[tuple[int, int, int], list[Buffer]]:
    """Returns the buckets of each buffer, by its optimizer, its number there, and its model-parallel rank."""
    buffers: dict[tuple[int, int, int], list[Buffer]] = {}
    for found in sorted(filter(None, map(_BUCKET.fullmatch, index.names)), key=lambda found: int(found["bucket"])):
        state = State(*(index.tensor(found[0].removesuffix("param") + kind) for kind in _KINDS))
        key = (int(found["optimizer"] or 0), int(found["buffer"]), int(found["rank"]))
        buffers.setdefault(key, []).append(Buffer(state, False))
    for found in filter(None, map(_GATHERED.fullmatch, index.names)):
        for number, buffer in enumerate(_coalesced(index.pickled(found[0]))):
            buffers[int(found["optimizer"] or 0), number, int(found["rank"])] = [buffer]
    return buffers


def _in_buffers(index: ChunkIndex, args: MegatronArgs) -> dict[str, list[State]]:
    """Returns the state of each weight's tensor-parallel shards, where each rank saved its flat buffers."""
    tensor, stages, expert, expert_tensor = (
        whole_number(args.get(f"{kind}_parallel_size"))
        for kind in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
    )
    tensor = tensor or 1
    expert = expert or 1
    buffers = _stored_buffers(index)
    last_optimizer = max(optimizer for optimizer, _, _ in buffers)
    whole = {name: view for name, (view,) in index.weights.items()}
    experts = {name: int(found[1]) for name in whole if (found := re.search(r"\.experts\.(\d+)", name)) and expert > 1}
    shared = {name: view for name, view in whole.items() if name not in experts}
    if (stages or 1) > 1 and "output_layer.weight" not in shared:  # The last stage has a copy of a tied embedding.
        shared["output_layer.weight"] = shared[_EMBEDDING]
    states: dict[str, list[State]] = collections.defaultdict(list)

    def add(tensors: Mapping[str, View], tensor_ranks: int, expert_rank: int | None) -> None:
        """Adds the state of `tensors`, which lie on that rank of expert parallelism, or are the shared ones."""
        ranks_in_stage = tensor_ranks if expert_rank is None else tensor_ranks * expert
        for rank in range(tensor_ranks):
            # In descending order, the stages' buffers run from the model's last parameter to its first.
            own = [
                bucket
                for optimizer, number, holder in sorted(buffers, reverse=True)
                if holder % ranks_in_stage == rank + tensor_ranks * (expert_rank or 0)
                and (expert > 1 and optimizer == last_optimizer) == (expert_rank is not None)
                for bucket in buffers[optimizer, number, holder]
            ]
            shards = megatron_buffers.tensor_shards(tensors, rank, tensor_ranks, is_gated=args.get("swiglu") is True)
            for name, state in _locate_in_any_order(shards, own).items():
                if name in whole:
                    states[name].append(state)

    add(shared, tensor, None)
    experts_per_rank = (max(experts.values(), default=0) + 1) // expert
    for rank in range(expert if experts else 0):
        own_experts = {name: whole[name] for name, number in experts.items() if number // experts_per_rank == rank}
        add(own_experts, expert_tensor or tensor, rank)
    return states


def _locate_in_any_order(shards: Mapping[str, View], buffers: Sequence[Buffer]) -> dict[str, State]:
    for order in megatron_buffers.possible_orders(list(shards)):
        if states := megatron_buffers.locate([shards[name] for name in reversed(order)], buffers):
            return dict(zip(reversed(order), states, strict=True))
    raise NoMoments(_MISPLACED)
