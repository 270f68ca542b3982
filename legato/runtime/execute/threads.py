"""How many threads to use, and how to run a kernel on them whatever state numba is in."""

import ctypes
import functools
import math
import os
import sys
import threading
from types import ModuleType

from legato.errors import warn
from legato.host import cgroups
from legato.host.memory import collector_paused

callable_at = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64))  # a kernel

# numba's workqueue layer aborts the process if two callers enter it at once.
_region_in_use = threading.Lock()


def _may_be_forked() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    return is_child and "numba" in sys.modules


# GNU OpenMP aborts or hangs in the child of a process that has used it.
_forked = _may_be_forked()
_has_result = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def use_numba_from_now() -> None:
    """It takes a quarter of a second to load, which a process's first result does not wait for."""
    global _has_result
    _has_result = True


def launch(function: int, args: int, tiles: int, tile_bytes: int, threads: int) -> None:
    """Call a kernel once on each thread, with consecutive tiles, and wait for all the calls."""
    if threads == 1:
        return callable_at(function)(args, tiles)
    if _has_result and not _forked and _region_in_use.acquire(blocking=False):
        try:
            parallel = _numba_region()
            if parallel and threads <= parallel.pool_size():
                return parallel.run(function, args, tiles, tile_bytes, threads)
        finally:
            _region_in_use.release()
    return _launch_plain(function, args, tiles, tile_bytes, threads)


@functools.cache
def _numba_region() -> ModuleType | None:
    try:
        with collector_paused():
            from legato.runtime.execute import parallel
    except Exception as error:  # no threading layer, a numba that does not fit NumPy...
        warn(
            f"numba failed to load ({type(error).__name__}: {error}), so each run starts threads "
            "of its own, which is slower; reinstall numba, or run on one thread"
        )
        return None
    return parallel


def _launch_plain(function: int, args: int, tiles: int, tile_bytes: int, threads: int) -> None:
    call, starting = callable_at(function), threading.Lock()
    started: list[threading.Thread] = []

    def work(tile: int) -> None:
        with starting:  # Ctrl-C may come between the start and the listing, and free the memory
            is_awaited = threading.current_thread() in started
        if is_awaited:
            call(args, tile)

    try:
        with starting:
            for worker in range(1, threads):
                thread = threading.Thread(target=work, args=[tiles + worker * tile_bytes])
                thread.start()
                started.append(thread)
        call(args, tiles)
    finally:
        for thread in started:
            thread.join()


def yield_address() -> int:
    """The address of the system's function that gives the CPU to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def default_threads() -> int:
    """The number of CPUs that this process may use, by its affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cpus or 1, cgroups.cpus())))
