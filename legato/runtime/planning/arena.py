"""Gives every buffer an address.

A result takes the place of an operand that dies with it. A buffer that never leaves its step
shrinks to one tile for each worker. The others share one arena, by the steps in which they live.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from legato.runtime.codegen.cpu import CACHE_LINE
from legato.runtime.execute.table import Address
from legato.runtime.planning.schedule import PlannedStep
from legato.runtime.planning.tasks import Task
from legato.runtime.planning.views import Buffer, Place

ARENA_SLOT = 1
FIRST_SLOT = 2  # of the inputs and outputs


def _aligned(size: int) -> int:
    return size + -size % CACHE_LINE


class _FreeList:
    """Best fit, with neighbouring gaps joined."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # start and end, in order

    def take(self, size: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
            self._gaps.remove(gap)
            if start + size < end:
                bisect.insort(self._gaps, (start + size, end))
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give(self, start: int, size: int) -> None:
        index, end = bisect.bisect(self._gaps, (start, start)), start + size
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            start = self._gaps.pop(index := index - 1)[0]
        self._gaps.insert(index, (start, end))


class Layout:
    def __init__(
        self, steps: Sequence[PlannedStep], tiles: Sequence[np.ndarray], threads: int
    ) -> None:
        self._steps = steps
        self._uses: dict[Buffer, list[tuple[PlannedStep, Task, int]]] = defaultdict(list)
        for step in steps:
            for task in step.tasks:
                for buffer, bands in (*task.reads, task.write, *((x, 1) for x in task.written[1:])):
                    self._uses[buffer].append((step, task, bands))
        self._heir: dict[Buffer, Buffer] = {}
        self._addresses: dict[Buffer, Address] = {}
        for step in steps:
            for task in step.tasks:
                self._overwrite(step, task)
        for source, heir in reversed(self._heir.items()):  # each gets the last of its line
            self._heir[source] = self._root(heir)
        local, lasting = self._split(tiles, threads)
        shared_bytes = self._share(lasting)
        self.size = shared_bytes + threads * self._give_to_workers(local, shared_bytes)

    def _overwrite(self, step: PlannedStep, task: Task) -> None:
        target = task.write.buffer
        if not target.is_computed or self._uses[target][0][1] is not task:
            return
        for source in task.overwritable():
            uses = self._uses[source]
            if not source.is_computed or source.slot is not None or source in self._heir:
                continue
            latest = itertools.takewhile(lambda use: use[0] is step, reversed(uses))
            here = [(user, bands) for _, user, bands in latest]
            if step.columns:
                in_step = all(
                    bands == source.size or user.write.buffer is source for user, bands in here
                )
            else:
                in_step = all(bands % step.bands == 0 for _, bands in here)
            if uses[-1][1] is task and in_step:
                self._heir[source] = target
                uses += self._uses[target]
                self._uses[target] = uses
                return

    def _split(
        self, tiles: Sequence[np.ndarray], threads: int
    ) -> tuple[dict[PlannedStep, dict[Buffer, int]], list[Buffer]]:
        """The buffers that are local to a step, with their sizes for a worker, and the rest."""
        local: dict[PlannedStep, dict[Buffer, int]] = defaultdict(dict)
        lasting = []
        tile_bands = {
            x: int((each[:, 1] - each[:, 0]).max()) for x, each in zip(self._steps, tiles)
        }
        filled = {self._root(buffer) for buffer in self._uses if buffer.fill is not None}
        for buffer, uses in self._uses.items():
            if buffer in self._heir or buffer.array is not None or buffer.slot is not None:
                continue
            step = uses[0][0]
            stays = all(where is step and bands % step.bands == 0 for where, _, bands in uses)
            if stays and buffer not in filled and tile_bands[step] * threads < step.bands:
                local[step][buffer] = buffer.nbytes // step.bands * tile_bands[step]
            else:
                lasting.append(buffer)
        return local, lasting

    def _share(self, buffers: Sequence[Buffer]) -> int:
        born, dead = defaultdict(list), defaultdict(list)
        for buffer in buffers:
            born[self._uses[buffer][0][0]].append(buffer)
            dead[self._uses[buffer][-1][0]].append(buffer)
        space = _FreeList()
        for step in self._steps:
            for buffer in born[step]:
                start = space.take(_aligned(buffer.nbytes))
                self._addresses[buffer] = Address(ARENA_SLOT, start)
            for buffer in dead[step]:
                space.give(self._addresses[buffer].offset, _aligned(buffer.nbytes))
        return space.size

    def _give_to_workers(self, local: dict[PlannedStep, dict[Buffer, int]], start: int) -> int:
        """Returns how much each worker needs."""
        packing = {
            task.scratch: None for step in self._steps for task in step.tasks if task.scratch
        }
        packing_bytes = _aligned(max((buffer.nbytes for buffer in packing), default=0))
        needs = (sum(map(_aligned, sizes.values())) for sizes in local.values())
        each = packing_bytes + max(needs, default=0)
        self._addresses |= dict.fromkeys(packing, Address(ARENA_SLOT, start, each))
        for step, sizes in local.items():
            offset = start + packing_bytes
            for buffer, size in sizes.items():
                band_bytes = buffer.nbytes // step.bands
                self._addresses[buffer] = Address(ARENA_SLOT, offset, each, -band_bytes)
                offset += _aligned(size)
        return each

    def _root(self, buffer: Buffer) -> Buffer:
        return self._heir.get(buffer, buffer)

    def address(self, place: Place) -> Address:
        buffer, itemsize = self._root(place.buffer), place.buffer.dtype.itemsize
        if buffer.array is not None:
            start = Address(0, buffer.array.ctypes.data)
        else:
            start = self._addresses[buffer] if buffer.slot is None else Address(buffer.slot)
        offset = start.offset + place.offset * itemsize
        per_band = start.per_band + place.per_band * itemsize
        return start._replace(offset=offset, per_band=per_band, per_part=place.per_part * itemsize)
