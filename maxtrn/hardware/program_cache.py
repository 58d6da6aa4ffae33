"""Keeps JAX's compiled programs on disk, so that damage or a full disk costs one compilation and no more.

JAX's own store writes in place, has no checksum, and never replaces an entry. So it would keep a cut entry for good,
and might run an altered one.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from maxtrn.logs import log
from maxtrn.storage.checked_files import read_checked, with_checksum
from maxtrn.storage.files import replacing

_jax_store = compilation_cache.get_file_cache
# For each folder that a program could not be written to, the reason.
write_failures: dict[Path, str] = {}


class ProgramStore:
    """Has the methods of JAX's `CacheInterface`. Its files have names of their own, so JAX may share the folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # The interface gives it this name.
        with contextlib.suppress(OSError):  # `put` says so.
            folder.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        path = self._file(key)
        exists = os.path.exists(path)
        program = read_checked(path) if exists else None
        if exists and program is None:
            log.warning(f"{path} is damaged, so its program is compiled again.")
        return program

    def put(self, key: str, value: bytes) -> None:
        path = self._file(key)
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(with_checksum(path, value))
        except OSError as error:
            if self._path not in write_failures:
                log.warning(f"Compiled programs are not being kept in {self._path}: {error.strerror}.")
            write_failures[self._path] = str(error.strerror)

    def _file(self, key: str) -> Path:
        return self._path / f"{key}-checked-cache"


def _open_store(folder: str) -> Any:
    """Replaces JAX's `get_file_cache`. A bucket, and a cache whose size the user has capped, are left to JAX."""
    if "://" in str(folder) or jax.config.values["jax_compilation_cache_max_size"] != -1:
        return _jax_store(folder)
    return ProgramStore(Path(folder)), folder


def install() -> None:
    """Has JAX keep its programs in a `ProgramStore` from now on. JAX has no public way to be given a store."""
    if compilation_cache.get_file_cache is not _open_store:
        compilation_cache.get_file_cache = _open_store  # type: ignore[assignment]
        compilation_cache.reset_cache()  # JAX may have opened its own store already.
