"""Finds the file that each rank wrote of a checkpoint, and gathers their tensors under one set of names."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maxtrn.errors import InputError, listing
from maxtrn.pretrained.foreign import views
from maxtrn.pretrained.foreign.torch_files import attributes, damaged, deferred, read_size, read_torch, reading
from maxtrn.pretrained.foreign.views import View
from maxtrn.pretrained.source import JobPosition
from maxtrn.storage.files import JsonValue
from maxtrn.storage.pickles import StandIn

Tensors = dict[str, list[View]]  # Each one's shards, by tensor-parallel rank. Layers and experts are numbered globally.
NOT_WEIGHTS = r"_extra_state|inv_freq$|_cached$|^lora_config"
_LAYER = re.compile(r"(?<=\blayers\.)\d{1,9}")
_EXPERT = re.compile(r"(?<=\bexperts\.)\d{1,9}")


class AdamState(NamedTuple):
    """Adam's two moments and the master weights, each under the names of the checkpoint's weights, and its count."""

    first: Tensors
    second: Tensors
    master: Tensors  # Empty if the job kept no master copy.
    steps: int


@dataclasses.dataclass
class ForeignCheckpoint:
    """A checkpoint's tensors as it names them, and what else it holds."""

    path: Path
    tool: str
    tensors: Tensors
    files: list[Path]
    job: JobPosition | None = None
    args: Mapping[str, JsonValue] = dataclasses.field(default_factory=dict)  # Megatron-LM's.
    lora: Mapping[str, JsonValue] = dataclasses.field(default_factory=dict)  # NxD's.
    read_adam: Callable[[], AdamState | str] | None = None  # Returns the state, or a clause on why there is none.


class Rank(NamedTuple):
    tensor: int = 0
    stage: int = 0
    expert: int = 0


def check_complete(path: Path, ranks: Iterable[Rank], least: Sequence[int] = (1, 1, 1)) -> None:
    """Checks that every rank up to the highest is there, and that there are at least `least` of each kind."""
    present = set(ranks)
    sizes = [max(floor, *(rank[axis] + 1 for rank in present)) for axis, floor in enumerate(least)]
    every = itertools.product(*(range(min(size, len(present) + 1)) for size in sizes))
    if missing := next((rank for rank in every if rank not in present), None):
        kinds = zip(("tensor", "pipeline", "expert"), missing, sizes, strict=True)
        which = ", ".join(f"{kind} rank {at}" for kind, at, size in kinds if size > 1)
        raise InputError(f"{path} is missing the shard of {which}. Copy it there, from the node that wrote it.")


def whole_number(value: Any) -> int | None:
    """Returns `value` if it can be a count."""
    return int(value) if type(value) in (int, float) and 0 <= value < 2**62 and value == int(value) else None


def step_in(name: str) -> int | None:
    found = re.search(r"step=(\d+)", name)
    return int(found[1]) if found else None


def lightning_job(content: Any, name: str) -> JobPosition | None:
    """Returns how far a Lightning job had come. Its `content` has the step, and only its `name` has the samples."""
    step = whole_number(attributes(content).get("global_step"))
    samples = re.search(r"consumed_samples=(\d+)", name)
    step = step_in(name) if step is None else step
    return None if step is None else JobPosition(step, int(samples[1]) if samples else None)


def read_state(path: Path, state: Any, only: str = "") -> dict[str, View]:
    """Returns the weights in `state`, from the file `path`, whose names match `only`.

    xser keeps each in a file of its own.
    """
    found = {}
    referenced = _referenced(path)
    for name, value in _leaves(path, state, "", set()):
        if re.search(NOT_WEIGHTS, name) or not re.search(only, name) or value is None:
            continue
        if isinstance(value, StandIn) and value.name.endswith(".TensorReference"):
            value = referenced(value)
        if not isinstance(value, View) or not 0 < len(value.shape) < 4 or not all(value.shape):
            kind = f" but a {value:.40}" if isinstance(value, str) else ""
            raise InputError(f"{path}: {listing([name])} is no floating-point weight{kind}. Use a model not quantised.")
        found[name] = value
    return found


def _referenced(path: Path) -> Callable[[StandIn], Any]:
    """Returns a function that gives the tensor of each of xser's references in the file `path`."""
    folder = Path(f"{path}.tensors")
    listed = Path(f"{path}.info.pt")
    present = set(os.listdir(folder)) if folder.is_dir() else set()
    info = attributes(read_torch(listed)) if present and listed.exists() else {}

    def tensor(reference: StandIn) -> Any:
        with reading(path):
            (number,) = read_size([attributes(reference)["tid"]])
            shape = attributes(info.get(number, reference)).get("shape")
            file = folder / f"tensor_{number}.pt"
            return deferred(read_size(shape), file) if shape is not None and file.name in present else read_torch(file)

    return tensor


def _leaves(path: Path, state: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if not isinstance(state, dict) or id(state) in seen or prefix.count(".") > 16:
        raise damaged(path, "it holds no model's state")
    seen.add(id(state))
    for key, value in state.items():
        if not isinstance(key, str):
            raise damaged(path, "a tensor has no name")
        is_plain = type(value) is dict or (isinstance(value, StandIn) and value.name == "collections.OrderedDict")
        if is_plain and not re.search(NOT_WEIGHTS, key):
            yield from _leaves(path, value, f"{prefix}{key}.", seen)
        else:
            yield prefix + key, value


def with_tensor_files(paths: Iterable[Path]) -> list[Path]:
    return [file for path in paths for file in (path, *sorted(Path(f"{path}.tensors").glob("tensor_*.pt")))]


def _by_expert(state: Mapping[str, View]) -> dict[str, View]:
    """With one name, `experts.N.`, and one `[outputs, inputs]` matrix for each expert."""
    found = {}
    for name, view in state.items():
        if ".expert_mlps.mlp_op." in name and len(view.shape) == 3:
            for at, one in enumerate(views.unstacked(view)):
                found[name.replace(".expert_mlps.mlp_op.", f".experts.{at}.")] = views.transposed(one)
        else:
            grouped = re.sub(r"\.experts\.(linear_fc[12]\.(?:weight|bias))(\d+)$", r".experts.\2.\1", name)
            found[grouped.replace(".experts.local_experts.", ".experts.")] = view
    return found


def _count(pattern: re.Pattern[str], names: Iterable[str]) -> int:
    return 1 + max((int(found[0]) for name in names if (found := pattern.search(name))), default=-1)


def _shifted(pattern: re.Pattern[str], name: str, by: int) -> str:
    return pattern.sub(lambda found: str(int(found[0]) + by), name, 1)


def gather(path: Path, states: Mapping[Rank, Sequence[Mapping[str, View]]], *, local_layers: bool) -> Tensors:
    """Returns each tensor's shards, given each rank's states, of which it has one for each virtual stage.

    With `local_layers`, each state numbers its layers from 0.
    """
    tensor, stages, experts = (1 + max(rank[axis] for rank in states) for axis in range(3))
    turns = {len(chunks) for chunks in states.values()}
    if len(turns) > 1:
        raise InputError(f"The shards of {path} differ in their virtual stages. Check that they belong together.")
    tensors: Tensors = {}
    first_layer = 0
    for turn, stage in itertools.product(range(turns.pop()), range(stages)):
        own: Tensors = {}
        for expert, rank in itertools.product(range(experts), range(tensor)):
            state = _by_expert(states[Rank(rank, stage, expert)][turn])
            first_expert = expert * _count(_EXPERT, state)
            for name, view in state.items():
                if not expert or _EXPERT.search(name):
                    own.setdefault(_shifted(_LAYER, _shifted(_EXPERT, name, first_expert), first_layer), []).append(
                        view
                    )
        for name, shards in own.items():
            is_repeated = name in tensors and _LAYER.search(name)
            if is_repeated or len(shards) != tensor or len({shard.shape for shard in shards}) > 1:
                raise InputError(
                    f"The shards of {path} disagree on {listing([name])}. Check that they belong together."
                )
            tensors.setdefault(name, shards)  # The last stage may repeat the embedding.
        first_layer = max(first_layer, _count(_LAYER, own)) if local_layers else 0
    return tensors
