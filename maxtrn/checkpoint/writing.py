"""Writes one checkpoint, from the devices to its commit.

Orbax runs the save: the tree's metadata, the background thread, the barriers and the rename. Its own handler of arrays
cannot reach S3, needs a disk that all processes share, and stores no checksum. So arrays go through a `TypeHandler` of
ours, in a layout that Orbax can restore without it.
"""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from maxtrn.checkpoint import chunks, steps
from maxtrn.checkpoint.arrays import ArrayLike, is_random_key
from maxtrn.hardware import processes, runtime
from maxtrn.hardware.error_reports import PeerError
from maxtrn.storage.files import write_text
from maxtrn.storage.s3 import Place, Url, client, mirror

Array = jax.Array | np.ndarray

_CONCURRENT_WRITES = 16
_BARRIER_SECONDS = 7200  # How long a process waits for the others to write, not counting an outage.

# Orbax warns of what is routine here, and logs each error that it goes on to raise.
logging.getLogger("absl").addFilter(
    lambda record: "orbax" not in record.pathname or (record.levelno >= logging.ERROR and not record.exc_info)
)


class _ArrayHandler(ocp.type_handlers.NumpyHandler):
    """Passes arrays to `write`. It is a NumPy handler, so that Orbax with no target restores them to the host."""

    def __init__(self, write: Callable[[Path, Mapping[str, Array]], list[Future[None]]]) -> None:
        super().__init__()
        self._write = write

    async def serialize(
        self, values: Sequence[Array], infos: Sequence[ocp.type_handlers.ParamInfo], args: object = None
    ) -> Any:
        arrays = {info.name: value for info, value in zip(infos, values, strict=True)}
        return self._write(Path(infos[0].parent_dir), arrays)


class CheckpointWriter:
    """One save. Every process makes one, and calls `start` and then `wait`.

    Args:
        path: The checkpoint's folder.
        files: The text of its other files, by relative path.
        check: Raises if this job may no longer write there.
        before_commit: Called in the first process once all the arrays are written.
    """

    def __init__(
        self, path: Place, files: Mapping[str, str], check: Callable[[], None], before_commit: Callable[[], None]
    ) -> None:
        self._path = path
        self._files = files
        self._check = check
        self._before_commit = before_commit
        self._resources = contextlib.ExitStack()
        self._pool = self._resources.enter_context(ThreadPoolExecutor(_CONCURRENT_WRITES))
        self._bytes_by_process: collections.Counter[int] = collections.Counter()
        self._error: BaseException | None = None
        self._temporary_folder = Path()  # Orbax names it, and renames it once it is complete.

    def start(self, items: Mapping[str, Mapping[str, ArrayLike]]) -> None:
        """Starts to write `items` of arrays by name. Returns once this process's shards are in host memory."""
        options = ocp.AsyncOptions(
            timeout_secs=int(_BARRIER_SECONDS + client.patience()),
            post_finalization_callback=self._commit,
            create_directories_asynchronously=False,
        )
        array_handlers = [(kind, _ArrayHandler(self._write_item)) for kind in (jax.Array, np.ndarray)]
        registry = ocp.type_handlers.create_type_handler_registry(*array_handlers)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item in items:
            tree_handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry)
            handlers.add(item, ocp.args.PyTreeSave, tree_handler)
        composite = ocp.CompositeCheckpointHandler(
            handler_registry=handlers, composite_options=ocp.CompositeOptions(async_options=options)
        )
        self._orbax = ocp.AsyncCheckpointer(composite, async_options=options)
        with self._closing_on_error():
            self._checked = self._pool.submit(self._check)
            target = self._path
            if isinstance(target, Url):
                # Only Orbax's few kilobytes of JSON pass through this local folder.
                target = self._resources.enter_context(mirror.staging()) / target.name
            trees = {}
            for item, arrays in items.items():
                trees[item] = ocp.args.PyTreeSave({name: _storable(array) for name, array in arrays.items()})
            self._orbax.save(target, args=ocp.args.Composite(**trees))

    def wait(self) -> None:
        """Returns once the checkpoint is committed."""
        with self._closing_on_error():
            try:
                self._orbax.wait_until_finished()
            except TimeoutError as error:  # Orbax raises this for any barrier that fails, however soon.
                if "barrier" not in str(error):
                    raise
                raise PeerError("Lost another process of the job, whose own message says why.") from error
            if isinstance(self._path, Path) and processes.is_first():
                steps.fsync_folder(self._path.parent)
        self._orbax.close()
        self._resources.close()

    def abandon(self, error: BaseException) -> None:
        """Makes the remaining writes fail. Orbax would take a cancelled future for a finished one, and commit."""
        self._error = self._error or error

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            with contextlib.suppress(Exception):  # It may raise the same error again.
                self._orbax.close()
            self._resources.close()
            raise

    def _write_item(self, folder: Path, arrays: Mapping[str, Array]) -> list[Future[None]]:
        """Copies this process's shards to the host, and queues their chunks. `folder` is Orbax's for the item."""
        self._temporary_folder = folder.parent
        place: Place = folder
        if isinstance(self._path, Url):
            place = self._path / folder.name.partition(".")[0]
        else:
            steps.wait_until_visible(folder, folder.parents[1], jax.process_index())
        store = chunks.ItemStore(place, before_retry=self._check_not_abandoned)

        own_shards = {name: self._own_shards(array) for name, array in arrays.items()}
        for shards in own_shards.values():
            for _, shard in shards:
                if isinstance(shard, jax.Array):
                    shard.copy_to_host_async()

        futures = []
        for name, array in arrays.items():
            shard_shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
            chunk = store.chunk_shape(array.shape, shard_shape, array.dtype.itemsize)
            stored, metadata = store.create(name, array.shape, array.dtype, chunk)
            if processes.is_first():
                futures.append(self._queue(functools.partial(store.write_metadata, name, metadata)))
            for index, shard in own_shards[name]:
                # From a CPU, NumPy would get a view of memory that the next step is about to reuse.
                needs_copy = isinstance(shard, np.ndarray) or any(
                    device.platform == "cpu" for device in shard.devices()
                )
                values = np.array(shard) if needs_copy else np.asarray(shard)
                for in_array, in_shard in chunks.split_into_chunks(index, chunk):
                    futures.append(self._queue(functools.partial(store.write, stored, in_array, values[in_shard])))
        return futures

    def _own_shards(self, array: Array) -> list[tuple[chunks.Index, Array]]:
        """Returns the shards that this process writes. Of those that hold a shard, the least loaded one writes it."""
        is_local = isinstance(array, np.ndarray) or array.is_fully_addressable
        if is_local and not processes.is_first():
            return []
        if isinstance(array, np.ndarray):
            return [(tuple(slice(0, size) for size in array.shape), array)]
        holders = collections.defaultdict(set)
        device: runtime.Device
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            holders[chunks.bounds_of(index, array.shape)].add(device.process_index)
        held = {chunks.bounds_of(shard.index, array.shape): shard.data for shard in array.addressable_shards}
        own: list[tuple[chunks.Index, Array]] = []
        for bounds in sorted(holders):
            writer = min(sorted(holders[bounds]), key=lambda process: self._bytes_by_process[process])
            if not is_local:  # Only the first process gets here with a local array, and all must count alike.
                self._bytes_by_process[writer] += array.nbytes // len(holders)
            if writer == jax.process_index():
                own.append((chunks.index_of(bounds), held[bounds]))
        return own

    def _queue(self, write: Callable[[], None]) -> Future[None]:
        def task() -> None:
            try:
                self._checked.result()
                if self._error:
                    raise self._error
                write()
            except BaseException as error:
                self.abandon(error)
                raise

        return self._pool.submit(task)

    def _check_not_abandoned(self) -> None:
        if self._error:
            raise self._error
        self._check()

    def _commit(self) -> None:
        """Orbax calls this in the first process, when all have written their chunks, just before its rename."""
        self._before_commit()
        self._check_not_abandoned()
        folder = self._temporary_folder
        for name, text in {**self._files, steps.COMMITTED: ""}.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_text(folder / name, text)
        if isinstance(self._path, Url):
            mirror.upload_folder(folder, self._path, last=(steps.METADATA, steps.COMMITTED))
            return
        for child in folder.iterdir():
            if child.is_dir():
                steps.fsync_folder(child)
        steps.fsync_folder(folder)


def _storable(array: ArrayLike) -> Array:
    """Returns a NumPy or JAX array of numbers. A random key becomes its integers."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    return jax.random.key_data(array) if is_random_key(array) else array
