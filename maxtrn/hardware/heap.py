"""Makes glibc's `malloc` suit XLA on a CPU, which allocates each device's temporaries as one block in every step.

By default such a block is a new mapping, and faulting its pages in again takes a tenth of the step or more. Nothing
here acts with another C library, or if the user has set any `MALLOC_*` variable.
"""

import ctypes
import functools
import mmap
import os
import platform
import sys
import time

import psutil

# The options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_MOST_KEPT = 256 * 2**20  # Of freed temporaries, between two steps.
_MARGIN = 32 * 2**20  # For all else that a step allocates.
_WAIT_SECONDS_PER_BYTE = 2e-10  # The longest wait for XLA to free a block. A step takes far longer.


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return None
    library = ctypes.CDLL(None)
    library.malloc.argtypes = [ctypes.c_size_t]
    library.malloc.restype = ctypes.c_void_p
    library.sbrk.argtypes = [ctypes.c_ssize_t]
    library.sbrk.restype = ctypes.c_void_p
    library.free.argtypes = [ctypes.c_void_p]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def keep_freed_memory() -> None:
    """Tell glibc to reuse freed memory, and not to return it to the operating system.

    Only the main arena can serve large blocks, so no other is allowed.
    """
    if library := _glibc():
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, -1)
        library.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Return to the operating system the memory that `keep_freed_memory` has kept so far."""
    if library := _glibc():
        library.malloc_trim(0)


class Workspace:
    """Keeps a small step's freed temporaries for the next step, and releases them if they are large or pile up.

    A freed block often cannot be used again: small allocations settle at both its ends, and an aligned request of
    the same size needs a little more room. Left alone, a process would come to hold many sets of temporaries.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._most_resident = 0
        self._resident_after_release = sys.maxsize  # In bytes. Before the first release there is nothing to wait for.
        self._first_page = sys.maxsize  # The lowest address that temporaries may have had.

    def prepare(self, block_bytes: int, blocks: int) -> None:
        """Gets ready for a program that allocates `blocks` of `block_bytes` each. Call it just before that runs."""
        library = _glibc()
        if not library or self._process.memory_info().rss <= self._most_resident:
            return
        self._release(library, block_bytes, blocks)
        # XLA frees a step's temporaries just after it says that the results are ready, so a block may still be in use.
        # The process may also have grown for another reason, so the wait has an end.
        deadline = time.monotonic() + block_bytes * _WAIT_SECONDS_PER_BYTE
        while self._process.memory_info().rss - self._resident_after_release > block_bytes // 2:
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
            self._release(library, block_bytes, blocks)
        self._resident_after_release = self._process.memory_info().rss
        self._most_resident = self._resident_after_release + min(blocks * block_bytes, _MOST_KEPT) + _MARGIN

    def _release(self, library: ctypes.CDLL, block_bytes: int, blocks: int) -> None:
        """Returns all freed memory to the operating system, and leaves room in the heap for the next `blocks`."""
        # Holding as much as the program needs keeps the heap from shrinking below that. It can then be marked for
        # huge pages, which are faulted in ten times as fast.
        requests = (library.malloc(block_bytes + mmap.PAGESIZE) for _ in range(blocks))
        pages = {address: address + -address % mmap.PAGESIZE for address in requests if address}
        library.malloc_trim(0)
        self._first_page = min([self._first_page, *pages.values()])
        library.madvise(self._first_page, max(0, library.sbrk(0) - self._first_page), mmap.MADV_HUGEPAGE)
        for address, page in pages.items():
            library.madvise(page, block_bytes - block_bytes % mmap.PAGESIZE, mmap.MADV_DONTNEED)
            library.free(address)
