"""The benchmarks' one timer: alternating rounds, processes for the sides, and peak memory.

A shared machine's speed drifts, so two sides take turns and are compared round by round.
It needs only NumPy, so that it also runs in another engine's environment.
"""

import multiprocessing
import os
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROUNDS, ROUND_SECONDS = 5, 0.25
PAUSE = 0.3  # lets the other side's threads stop spinning

Work = Callable[[], Any]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


def quickest(work: Work) -> float:
    """The seconds of the quickest call among those that fill a round, which has at least one."""
    end, best = time.perf_counter() + ROUND_SECONDS, timed(work)[0]
    while time.perf_counter() < end:
        best = min(best, timed(work)[0])
    return best


def warm_up(work: Work) -> Any:
    """Two calls that do not count: Legato plans in the first, and loads numba in the second."""
    work()
    return work()


def settled(work: Callable[..., Any], *arguments: Any) -> Any:
    """Call it once the threads of whatever ran last are idle."""
    time.sleep(PAUSE)
    return work(*arguments)


class PairedTimes(NamedTuple):
    """Medians over the rounds: of each side's seconds, and of each round's ratio."""

    ours: float
    theirs: float
    ratio: float


def alternate(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> PairedTimes:
    """Let two sides take turns. A call of either plays one round, and returns its seconds."""
    return medians([(settled(ours), settled(theirs)) for _ in range(rounds)])


def medians(rounds: Iterable[Sequence[float]]) -> PairedTimes:
    rows = [(ours, theirs, ours / theirs) for ours, theirs in rounds]
    return PairedTimes(*map(statistics.median, zip(*rows)))


def compare(ours: Work, theirs: Work, rounds: int = ROUNDS) -> PairedTimes:
    """Time two sides in this process."""
    warm_up(ours)
    warm_up(theirs)
    return alternate(partial(quickest, ours), partial(quickest, theirs), rounds)


def compare_apart(
    ours: Callable[[], Work], theirs: Callable[[], Work], tolerance: float, rounds: int = ROUNDS
) -> tuple[PairedTimes, list[float]]:
    """Time two sides, each made in a process of its own, and give each one's peak megabytes.

    A side returns arrays, whose norm must be the other's within the relative `tolerance`.
    """
    with SideProcess(ours) as first, SideProcess(theirs) as second:
        require_alike(first.call(_warm_norm), second.call(_warm_norm), tolerance)
        times = alternate(partial(first.call, quickest), partial(second.call, quickest), rounds)
        return times, [first.peak_megabytes(), second.peak_megabytes()]


def norm(arrays: Iterable[Any]) -> float:
    return float(np.linalg.norm([np.linalg.norm(np.ravel(array)) for array in arrays]))


def _warm_norm(work: Work) -> float:
    return norm(warm_up(work))


def require_alike(ours: Any, theirs: Any, tolerance: float) -> None:
    """A time means nothing unless both sides computed the same thing."""
    if not np.allclose(ours, theirs, rtol=tolerance, atol=0):
        raise SystemExit(f"the sides disagree: their results measure {ours} and {theirs}")


class SideProcess:
    """A new process that keeps what `make` returns, so that its memory and threads are its own.

    It starts at once, in the background. It imports the script that is running, so a script imports
    an engine only inside the functions that use it.
    """

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._made = self._pool.submit(_keep, make, *arguments)

    def __enter__(self) -> "SideProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def wait(self) -> None:
        """Until `make` has returned. What it raised is raised here."""
        self._made.result()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(kept, *arguments)`, computed in that process."""
        self.wait()
        return self._pool.submit(_apply, function, *arguments).result()

    def peak_megabytes(self) -> float:
        return self._pool.submit(peak_megabytes).result()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with SideProcess(partial, function, *arguments) as side:
        return side.call(timed)[1]


_kept: Any = None


def _keep(make: Callable[..., Any], *arguments: Any) -> None:
    global _kept
    _kept = make(*arguments)


def _apply(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_kept, *arguments)


def peak_megabytes() -> float:
    """This process's largest resident set. On Linux, `getrusage` would count its parent's too."""
    if sys.platform == "linux":
        return status_megabytes("VmHWM")
    return _largest_megabytes(resource.getrusage(resource.RUSAGE_SELF))


def status_megabytes(field: str) -> float:
    """One of Linux's counts of this process's memory."""
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _largest_megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


class CommandCost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def python(*arguments: object, **environment: str) -> CommandCost:
    return whole_process(sys.executable, *arguments, **environment)


def whole_process(*arguments: object, **environment: str) -> CommandCost:
    """Run a command, which must succeed. Its output is dropped."""
    command, start = list(map(str, arguments)), time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | environment
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return CommandCost(seconds, usage.ru_utime + usage.ru_stime, _largest_megabytes(usage))
