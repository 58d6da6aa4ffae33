"""Reading one checkpoint.

`STEP/model` holds the weights and `STEP/optimizer` the rest of the state, each as an Orbax item of
arrays by dotted name. `STEP/metadata/metadata.json` has the format version, every array's shape and
what the trainer adds; `STEP/tokenizer/tokenizer.json` is there unless the tokenizer is bytes.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint import chunks
from maxtrn.checkpoint.steps import METADATA, TOKENIZER, saved_steps
from maxtrn.errors import InputError
from maxtrn.logs import warn_once
from maxtrn.storage import s3
from maxtrn.storage.files import fingerprint
from maxtrn.storage.s3 import Place
from maxtrn.storage.s3.urls import for_each
from maxtrn.tokenizers.tokenizer import Conventions, Tokenizer

FORMAT_VERSION = 2
_ALIGNMENT = 64  # XLA's CPU back end takes memory that starts so without copying it.
_BATCH_BYTES = 2**28  # Read at once, unless one array's shards are larger.


class DamageError(InputError):
    """A checkpoint's files are missing, cut short or altered. One that merely cannot be read now is not damaged."""

    def __init__(self, path: Place, reason: str) -> None:
        super().__init__(
            f"{path} is damaged, or is not a maxtrn checkpoint ({reason}). "
            "Copy it again, or move it away so that the one before it is used."
        )
        self.path, self.reason = path, reason


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of `tree` by dotted path, so that a checkpoint depends on no library's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _item_of(name: str) -> str:
    return "model" if name.startswith(("params.", "frozen.")) else "optimizer"


def by_item(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        items.setdefault(_item_of(name), {})[name] = array
    return items


def describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def sealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Metadata with a digest of the rest of itself."""
    rest = {key: value for key, value in record.items() if key != "digest"}
    return {**rest, "digest": fingerprint(rest)}


def _aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


class Checkpoint:
    """One `checkpoints/STEP` folder, on a disk or in a bucket."""

    def __init__(self, path: Place) -> None:
        self.path = path.absolute() if isinstance(path, Path) else path
        self.metadata = self._json(METADATA)
        if not isinstance(version := self.metadata.get("format_version"), int):
            raise DamageError(self.path, "it has no format version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this maxtrn reads up to {FORMAT_VERSION}. Upgrade maxtrn."
            )
        if (version > 1 or "digest" in self.metadata) and sealed(self.metadata)["digest"] != self.metadata.get(
            "digest"
        ):
            raise DamageError(self.path, f"{METADATA} is not as it was written")
        if not {"step", "arrays"} <= self.metadata.keys():
            raise DamageError(self.path, f"{METADATA} lacks the step or the arrays")
        self.step: int = self.metadata["step"]
        self._folders: dict[str, chunks.Folder] = {}
        self._opened: dict[str, Any] = {}

    @classmethod
    def newest(cls, folder: Place, *, warn: bool = False) -> "Checkpoint | None":
        """Of those whose metadata can be read. If there are only others, that is an error."""
        passed: list[DamageError] = []
        for step in reversed(saved_steps(folder)):
            try:
                found = cls(folder / str(step))
            except DamageError as error:
                passed.append(error)
                continue
            for damage in passed if warn else ():
                warn_once(f"{damage.path} is damaged or half copied ({damage.reason}), so {found.path} is used.")
            return found
        if passed:
            raise passed[0]
        return None

    @classmethod
    def at(cls, path: Place) -> "Checkpoint | None":
        """The checkpoint `path`, or the newest of the run directory `path`."""
        if (path / METADATA).parent.is_dir() and (path / "model").is_dir():
            return cls(path)
        return cls.newest(path / "checkpoints", warn=True) or cls.newest(path, warn=True)

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Checkpoint":
        if found := cls.at(path := s3.place(model)):
            return found
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a run directory, or one of its checkpoints/STEP folders.")

    def tokenizer(self) -> Tokenizer:
        saved = self.metadata["tokenizer"]
        conventions = Conventions(**saved.get("conventions", {}))
        return Tokenizer.restore(self.tokenizer_definition(), saved["bos"], saved["eos"], conventions)

    def tokenizer_definition(self) -> dict[str, Any] | None:
        if (saved := self.metadata["tokenizer"])["kind"] == "bytes":
            return None
        definition = self._json(TOKENIZER)
        if "digest" in saved and saved["digest"] != fingerprint(definition):
            raise DamageError(self.path, f"{TOKENIZER} is not as it was written")
        return definition

    def restore(self, like: Any) -> Any:
        """The saved values of `like`, a tree of arrays or shapes, read straight into its shardings.

        The mesh that saved them plays no part. `like` may leave out the whole optimizer state. Each process reads its
        own shards and no others, and waits for no other process.
        """
        arrays = named_arrays(like)
        for item, wanted in by_item(arrays).items():
            self._check_same(by_item(self.metadata["arrays"]).get(item, {}), wanted)
        restored: dict[str, Any] = {}
        batch, size = {}, 0
        for name, array in arrays.items():
            batch[name], size = array, size + array.size * array.dtype.itemsize
            if size >= _BATCH_BYTES or len(restored) + len(batch) == len(arrays):
                restored |= self._restore(batch)
                batch, size = {}, 0
        return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in arrays])

    def _restore(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        parts: dict[tuple[str, Any], np.ndarray] = {}
        placed: dict[str, dict[Any, Any]] = {}
        shapes = {name: jax.eval_shape(jax.random.key_data, x) if _is_key(x) else x for name, x in arrays.items()}
        for name, array in shapes.items():
            sharding, whole = getattr(arrays[name], "sharding", None), (slice(None),) * array.ndim
            indexes = sharding.addressable_devices_indices_map(array.shape) if sharding else {None: whole}
            placed[name] = {device: chunks.key_of(chunks.bounded(at, array.shape)) for device, at in indexes.items()}
            for key in set(placed[name].values()):
                parts[name, key] = _aligned([stop - start for start, stop in key], array.dtype)
        for_each(self._open, arrays)
        for name, array in shapes.items():
            if tuple(self._open(name).shape) != tuple(array.shape):
                raise DamageError(self.path, f"{name} has another shape than {METADATA} gives")
        self._fill([(name, tuple(slice(*pair) for pair in key), part) for (name, key), part in parts.items()])
        restored = {}
        for name, keys in placed.items():
            like, shards, used = arrays[name], [], set()
            for device, key in keys.items():
                # Replicas on a CPU would otherwise be one piece of memory.
                is_shared = key in used and device.platform == "cpu"
                shards.append(jax.device_put(parts[name, key].copy() if is_shared else parts[name, key], device))
                used.add(key)
            if None not in keys:
                shards = [jax.make_array_from_single_device_arrays(shapes[name].shape, like.sharding, shards)]
            impl = jax.random.key_impl(jnp.zeros((), like.dtype)) if _is_key(like) else None
            restored[name] = jax.random.wrap_key_data(shards[0], impl=impl) if impl else shards[0]
        return jax.block_until_ready(restored)

    def read(self, name: str, index: chunks.Index) -> np.ndarray:
        """A part of the array `name`, in the type that it is stored in."""
        result = np.empty([cut.stop - cut.start for cut in index], self._open(name).dtype.numpy_dtype)
        self._fill([(name, index, result)])
        return result

    def _open(self, name: str) -> Any:
        if name not in self._opened:
            with self._reading(name):
                if (item := _item_of(name)) not in self._folders:
                    self._folders[item] = chunks.Folder(self.path / item, self.metadata["format_version"])
                self._opened[name] = self._folders[item].open(name)
        return self._opened[name]

    def _fill(self, parts: Sequence[tuple[str, chunks.Index, np.ndarray]]) -> None:
        def read(job: tuple[str, chunks.Index, np.ndarray]) -> None:
            name, piece, into = job
            with self._reading(name):
                self._folders[_item_of(name)].read(self._open(name), piece, into)

        jobs = [
            (name, piece, into[within])
            for name, index, into in parts
            for piece, within in chunks.pieces(index, self._open(name).chunk_layout.read_chunk.shape or ())
        ]
        for_each(read, jobs, chunks.at_once(self.path))

    def _check_same(self, saved: Mapping[str, str], wanted: Mapping[str, Any]) -> None:
        now = {name: describe(array) for name, array in wanted.items()}
        lines = [
            f"  {name}: {saved.get(name, 'absent')} -> {now.get(name, 'absent')}"
            for name in sorted({*saved, *now})
            # Reading converts between the two, as a change of `train.precision` needs.
            if saved.get(name, "").replace("bfloat16", "float32") != now.get(name, "").replace("bfloat16", "float32")
        ]
        if lines:
            shown = "\n".join(lines[:8]) + (f"\n  and {len(lines) - 8} more" if len(lines) > 8 else "")
            raise InputError(
                f"The arrays in {self.path} are not those of this model and optimizer:\n{shown}\n"
                "Use the code that saved them, or train in a new run.dir."
            )

    def _json(self, name: str) -> dict[str, Any]:
        with self._reading(name):
            content = (self.path / name).read_bytes()
        try:
            return {**json.loads(content)}
        except (ValueError, TypeError) as error:
            raise DamageError(self.path, f"{name}: {error}") from None

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except chunks.CorruptError as error:
            raise DamageError(self.path, f"{name}: {error}") from None
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamageError(self.path, f"{name} is missing") from None
        except OSError as error:
            raise InputError(
                f"Cannot read {name} in {self.path}: {error.strerror}. Check the disk and the files' permissions."
            ) from None
