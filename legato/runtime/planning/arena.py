"""Gives every buffer an address.

A result takes the place of an operand that dies with it. A buffer that never leaves its step
shrinks to one tile for each worker. The others share one arena, by the steps in which they live.
"""

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from legato.runtime.codegen import Address
from legato.runtime.codegen.cpu import CACHE_LINE
from legato.runtime.execute.layout import Grid
from legato.runtime.planning.schedule import PlannedStep
from legato.runtime.planning.tasks import Task
from legato.runtime.planning.views import Buffer, Place
from legato.runtime.sizes import Size, divides, is_fixed, larger, round_up, smaller, typical

ARENA_SLOT = 1
FIRST_SLOT = 2  # of the inputs and outputs
# A core's prefetchers run far past the end of a product's result, and take those lines away from
# the cores that are using them. So nothing lies right above it, or above a worker's own memory.
_MARGIN = 2**18  # bytes
_SHORT_RESULTS = range(2**16, 2**22 + 1)  # bytes: in a longer one, few tiles are near the end


def _aligned(size: Size) -> Size:
    return round_up(size, CACHE_LINE)


class _Block(NamedTuple):
    start: int
    end: int
    buffer: Buffer


class _Space:
    """Places buffers by their typical sizes, where each fits best.

    Only their order is kept: each starts where those that it has had below it end. So buffers that
    are alive together never overlap, whatever their sizes turn out to be.
    """

    def __init__(self) -> None:
        self._alive: list[_Block] = []  # in order
        self._blocks: dict[Buffer, _Block] = {}
        self._below: dict[Buffer, list[Buffer]] = {}

    def take(self, *buffers: Buffer) -> None:
        """Each right above the one before."""
        sizes, alive = [_aligned(max(typical(x.nbytes), 1)) for x in buffers], self._alive
        ends = [0, *(block.end for block in alive)]
        gaps = ((block.start - end, i) for i, (end, block) in enumerate(zip(ends, alive)))
        _, first = min((gap for gap in gaps if gap[0] >= sum(sizes)), default=(0, len(alive)))
        for index, (buffer, size) in enumerate(zip(buffers, sizes), first):
            self._below[buffer] = [alive[index - 1].buffer] if index else []
            if index < len(alive):
                self._below[alive[index].buffer].append(buffer)
            start = alive[index - 1].end if index else 0
            self._blocks[buffer] = _Block(start, start + size, buffer)
            alive.insert(index, self._blocks[buffer])

    def give(self, buffer: Buffer) -> None:
        start = operator.attrgetter("start")
        del self._alive[bisect.bisect_left(self._alive, self._blocks[buffer].start, key=start)]

    def offsets(self) -> tuple[dict[Buffer, Size], Size]:
        """Where each buffer starts, and the size of it all."""
        starts: dict[Buffer, Size] = {}
        ends: dict[Buffer, Size] = {}
        for _, _, buffer in sorted(self._blocks.values(), key=operator.attrgetter("start")):
            starts[buffer] = _largest(ends[lower] for lower in self._below[buffer])
            ends[buffer] = starts[buffer] + _aligned(buffer.nbytes)
        covered = set(itertools.chain(*self._below.values()))
        return starts, _largest(end for buffer, end in ends.items() if buffer not in covered)


def _shrinks(step: PlannedStep, height: Size, threads: int) -> bool:
    """Whether a tile for each worker is less than all of a buffer, or would be at other sizes."""
    return not is_fixed(step.bands) or typical(height) * threads < step.bands


def _largest(sizes: Iterable[Size]) -> Size:
    return larger(*dict.fromkeys(sizes) or [0])


class Layout:
    def __init__(self, steps: Sequence[PlannedStep], grids: Sequence[Grid], threads: int) -> None:
        self._steps = steps
        self._uses: dict[Buffer, list[tuple[PlannedStep, Task, Size]]] = defaultdict(list)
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
        local, lasting = self._split(grids, threads)
        self._margin = _MARGIN if threads > 1 else 0
        own_bytes = threads * self._give_to_workers(local)
        self.size = own_bytes + self._share(lasting, own_bytes)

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
            if step.columns != 0:
                in_step = all(
                    bands == source.size or user.write.buffer is source for user, bands in here
                )
            else:
                in_step = all(divides(step.bands, bands) for _, bands in here)
            if uses[-1][1] is task and in_step:
                self._heir[source] = target
                uses += self._uses[target]
                self._uses[target] = uses
                return

    def _split(
        self, grids: Sequence[Grid], threads: int
    ) -> tuple[dict[PlannedStep, dict[Buffer, Size]], list[Buffer]]:
        """The buffers that are local to a step, with their sizes for a worker, and the rest."""
        local: dict[PlannedStep, dict[Buffer, Size]] = defaultdict(dict)
        lasting = []
        heights = {step: smaller(x.height, x.bands) for step, x in zip(self._steps, grids)}
        filled = {self._root(buffer) for buffer in self._uses if buffer.fill is not None}
        for buffer, uses in self._uses.items():
            if buffer in self._heir or not buffer.is_computed or buffer.slot is not None:
                continue
            step = uses[0][0]
            stays = all(where is step and divides(step.bands, bands) for where, _, bands in uses)
            if stays and buffer not in filled and _shrinks(step, heights[step], threads):
                local[step][buffer] = buffer.nbytes // step.bands * heights[step]
            else:
                lasting.append(buffer)
        for step in self._steps:
            for buffer in itertools.chain(*(task.private for task in step.tasks)):
                local[step][buffer] = buffer.nbytes // step.bands * heights[step]
        return local, lasting

    def _share(self, buffers: Sequence[Buffer], base: Size) -> Size:
        born, dead = defaultdict(list), defaultdict(list)
        for buffer in buffers:
            born[self._uses[buffer][0][0]].append(buffer)
            dead[self._uses[buffer][-1][0]].append(buffer)
        space = _Space()
        for step in self._steps:
            for buffer in born[step]:
                margins = self._margins(buffer)
                space.take(buffer, *margins)
                dead[step] += margins
            for buffer in dead[step]:
                space.give(buffer)
        starts, size = space.offsets()
        self._addresses |= {x: Address(ARENA_SLOT, base + start) for x, start in starts.items()}
        return size

    def _margins(self, buffer: Buffer) -> list[Buffer]:
        """What should be left unused above a buffer, during the step that writes it."""
        is_product = self._uses[buffer][0][1].flops != 0
        if self._margin and is_product and typical(buffer.nbytes) in _SHORT_RESULTS:
            return [Buffer(np.dtype(np.uint8), self._margin)]
        return []

    def _give_to_workers(self, local: dict[PlannedStep, dict[Buffer, Size]]) -> Size:
        """Returns how much each worker needs."""
        packing = {
            task.scratch: None for step in self._steps for task in step.tasks if task.scratch
        }
        packing_bytes = _aligned(_largest(buffer.nbytes for buffer in packing))
        needs = (sum(map(_aligned, sizes.values())) for sizes in local.values())
        each = packing_bytes + _largest(needs) + (self._margin if packing else 0)
        self._addresses |= dict.fromkeys(packing, Address(ARENA_SLOT, 0, each))
        for step, sizes in local.items():
            offset = packing_bytes
            for buffer, size in sizes.items():
                band_bytes = buffer.nbytes // step.bands
                self._addresses[buffer] = Address(ARENA_SLOT, offset, each, -band_bytes)
                offset += _aligned(size)
        return each

    def _root(self, buffer: Buffer) -> Buffer:
        return self._heir.get(buffer, buffer)

    def address(self, place: Place) -> Address:
        buffer, itemsize = self._root(place.buffer.owner), place.buffer.dtype.itemsize
        if buffer.array is not None:
            start = Address(buffer.array)
        elif buffer.listing is not None:
            start = Address(buffer.listing)
        else:
            start = self._addresses[buffer] if buffer.slot is None else Address(buffer.slot)
        offset = start.offset + place.offset * itemsize
        return start._replace(offset=offset, per_part=place.per_part * itemsize)
