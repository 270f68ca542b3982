"""The processes that train together: one, or the ranks of an MPI job."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from legato.errors import LegatoError, LegatoWarning

T = TypeVar("T")

_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")  # which launchers set
_RANKS = ("PMIX_RANK", "PMI_ID", "PMI_RANK")  # which those set that give no size
_SPECIAL_STEPS = 0xFFFFFFF0  # from here on, Slurm numbers batch scripts and interactive shells
_REMEDIES = {
    "mpiexec": "use the mpiexec of the MPI library that mpi4py loads",
    "srun": "give srun --mpi=pmi2 or --mpi=pmix, as that MPI library needs, or use its mpiexec",
}
_MESSAGE = 64 << 20  # bytes; MPI needs scratch memory in proportion to a message
_GRACE = 3  # seconds for rank 0 to report an error that all ranks have met


class World:
    """A single process. `Ranks` overrides what involves others."""

    rank, size = 0, 1

    def add_up(self, array: np.ndarray) -> None:
        """Replace a flat array by its sum over the ranks."""

    def take_first(self, array: np.ndarray) -> None:
        """Overwrite an array with rank 0's."""

    def first(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def share(self, cores: int) -> int:
        """This process's part of the cores that it may use."""
        return cores

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Within it only rank 0 warns, and a failure ends every rank, so that none waits."""
        yield


class Ranks(World):
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.comm = mpi, mpi.COMM_WORLD
        self.rank, self.size = self.comm.rank, self.comm.size

    def add_up(self, array: np.ndarray) -> None:
        for message in _messages(array):
            self.comm.Allreduce(self.mpi.IN_PLACE, message)

    def take_first(self, array: np.ndarray) -> None:
        for message in _messages(array.reshape(-1).view(np.uint8)):
            self.comm.Bcast(message)

    def first(self, value: T) -> T:
        return self.comm.bcast(value)

    def share(self, cores: int) -> int:
        """Ranks that the launcher has bound to cores of their own keep them all."""
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        rivals = sum(not mine.isdisjoint(theirs) for theirs in host.allgather(mine))
        host.Free()
        return max(1, cores // rivals)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                if self.rank:
                    warnings.simplefilter("ignore", LegatoWarning)
                yield
        except BaseException as error:
            try:
                time.sleep(_GRACE if self.rank else 0)
                kind = "" if isinstance(error, LegatoError) else f"{type(error).__name__}: "
                what = "interrupted" if isinstance(error, KeyboardInterrupt) else f"{kind}{error}"
                print(f"error: rank {self.rank}: {what}", file=sys.stderr, flush=True)
                time.sleep(0.2)  # or the launcher may drop the message
            finally:
                self.comm.Abort(130 if isinstance(error, KeyboardInterrupt) else 2)


def _messages(array: np.ndarray) -> Iterator[np.ndarray]:
    length = _MESSAGE // array.itemsize
    return (array[start : start + length] for start in range(0, len(array), length))


def find_world() -> World:
    """MPI is loaded only in a process that a launcher started."""
    launcher, least = _launcher()
    if launcher is None:
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        remedy = "pip install mpi4py, and mpich if the machine has no MPI library"
        raise LegatoError(
            f"started under {launcher}, but mpi4py cannot be loaded; {remedy}"
        ) from error
    if MPI.COMM_WORLD.size < least:
        remedy = _REMEDIES[launcher]
        raise LegatoError(f"mpi4py does not see the other processes that were started; {remedy}")
    return Ranks(MPI) if MPI.COMM_WORLD.size > 1 else World()


def _launcher() -> tuple[str | None, int]:
    """What started this process as one of perhaps several, and how many there are at least."""

    def numbers(*names: str) -> list[int]:
        return [int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()]

    if sizes := numbers(*_SIZES):
        return ("mpiexec" if max(sizes) > 1 else None), max(sizes)
    if ranks := numbers(*_RANKS):
        return "mpiexec", max(ranks) + 1
    # A batch script has SLURM_NTASKS too, but is one process and no step.
    is_step = any(step < _SPECIAL_STEPS for step in numbers("SLURM_STEP_ID", "SLURM_STEPID"))
    sizes = numbers("SLURM_STEP_NUM_TASKS") or (numbers("SLURM_NTASKS") if is_step else [])
    least = max([*sizes, *(rank + 1 for rank in numbers("SLURM_PROCID"))], default=1)
    return ("srun" if least > 1 else None), least
