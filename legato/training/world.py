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
    """MPI is loaded only in a process that its launcher started."""
    launched = max((int(os.environ[name]) for name in _SIZES if name in os.environ), default=0)
    if launched == 1 or not (launched or "PMIX_RANK" in os.environ):
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        remedy = "pip install mpi4py, and mpich if the machine has no MPI library"
        raise LegatoError(
            f"started under mpiexec, but mpi4py cannot be loaded; {remedy}"
        ) from error
    if MPI.COMM_WORLD.size < max(launched, int(os.environ.get("PMIX_RANK", 0)) + 1):
        remedy = "use the mpiexec of the MPI library that mpi4py loads"
        raise LegatoError(f"mpi4py does not see the other processes that were started; {remedy}")
    return Ranks(MPI) if MPI.COMM_WORLD.size > 1 else World()
