"""Reading what `torch.save` writes, without torch: a zip of one pickle, and of each tensor's bytes as they are."""

import contextlib
import dataclasses
import functools
import io
import math
import os
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from maxtrn.errors import InputError
from maxtrn.pretrained.foreign.views import View
from maxtrn.pretrained.source import Index
from maxtrn.storage.pickles import StandIn, read_pickle

STORAGES = {
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.BFloat16Storage": np.dtype(jnp.bfloat16),
}
# What these programs keep beside their weights: settings, counters, and the state of optimizers and random numbers.
INERT = (
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.*Path", "signal.Signals", "_io.BytesIO", "datetime.*"),
    *("builtins.getattr", "signal.SIG*"),  # As the first releases of Python 3.11 write a member of an enum.
    *("builtins.int", "builtins.long", "builtins.float", "builtins.str", "builtins.unicode", "builtins.bool"),
    *("builtins.object", "typing.Any", "numpy.dtype", "numpy.ndarray", "numpy.dtypes.*"),
    *("numpy.*core.multiarray._reconstruct", "numpy.*core.multiarray.scalar", "numpy.*core.numeric._frombuffer"),
    *("torch.Size", "torch.device", "torch.Tensor", "torch.*Storage", "torch._C.Generator", "torch._utils._rebuild_*"),
    *("torch.float*", "torch.bfloat16", "torch.int*", "torch.uint*", "torch.bool", "torch.serialization._get_layout"),
    *("torch.nn.parameter.Parameter", "torch.nn.functional.*", "torch._C._nn.*", "torch.distributed.checkpoint.*"),
    *("megatron.*", "primus.*", "transformer_engine.*", "nemo.*", "neuronx_distributed*", "torch_xla.*"),
    *("omegaconf.*", "pytorch_lightning.*", "lightning.*", "lightning_fabric.*"),
)


def damaged(path: Path, why: object) -> InputError:
    return InputError(f"{path} is damaged or cut short ({str(why)[:120]}). Copy it again.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with the file `path`, or with what it holds, into one message."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing from its checkpoint. Copy it there.") from None
    except PermissionError:
        raise InputError(f"{path} cannot be read: permission denied. Change its mode or its owner.") from None
    except (OSError, zipfile.BadZipFile, struct.error, NotImplementedError, ValueError, OverflowError) as error:
        raise damaged(path, error) from None
    except (LookupError, TypeError, AttributeError):
        raise damaged(path, "it does not hold what such a file should") from None


def stamp(path: Path) -> tuple[int, ...]:
    """Returns what changes when the file does.

    A checkpoint is opened several times on its way to a run, and parsed once.
    """
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclasses.dataclass
class _Record:
    """One entry of the zip."""

    path: Path
    start: int
    size: int
    checksum: int  # 0: torch was told not to compute it.
    served: int = 0

    def mapped(self) -> np.ndarray:
        # Anew for each read, so that the pages do not pile up in this process.
        with self.path.open("rb") as file:
            return np.memmap(file, np.uint8, "r", self.start, (self.size,))

    def count(self, size: int) -> None:
        """The checksum covers all of it, so only a process that has read half of it anyway checks that."""
        self.served += size
        if self.checksum and 2 * self.served >= self.size:
            found = 0
            with self.path.open("rb") as file:
                file.seek(self.start)
                for at in range(0, self.size, 2**22):
                    found = zlib.crc32(file.read(min(2**22, self.size - at)), found)
            if found != self.checksum:
                raise ValueError("a checksum is wrong")
            self.checksum = 0


class _Storage(NamedTuple):
    record: _Record
    kind: str


def _tensor(storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Any:
    """Returns a `View`, or for what cannot be a weight, its kind."""
    if (dtype := STORAGES.get(storage.kind)) is None:
        return storage.kind
    record = storage.record
    size = dtype.itemsize
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise pickle.UnpicklingError("a tensor has no shape")
    end = offset + 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    if all(shape) and end * size > record.size:
        raise pickle.UnpicklingError("a tensor is larger than its data")
    if math.prod(shape) * size > record.size:
        return "tensor that repeats its values"

    def read(index: Index) -> np.ndarray:
        with reading(record.path):
            whole: Any = np.ndarray(shape, dtype, record.mapped(), offset * size, [step * size for step in strides])
            part = np.array(whole[index])
            record.count(part.nbytes)
        return part

    return View(tuple(shape), read)


def _member(kind: Any, name: Any) -> Any:
    """Some releases of Python pickle a member of an enum as a call of `getattr`."""
    if not (isinstance(kind, type) and issubclass(kind, StandIn)):
        raise pickle.UnpicklingError("it calls builtins.getattr, which is not on the allow-list")
    return kind(name)


_MADE: dict[str, Callable[..., Any]] = {
    "builtins.getattr": _member,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    # A tensor that was given attributes, as these programs mark how one is sharded.
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
}


class _Window(io.FileIO):
    """The bytes of a file from `start` to `end`, as if they were all of it."""

    start = end = 0

    def tell(self) -> int:
        return super().tell() - self.start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: self.start, os.SEEK_CUR: super().tell(), os.SEEK_END: self.end}[whence]
        return super().seek(max(self.start, origin + offset)) - self.start

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.end - super().tell())
        return super().read(left if size is None or size < 0 else min(size, left))


def read_torch(path: Path, span: tuple[int, int] | None = None) -> Any:
    """Returns what was saved in `path`, or from a start to an end in it. Tensors are `View`s. Do not change it."""
    with reading(path):
        return _read(path, span, stamp(path))


@functools.lru_cache(2**16)
def _read(path: Path, span: tuple[int, int] | None, _: object) -> Any:
    with _Window(path) as file:
        file.start, file.end = span or (0, path.stat().st_size)
        file.seek(0)
        if b"git-lfs" in (head := file.read(30)):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if head.startswith(b"\x80"):
            read_pickle(head + file.read(2**20), str(path), INERT)  # A forbidden object is the better message.
            raise InputError(f"{path} is not in the format of PyTorch 1.6 and later. Load it and save it again.")
        entries = {info.filename.partition("/")[2]: info for info in zipfile.ZipFile(file).infolist()}

        @functools.cache
        def record(name: str) -> _Record:
            info = entries[name]
            file.seek(info.header_offset)
            mark, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
            start = file.start + file.tell() + name_size + extra_size
            if mark != b"PK\x03\x04" or info.compress_type or start + info.file_size > file.end:
                raise ValueError("an entry is not where its index says, or is compressed")
            return _Record(path, start, info.file_size, info.CRC)

        def content(name: str) -> bytes:
            entry = record(name)
            entry.count(entry.size)
            file.seek(entry.start - file.start)
            return file.read(entry.size)

        if "byteorder" in entries and content("byteorder") != b"little":
            raise InputError(f"{path} was written by a big-endian machine. Load it with PyTorch and save it again.")
        return read_pickle(
            content("data.pkl"),
            str(path),
            INERT,
            made=_MADE,
            persistent=lambda key: _Storage(record(f"data/{key[2]}"), key[1].name),
        )


def attributes(value: Any) -> Mapping[Any, Any]:
    """Returns those of an object that was pickled, or the items of a dictionary. Anything else has none."""
    if isinstance(value, StandIn) and isinstance(value.state, dict) and not len(value):
        return value.state
    return value if isinstance(value, dict) else {}


def read_size(size: Any) -> tuple[int, ...]:
    """Returns a `torch.Size`."""
    numbers = tuple(size if isinstance(size, tuple | list) else size.arguments[0])
    if not all(type(number) is int and 0 <= number < 2**48 for number in numbers):
        raise ValueError("a size is no count")
    return numbers


def deferred(shape: tuple[int, ...], path: Path, span: tuple[int, int] | None = None) -> View:
    """Returns the one tensor in a file, whose shape an index gives.

    A large model has thousands, so it is opened when read.
    """

    def read(index: Index) -> np.ndarray:
        view = read_torch(path, span)
        if not isinstance(view, View):
            raise InputError(f"{path} holds a weight that is not floating-point. Use a model not quantised.")
        # It may have been saved without the axes of the layer and the expert.
        if (1,) * (added := len(shape) - len(view.shape)) + view.shape != shape:
            raise damaged(path, "a tensor has not the shape that the checkpoint's index gives it")
        return view.read(index[added:])[(None,) * added]

    return View(shape, read)
