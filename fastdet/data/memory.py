"""Settings of the process's memory managers."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

ANY_SIZE = 2**31 - 1

_largest_kept = 0


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While labels are read, it would walk the millions of new objects again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def keep_freed_memory(largest: int = ANY_SIZE) -> None:
    """Keep blocks of up to that many bytes, for the rest of the process. The limit only ever rises.

    glibc would return each batch's activations to the system, and the next would fault them in again.
    It cannot be undone, so fastdet calls it only in processes of its own.
    """
    global _largest_kept
    if largest > _largest_kept and platform.libc_ver()[0] == "glibc":
        _largest_kept, trim_threshold, mmap_threshold = largest, -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, min(2 * largest, ANY_SIZE))
        ctypes.CDLL(None).mallopt(mmap_threshold, largest)


def return_freed_memory() -> None:
    """Give back, this once, what `keep_freed_memory` has kept."""
    if _largest_kept:
        ctypes.CDLL(None).malloc_trim(0)
