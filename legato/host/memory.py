"""How much memory the process may use, and handing back what it no longer needs."""

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Iterator

from legato.errors import UnsupportedError
from legato.host import cgroups


@functools.cache
def memory_limit() -> int:
    """The machine's memory or the container's, in bytes, where the system tells."""
    limits = [sys.maxsize, cgroups.memory()]
    with contextlib.suppress(OSError, ValueError):
        limits.append(_physical_memory())
    return int(min(limit for limit in limits if limit > 0))


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, the total, and more
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(size: int) -> None:
    """The system may grant what it does not have, and kill the process when that is used."""
    if size > memory_limit():
        needed, there = size / 2**30, memory_limit() / 2**30
        raise UnsupportedError(f"it needs {needed:,.1f} GiB of memory, and there are {there:.1f}")


def release_unused_memory() -> None:
    """Hand back what loading and rewriting left behind: copies of the weights, mostly.

    Graphs are cyclic, so only the collector frees one.
    """
    gc.collect()
    release_freed_memory()


def release_freed_memory() -> None:
    """glibc keeps the pages of what was freed, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For building a graph, whose many objects the garbage collector would search in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
