"""Reads one checkpoint.

STEP/model/                     The weights: an Orbax item of arrays by dotted name.
STEP/optimizer/                 The rest of the state, in the same form.
STEP/metadata/metadata.json     The format version, every array's shape, and what the trainer adds.
STEP/tokenizer/tokenizer.json   Absent if the tokenizer is bytes.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint import chunks
from maxtrn.checkpoint.arrays import ArrayLike, by_item, describe, is_random_key, item_of, named_arrays
from maxtrn.checkpoint.metadata import FORMAT_VERSION, digest_of, is_from_trainer, upgrade
from maxtrn.checkpoint.steps import BEST, METADATA, TOKENIZER, is_removed, saved_steps
from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.storage import s3
from maxtrn.storage.files import JsonObject, fingerprint
from maxtrn.storage.s3 import Place
from maxtrn.storage.s3.urls import for_each
from maxtrn.tokenizers.tokenizer import Conventions, Tokenizer

if TYPE_CHECKING:
    from tensorstore import TensorStore

Tree = TypeVar("Tree")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
# A part of a stored array, and the memory to read it into.
_Read = tuple[str, chunks.Index, np.ndarray]

_ALIGNMENT = 64  # XLA's CPU back end adopts memory with this alignment without copying it.
_BATCH_BYTES = 2**28  # How much is read at once, unless one array is larger.
_MAX_DIFFERENCES_SHOWN = 8
_MAX_ATTEMPTS = 10  # At reading a run that keeps pruning what is being read.


class DamageError(InputError):
    """A checkpoint's files are missing, cut short or altered. One that merely cannot be read now is not damaged."""

    def __init__(
        self, path: Place, reason: str, fix: str = "Copy it again, or move it away so that the one before it is used."
    ) -> None:
        super().__init__(f"{path} is damaged, or is not a maxtrn checkpoint ({reason}). {fix}")
        self.path = path
        self.reason = reason


class PrunedError(DamageError):
    """A checkpoint was removed while it was being read, as happens when its run saves a later one."""

    def __init__(self, path: Place) -> None:
        super().__init__(path, "it was removed")
        self.args = (
            f"{path} was removed while it was being read, as a live run does with old checkpoints. Try again.",
        )


def despite_pruning(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function that finds a checkpoint and reads it, so that it starts again if that one is pruned."""

    @functools.wraps(read)
    def read_again_if_pruned(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for _ in range(_MAX_ATTEMPTS):
            try:
                return read(*arguments, **options)
            except PrunedError as error:
                pruned = error.path
                log.info(f"{pruned} has just been pruned, so the run is opened again.")
        raise TrainingError(
            f"The checkpoints in {pruned.parent} are pruned faster than one can be read. Stop the run, or resume it "
            "with a higher checkpoint.keep."
        )

    return read_again_if_pruned


class Checkpoint:
    """One `checkpoints/STEP` folder, on a disk or in a bucket. Opening it reads and verifies only its metadata.

    Attributes:
        path: The folder.
        step: The number of steps that the run had taken.
        metadata: The metadata in this release's form, whichever release wrote it.
        raw_metadata: `metadata.json` as it is stored, for writing it back with additions.
    """

    def __init__(self, path: Place) -> None:
        self.path = path.absolute() if isinstance(path, Path) else path
        self.raw_metadata = self._read_json(METADATA)
        self._verify_metadata()
        try:
            self.metadata = upgrade(self.raw_metadata, str(self.path))
        except (AttributeError, KeyError, TypeError) as error:
            if "digest" in self.raw_metadata:
                raise
            raise DamageError(self.path, f"{METADATA}: {error!r}") from None  # Format 1 has no other sign of damage.
        self.step = self.metadata["step"]
        self._items: dict[str, chunks.ItemStore] = {}
        self._opened: dict[str, TensorStore] = {}

    @classmethod
    def newest(cls, folder: Place) -> "Checkpoint | None":
        """Returns the newest checkpoint in `folder` whose metadata is sound, or None if there is no checkpoint.

        Raises:
            DamageError: If there are checkpoints, and all are damaged.
        """
        damaged: list[DamageError] = []
        for step in reversed(saved_steps(folder)):
            try:
                return cls(folder / str(step))
            except DamageError as error:
                damaged.append(error)
        if damaged:
            raise damaged[0]
        return None

    @classmethod
    @despite_pruning
    def at(cls, path: Place) -> "Checkpoint | None":
        """Returns the checkpoint `path`, or the newest one if `path` is a run directory or a folder of checkpoints.

        `checkpoints/best` means the best one, and so does the directory of a run that was stopped early or
        whose time budget ended worse.

        Raises:
            DamageError: If the one that `path` means is damaged. No other takes its place.
        """
        if path.name == BEST and saved_steps(path.parent):
            if best := cls.best(path.parent):
                return best
            raise InputError(
                f"{path.parent} has no best checkpoint: none was validated, or it was not kept. Name a step."
            )
        if (path / METADATA).parent.is_dir() and (path / "model").is_dir():
            return cls(path)
        last = cls._last(path / "checkpoints")
        progress = last.metadata["progress"] if last and is_from_trainer(last.metadata) else None
        if progress and (progress["stopped_early"] or progress["ended_on_best"]):
            return cls.best(path / "checkpoints") or last
        return last or cls._last(path)

    @classmethod
    def _last(cls, folder: Place) -> "Checkpoint | None":
        """Returns the checkpoint of the highest step. If that is damaged, the error names the newest sound one."""
        saved = saved_steps(folder)
        try:
            return cls(folder / str(saved[-1])) if saved else None
        except PrunedError:
            raise
        except DamageError as damage:
            try:
                earlier = cls.newest(folder)
            except DamageError:
                earlier = None
            raise _naming_another(damage, earlier) from None

    @classmethod
    def best(cls, folder: Place) -> "Checkpoint | None":
        """Returns the checkpoint in `folder` with the best score, if that was kept. A tie goes to the first.

        Raises:
            DamageError: If one whose score cannot be read may be the best.
        """
        sound: list[Checkpoint] = []
        damaged: dict[int, DamageError] = {}
        for step in saved_steps(folder):
            try:
                sound.append(cls(folder / str(step)))
            except PrunedError:
                raise
            except DamageError as damage:
                damaged[step] = damage
        scored = [
            (found.metadata["score"], found.step, found) for found in sound if found.metadata["score"] is not None
        ]
        best = min(scored)[-1] if scored else None
        for step, error in damaged.items():
            # A Trainer's checkpoint says which step was the best so far.
            later = [found for found in sound if found.step > step and is_from_trainer(found.metadata)]
            if not later or later[-1].metadata["progress"]["best_step"] in (step, None):
                raise _naming_another(error, best or (sound[-1] if sound else None))
        if best and is_from_trainer(sound[-1].metadata):
            # Under `checkpoint.keep_best=false`, the best of those that are left may not be the run's best.
            return best if sound[-1].metadata["progress"]["best_step"] in (best.step, None) else None
        return best

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Checkpoint":
        """Like `at`, for a path or URL that a user gave. It raises `InputError` if there is no checkpoint."""
        path = s3.place(model)
        found = cls.at(path)
        if found:
            return found
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a run directory, or one of its checkpoints/STEP folders.")

    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer that the run was trained with."""
        stored = self.metadata["tokenizer"]
        conventions = Conventions(
            config=stored["conventions"]["config"],
            generation=stored["conventions"]["generation"],
            published=stored["conventions"]["published"],
        )
        return Tokenizer.restore(self.tokenizer_definition(), stored["bos"], stored["eos"], conventions)

    def tokenizer_definition(self) -> JsonObject | None:
        """Returns the verified contents of `tokenizer.json`, or None if the tokenizer is bytes."""
        stored = self.metadata["tokenizer"]
        if stored["kind"] == "bytes":
            return None
        definition = self._read_json(TOKENIZER)
        if "digest" in stored and stored["digest"] != fingerprint(definition):
            raise DamageError(self.path, f"{TOKENIZER} is not as it was written")
        return definition

    def restore(self, like: Tree) -> Tree:
        """Returns the saved values of `like`, a tree of arrays or shapes, read straight into its shardings.

        The mesh that saved them plays no part. `like` may leave out the whole optimizer state. Each process reads its
        own shards and no others, and waits for no other process.
        """
        arrays = named_arrays(like)
        saved = by_item(self.metadata["arrays"])
        for item, wanted in by_item(arrays).items():
            self._check_same_arrays(saved.get(item, {}), wanted)
        restored: dict[str, jax.Array] = {}
        for batch in _batches_to_read(arrays):
            restored |= self._restore_batch(batch)
        return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in arrays])

    def read(self, name: str, index: chunks.Index) -> np.ndarray:
        """Returns a part of the array `name`, in the type that it is stored in."""
        result = np.empty([axis.stop - axis.start for axis in index], self._open(name).dtype.numpy_dtype)
        self._read_into([(name, index, result)])
        return result

    def _verify_metadata(self) -> None:
        stored = self.raw_metadata
        version = stored.get("format_version")
        if not isinstance(version, int):
            raise DamageError(self.path, "it has no format version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this maxtrn reads up to {FORMAT_VERSION}. "
                "Upgrade maxtrn."
            )
        has_digest = version > 1 or "digest" in stored
        if has_digest and stored.get("digest") != digest_of(stored):
            raise DamageError(self.path, f"{METADATA} is not as it was written")
        if not {"step", "arrays"} <= stored.keys():
            raise DamageError(self.path, f"{METADATA} lacks the step or the arrays")

    def _restore_batch(self, arrays: Mapping[str, ArrayLike]) -> dict[str, jax.Array]:
        for_each(self._open, arrays)
        reads: list[_Read] = []
        buffers: dict[str, dict[jax.Device | None, np.ndarray]] = {}
        for name, like in arrays.items():
            data = _as_stored(like)
            if tuple(self._open(name).shape) != tuple(data.shape):
                raise DamageError(self.path, f"{name} has another shape than {METADATA} gives")
            # Devices that hold the same shard share one read.
            device_bounds = _bounds_by_device(like, data.shape)
            shards = {bounds: _aligned_empty(bounds, data.dtype) for bounds in set(device_bounds.values())}
            reads += [(name, chunks.index_of(bounds), shard) for bounds, shard in shards.items()]
            buffers[name] = {device: shards[bounds] for device, bounds in device_bounds.items()}
        self._read_into(reads)
        return jax.block_until_ready({name: _put_on_devices(like, buffers[name]) for name, like in arrays.items()})

    def _open(self, name: str) -> "TensorStore":
        if name not in self._opened:
            item = item_of(name)
            with self._reading(name):
                if item not in self._items:
                    self._items[item] = chunks.ItemStore(self.path / item, self.metadata["format_version"])
                self._opened[name] = self._items[item].open(name)
        return self._opened[name]

    def _read_into(self, reads: Sequence[_Read]) -> None:
        """Does `reads` a chunk at a time, in threads. A chunk that several of them need is fetched once."""

        def read_chunk(parts: list[_Read]) -> None:
            name, index, buffer = parts[0]
            if len(parts) > 1:
                axes = zip(*(part_index for _, part_index, _ in parts), strict=True)
                index = tuple(slice(min(cut.start for cut in cuts), max(cut.stop for cut in cuts)) for cuts in axes)
                buffer = np.empty([axis.stop - axis.start for axis in index], buffer.dtype)
            with self._reading(name):
                self._items[item_of(name)].read(self._open(name), index, buffer)
            if len(parts) > 1:
                for _, part_index, target in parts:
                    target[...] = buffer[chunks.relative_to(part_index, index)]

        by_chunk: dict[tuple[str, tuple[int, ...]], list[_Read]] = {}
        for name, index, buffer in reads:
            chunk_shape = cast(Sequence[int], self._open(name).chunk_layout.read_chunk.shape or ())
            for in_array, in_buffer in chunks.split_into_chunks(index, chunk_shape):
                position = tuple(axis.start // size for axis, size in zip(in_array, chunk_shape, strict=True))
                by_chunk.setdefault((name, position), []).append((name, in_array, buffer[in_buffer]))
        for_each(read_chunk, by_chunk.values(), chunks.concurrent_reads(self.path))

    def _check_same_arrays(self, saved: Mapping[str, str], wanted: Mapping[str, ArrayLike]) -> None:
        described = {name: describe(array) for name, array in wanted.items()}
        lines = []
        for name in sorted({*saved, *described}):
            before = saved.get(name, "absent")
            now = described.get(name, "absent")
            # Reading converts between these two types, which a change of `train.precision` needs.
            if before.replace("bfloat16", "float32") != now.replace("bfloat16", "float32"):
                lines.append(f"  {name}: {before} -> {now}")
        if not lines:
            return
        if len(lines) > _MAX_DIFFERENCES_SHOWN:
            lines[_MAX_DIFFERENCES_SHOWN:] = [f"  and {len(lines) - _MAX_DIFFERENCES_SHOWN} more"]
        shown = "\n".join(lines)
        raise InputError(
            f"The arrays in {self.path} are not those of this model and optimizer:\n{shown}\n"
            "Use the code that saved them, or train in a new run.dir."
        )

    def _read_json(self, name: str) -> JsonObject:
        """Reads a file that maxtrn wrote. Unlike a user's file, one that does not parse is damaged."""
        with self._reading(name):
            content = (self.path / name).read_bytes()
        try:
            return {**json.loads(content)}
        except (ValueError, TypeError, RecursionError) as error:
            raise DamageError(self.path, f"{name}: {error}") from None

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Tells damage, for which a run goes back to an earlier checkpoint, from a failure to read."""
        try:
            yield
        except (chunks.CorruptError, OSError) as error:
            if is_removed(self.path):
                raise PrunedError(self.path) from None
            if isinstance(error, chunks.CorruptError):
                raise DamageError(self.path, f"{name}: {error}") from None
            if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
                raise DamageError(self.path, f"{name} is missing") from None
            raise InputError(
                f"Cannot read {name} in {self.path}: {error.strerror}. Check the disk and the files' permissions."
            ) from None


def _naming_another(damage: DamageError, other: Checkpoint | None) -> DamageError:
    fix = f"Copy it again, or ask for {other.path} in its place." if other else "Copy it again."
    return DamageError(damage.path, damage.reason, fix)


def _batches_to_read(arrays: Mapping[str, ArrayLike]) -> Iterator[dict[str, ArrayLike]]:
    """Groups the arrays, so that the host never holds much more than `_BATCH_BYTES` on their way to the devices."""
    batch: dict[str, ArrayLike] = {}
    size = 0
    for name, array in arrays.items():
        batch[name] = array
        size += array.size * array.dtype.itemsize
        if size >= _BATCH_BYTES:
            yield batch
            batch = {}
            size = 0
    if batch:
        yield batch


def _as_stored(like: ArrayLike) -> ArrayLike:
    """Returns the shape and type under which `like` is stored. A random key is stored as its integers."""
    return jax.eval_shape(jax.random.key_data, like) if is_random_key(like) else like


def _bounds_by_device(like: ArrayLike, shape: tuple[int, ...]) -> dict[jax.Device | None, chunks.Bounds]:
    """Returns the shard of each of this process's devices. An array with no sharding is one shard, under None."""
    sharding = getattr(like, "sharding", None)
    if sharding is None:
        return {None: tuple((0, size) for size in shape)}
    indexes = sharding.addressable_devices_indices_map(shape)
    return {device: chunks.bounds_of(index, shape) for device, index in indexes.items()}


def _aligned_empty(bounds: chunks.Bounds, dtype: np.dtype) -> np.ndarray:
    shape = [stop - start for start, stop in bounds]
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _put_on_devices(like: ArrayLike, buffers: Mapping[jax.Device | None, np.ndarray]) -> jax.Array:
    shards = []
    adopted = set()
    for device, buffer in buffers.items():
        # A CPU device adopts the buffer, so two replicas would otherwise be one piece of memory.
        needs_copy = id(buffer) in adopted and device is not None and device.platform == "cpu"
        shards.append(jax.device_put(buffer.copy() if needs_copy else buffer, device))
        adopted.add(id(buffer))
    sharding = getattr(like, "sharding", None)
    if sharding is None:
        array = shards[0]
    else:
        array = jax.make_array_from_single_device_arrays(_as_stored(like).shape, sharding, shards)
    if is_random_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return array
