"""One save, from the devices to its commit.

Orbax runs it: the tree's metadata, the background thread, the barriers and the rename. Its own handler of arrays cannot
reach S3, needs a disk that all processes share, and stores no checksum. So arrays go through a `TypeHandler` of ours,
in a layout that Orbax restores unaided.
"""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from maxtrn.checkpoint import chunks, steps
from maxtrn.errors import TrainingError
from maxtrn.hardware import processes
from maxtrn.storage.files import write_text
from maxtrn.storage.s3 import Place, Url, client, mirror

_AT_ONCE = 16  # Chunks in flight.
_LONGEST_SECONDS = 7200  # For which a process waits for the others' writing, besides an outage.

# Orbax warns of what is routine here, and logs each error that it goes on to raise.
logging.getLogger("absl").addFilter(
    lambda record: "orbax" not in record.pathname or (record.levelno >= logging.ERROR and not record.exc_info)
)


class _Handler(ocp.type_handlers.NumpyHandler):
    """As NumPy's, so that Orbax with no target restores to the host, whatever devices saved."""

    def __init__(self, write: Callable[[Path, Mapping[str, Any]], list[Future[None]]]) -> None:
        super().__init__()
        self._write = write

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        arrays = {info.name: value for info, value in zip(infos, values, strict=True)}
        return self._write(Path(infos[0].parent_dir), arrays)


class Save:
    """Writes `items`, of arrays by name, and the text `files` as the folder `path`. Every process makes one.

    `check` raises if this job may no longer write there. The first process calls `before_commit` when all is written.
    """

    def __init__(
        self, path: Place, files: Mapping[str, str], check: Callable[[], None], before_commit: Callable[[], None]
    ) -> None:
        self._path, self._files, self._check, self._before_commit = path, files, check, before_commit
        self._stack = contextlib.ExitStack()
        self._pool = self._stack.enter_context(ThreadPoolExecutor(_AT_ONCE))
        self._loads: collections.Counter[int] = collections.Counter()
        self._error: BaseException | None = None
        self._folder = Path()  # Orbax's, while it is unfinished.

    def start(self, items: Mapping[str, Mapping[str, Any]]) -> None:
        """Returns once this process's share of the arrays is in host memory."""
        options = ocp.AsyncOptions(
            timeout_secs=int(_LONGEST_SECONDS + client.patience()),
            post_finalization_callback=self._commit,
            create_directories_asynchronously=False,
        )
        kinds = ((kind, _Handler(self._write)) for kind in (jax.Array, np.ndarray))
        registry = ocp.type_handlers.create_type_handler_registry(*kinds)
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item in items:
            tree = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry)
            handlers.add(item, ocp.args.PyTreeSave, tree)
        composite = ocp.CompositeCheckpointHandler(
            handler_registry=handlers, composite_options=ocp.CompositeOptions(async_options=options)
        )
        self._orbax = ocp.AsyncCheckpointer(composite, async_options=options)
        with self._ending(on_success=False):
            self._checked = self._pool.submit(self._check)
            # For a bucket, only Orbax's few kilobytes of JSON pass through the staging folder.
            is_remote = isinstance(self._path, Url)
            target = self._stack.enter_context(mirror.staging()) / self._path.name if is_remote else self._path
            trees = {item: ocp.args.PyTreeSave({name: _plain(x) for name, x in items[item].items()}) for item in items}
            self._orbax.save(target, args=ocp.args.Composite(**trees))

    def wait(self) -> None:
        """Returns once the checkpoint is committed."""
        with self._ending(on_success=True):
            try:
                self._orbax.wait_until_finished()
            except TimeoutError as error:  # Orbax's word for any barrier that fails, however soon.
                if "barrier" not in str(error):
                    raise
                raise TrainingError("Lost another process of the job, whose own message says why.") from error
            if isinstance(self._path, Path) and processes.is_first():
                steps.flush(self._path.parent)

    def abandon(self, error: BaseException) -> None:
        """Fail what is not yet written. Orbax would take a cancelled future for a finished one, and commit."""
        self._error = self._error or error

    @contextlib.contextmanager
    def _ending(self, *, on_success: bool) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            with contextlib.suppress(Exception):  # It may raise the same again.
                self._orbax.close()
            self._stack.close()
            raise
        if on_success:
            self._orbax.close()
            self._stack.close()

    def _write(self, folder: Path, arrays: Mapping[str, Any]) -> list[Future[None]]:
        self._folder, item = folder.parent, folder.name.partition(".")[0]
        if not isinstance(self._path, Url):
            steps.check_seen(folder, folder.parents[1], jax.process_index())
        place = self._path / item if isinstance(self._path, Url) else folder
        store = chunks.Folder(place, before_retry=self._go_on)
        shares = {name: self._share(array) for name, array in arrays.items()}
        for _, shard in (pair for share in shares.values() for pair in share):
            if isinstance(shard, jax.Array):
                shard.copy_to_host_async()
        futures = []
        for name, array in arrays.items():
            shard_shape = array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
            chunk = chunks.chunk_shape(array.shape, shard_shape, array.dtype.itemsize)
            stored, metadata = store.create(name, array.shape, array.dtype, chunk)
            if processes.is_first():
                futures.append(self._later(store.describe, name, metadata))
            for index, shard in shares[name]:
                # From a CPU NumPy gets a view, of memory that the next step is about to reuse.
                is_view = isinstance(shard, np.ndarray) or shard.device.platform == "cpu"
                values = np.array(shard) if is_view else np.asarray(shard)
                for piece, part in chunks.pieces(index, chunk):
                    futures.append(self._later(store.write, stored, piece, values[part]))
        return futures

    def _share(self, array: Any) -> list[tuple[chunks.Index, Any]]:
        """The shards that this process writes. Of those that hold one, it goes to whichever has least so far."""
        if isinstance(array, np.ndarray) or array.is_fully_addressable:
            if not processes.is_first():
                return []
            if isinstance(array, np.ndarray):
                return [(tuple(slice(0, size) for size in array.shape), array)]
        holders = collections.defaultdict(set)
        for device, index in array.sharding.devices_indices_map(array.shape).items():
            holders[chunks.key_of(chunks.bounded(index, array.shape))].add(device.process_index)
        own = {chunks.key_of(chunks.bounded(one.index, array.shape)): one.data for one in array.addressable_shards}
        share = []
        for key in sorted(holders):
            writer = min(sorted(holders[key]), key=self._loads.__getitem__)
            self._loads[writer] += 0 if array.is_fully_addressable else array.nbytes // len(holders)
            if writer == jax.process_index():
                share.append((tuple(slice(*pair) for pair in key), own[key]))
        return share

    def _later(self, work: Callable[..., None], *arguments: Any) -> Future[None]:
        def task() -> None:
            try:
                self._checked.result()
                if self._error:
                    raise self._error
                work(*arguments)
            except BaseException as error:
                self.abandon(error)
                raise

        return self._pool.submit(task)

    def _go_on(self) -> None:
        if self._error:
            raise self._error
        self._check()

    def _commit(self) -> None:
        """Orbax calls this in the first process, when all have written their chunks, just before its rename."""
        self._before_commit()
        self._go_on()
        for name, text in {**self._files, steps.COMMITTED: ""}.items():
            (self._folder / name).parent.mkdir(exist_ok=True)
            write_text(self._folder / name, text)
        if isinstance(self._path, Url):
            mirror.upload_folder(self._folder, self._path, last=(steps.METADATA, steps.COMMITTED))
            return
        for folder in (*filter(Path.is_dir, self._folder.iterdir()), self._folder):
            steps.flush(folder)


def _plain(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array
