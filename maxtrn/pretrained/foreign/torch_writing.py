"""Writing a file for `torch.load`, without torch."""

import math
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxtrn.pretrained.foreign.torch_files import STORAGES
from maxtrn.storage.files import JsonObject


class Pending(NamedTuple):
    """A tensor to write, which is made when its turn comes."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]


class Named(NamedTuple):
    """A Python object by its name or, with `state`, an instance of it that has those attributes."""

    name: str
    state: JsonObject | None = None


def write_torch(path: Path, content: Any, dtype: np.dtype) -> None:
    """Write plain values, dictionaries, `Named`s and `Pending`s for `torch.load`, holding one tensor at a time."""
    storage = next(Named(name) for name, kind in STORAGES.items() if kind == dtype)
    tensors = []

    def group(*values: Any) -> bytes:
        return pickle.MARK + b"".join(map(emit, values))

    def emit(value: Any) -> bytes:
        if isinstance(value, Pending):
            tensors.append(value)
            key = group("storage", storage, str(len(tensors) - 1), "cpu", math.prod(value.shape))
            strides = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape)))
            hooks = emit(Named("collections.OrderedDict")) + pickle.EMPTY_TUPLE + pickle.REDUCE
            arguments = key + pickle.TUPLE + pickle.BINPERSID + b"".join(map(emit, (0, value.shape, strides, False)))
            call = emit(Named("torch._utils._rebuild_tensor_v2"))
            return call + pickle.MARK + arguments + hooks + pickle.TUPLE + pickle.REDUCE
        if isinstance(value, Named):
            named = pickle.GLOBAL + "{0}\n{2}\n".format(*value.name.rpartition(".")).encode()
            if value.state is None:
                return named
            return named + pickle.EMPTY_TUPLE + pickle.NEWOBJ + emit(value.state) + pickle.BUILD
        if isinstance(value, dict):
            return pickle.EMPTY_DICT + group(*(part for item in value.items() for part in item)) + pickle.SETITEMS
        return pickle.dumps(value, 2)[2:-1]

    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.PROTO + b"\x02" + emit(content) + pickle.STOP)
            archive.writestr("archive/byteorder", "little")
            for number, tensor in enumerate(tensors):
                values = np.ascontiguousarray(tensor.make(), dtype)
                archive.writestr(f"archive/data/{number}", values.reshape(-1).view(np.uint8).data)
            archive.writestr("archive/version", "3\n")
        file.flush()
        os.fsync(file.fileno())
