"""Reading one checkpoint.

`STEP/model` holds the weights and `STEP/optimizer` the rest of the state, each as an Orbax item of
arrays by dotted name. `STEP/metadata/metadata.json` has the format version, every array's shape and
what the trainer adds; `STEP/tokenizer/tokenizer.json` is there unless the tokenizer is bytes.
"""

import inspect
import itertools
import json
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxtrn.data.tokenizer import Conventions, Tokenizer
from maxtrn.errors import InputError

FORMAT_VERSION = 1
METADATA, TOKENIZER = Path("metadata/metadata.json"), Path("tokenizer/tokenizer.json")
_CHUNKS_AT_ONCE = 3


def named_arrays(tree: Any) -> dict[str, Any]:
    """The leaves of `tree` by dotted path, so that a checkpoint depends on no library's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def by_item(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        items.setdefault("model" if name.startswith(("params.", "frozen.")) else "optimizer", {})[name] = array
    return items


def describe(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def saved_steps(folder: Path) -> list[int]:
    """The complete checkpoints in `folder`. Orbax gives one its plain number only once it is whole."""
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(name) for name in names if name.isascii() and name.isdigit())


def _by_chunk(cut: slice, size: int) -> list[slice]:
    starts = range(cut.start - cut.start % size, cut.stop, size)
    return [slice(max(start, cut.start), min(start + size, cut.stop)) for start in starts]


def _ignore_abandoned_reads() -> None:
    """When one read fails Orbax drops the others, and each prints a traceback as it ends or is collected."""
    unraisable, uncaught = sys.unraisablehook, sys.excepthook

    def on_collection(report: Any) -> None:
        if not (inspect.iscoroutine(report.object) and "orbax" in report.object.cr_code.co_filename):
            unraisable(report)

    def on_late_result(kind: Any, error: BaseException, trace: Any) -> None:
        if str(error) != "Event loop is closed":  # TensorStore's threads report through this hook.
            uncaught(kind, error, trace)

    sys.unraisablehook, sys.excepthook = on_collection, on_late_result
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())


class Checkpoint:
    """One `checkpoints/STEP` folder."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.metadata = self._json(METADATA)
        if not isinstance(version := self.metadata.get("format_version"), int):
            raise self._damaged("it has no format version")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this maxtrn reads up to {FORMAT_VERSION}. Upgrade maxtrn."
            )
        self.step: int = self.metadata["step"]

    @classmethod
    def newest(cls, folder: Path) -> "Checkpoint | None":
        steps = saved_steps(folder)
        return cls(folder / str(steps[-1])) if steps else None

    @classmethod
    def at(cls, path: Path) -> "Checkpoint | None":
        """The checkpoint `path`, or the newest of the run directory `path`."""
        if (path / METADATA.parent).is_dir() and (path / "model").is_dir():
            return cls(path)
        return cls.newest(path / "checkpoints") or cls.newest(path)

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Checkpoint":
        if found := cls.at(path := Path(model).expanduser()):
            return found
        problem = "holds no checkpoint" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a run directory, or one of its checkpoints/STEP folders.")

    def tokenizer(self) -> Tokenizer:
        saved = self.metadata["tokenizer"]
        definition = None if saved["kind"] == "bytes" else self._json(TOKENIZER)
        return Tokenizer.restore(definition, saved["bos"], saved["eos"], Conventions(**saved.get("conventions", {})))

    def restore(self, like: Any) -> Any:
        """The saved values of `like`, a tree of arrays or shapes, read straight into its shardings.

        The mesh that saved them plays no part. `like` may leave out the whole optimizer state.
        """
        import orbax.checkpoint as ocp

        arrays = named_arrays(like)
        items = by_item(arrays)
        restored: dict[str, Any] = {}
        with ocp.StandardCheckpointer() as checkpointer:
            for item, wanted in items.items():
                self._check_same(by_item(self.metadata["arrays"]).get(item, {}), wanted)
                try:
                    shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, wanted)
                    restored |= checkpointer.restore(self.path / item, shapes)
                except jax.errors.JaxRuntimeError:
                    raise  # Such as a device out of memory, which is no fault of the files.
                except Exception as error:  # Orbax wraps read errors in a plain Exception.
                    _ignore_abandoned_reads()
                    reason = str(error.__cause__ or error).partition("\n")[0][:120]
                    raise self._damaged(f"{item}: {reason}") from error
        return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in arrays])

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """A part of the weight `name`. Orbax reads only whole arrays, so this goes to the store beneath it."""
        import tensorstore

        files = {"driver": "file", "path": f"{self.path / 'model'}/"}
        try:
            spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": files, "path": name}}
            array = tensorstore.open({**spec, "fill_missing_data_reads": False}, open=True, read=True).result()
            result = np.empty(array[index].shape, array.dtype.numpy_dtype)
            size: Any = array.chunk_layout.read_chunk.shape
            chunks = itertools.product(*map(_by_chunk, index, size))
            # A few at a time. Asked for at once, all would be in memory twice more, packed and unpacked.
            while reads := [(chunk, array[chunk].read()) for chunk in itertools.islice(chunks, _CHUNKS_AT_ONCE)]:
                for chunk, read in reads:
                    pairs = zip(chunk, index, strict=True)
                    result[tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)] = read.result()
            return result
        except ValueError as error:
            raise self._damaged(f"{name}: {str(error).splitlines()[0][:120]}") from None

    def _check_same(self, saved: Mapping[str, str], wanted: Mapping[str, Any]) -> None:
        now = {name: describe(array) for name, array in wanted.items()}
        lines = [
            f"  {name}: {saved.get(name, 'absent')} -> {now.get(name, 'absent')}"
            for name in sorted({*saved, *now})
            # Orbax converts between the two, as a change of `train.precision` needs.
            if saved.get(name, "").replace("bfloat16", "float32") != now.get(name, "").replace("bfloat16", "float32")
        ]
        if lines:
            shown = "\n".join(lines[:8]) + (f"\n  and {len(lines) - 8} more" if len(lines) > 8 else "")
            raise InputError(
                f"The arrays in {self.path} are not those of this model and optimizer:\n{shown}\n"
                "Use the code that saved them, or train in a new run.dir."
            )

    def _json(self, name: Path) -> dict[str, Any]:
        try:
            return {**json.loads((self.path / name).read_bytes())}
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged(f"{name}: {getattr(error, 'strerror', None) or error}") from None

    def _damaged(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} is damaged, or is not a maxtrn checkpoint ({reason}). "
            "Copy it again, or move it away so that the one before it is used."
        )
