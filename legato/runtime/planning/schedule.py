"""Groups tasks into steps that run tile by tile, so that what one writes is still in the cache
when the next reads it.

That one mechanism gives a product its epilogue, runs a norm or a softmax in a single pass over
memory, and takes attention block by block, however the model spelled them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from legato.runtime.execute.table import grid
from legato.runtime.planning.tasks import Access, Task
from legato.runtime.planning.views import Buffer
from legato.runtime.planning.worklist import PARTS_PER_THREAD

_PART_WORK = 2**17  # less than this is not worth another thread's time
_TILE_BYTES = 2**17  # that the loops of a step touch in one tile
_LARGEST_ROW_BYTES = 2**20  # of a shared buffer, past which it would leave the cache anyway
_SMALL_BYTES = 2**20  # a result that may be made long before it is needed
_FARTHEST_MOVE = 64  # tasks by which a larger one may be made early
_LARGEST_GROUP = 32  # tasks
_DEEPEST = 16  # numbers in a group's order
_OUTWEIGHING = 8  # times a group's work, from which a task needs tiles of its own
_ROW_MULTIPLE = 64  # rows may be single elements, and tiles should hold whole vectors
_ALL_COLUMNS = 2**62


class Group:
    """Tasks that share their tiles. Each task's work is cut into the same number of `rows`."""

    def __init__(self, task: Task, order: tuple[int, ...] = ()) -> None:
        self.tasks, self.rows = [task], task.rows
        self.order = order  # groups run sorted by it, so a new one fits between any two
        self.leader = task if task.tile else None  # whose preferred tile is used

    @property
    def columns(self) -> int:
        """The width of the leader's result, if the tiles are narrower than that."""
        leader = self.leader
        return leader.columns if leader and leader.tile and leader.tile[1] < leader.columns else 0

    def accesses(self) -> Iterable[Access]:
        return (access for task in self.tasks for access in (*task.reads, task.write))

    def admit(self, task: Task, threads: int) -> bool:
        """Take the task in, if that is both right and likely to pay."""
        if not task.follows or not self.tasks[0].leads or len(self.tasks) > _LARGEST_GROUP:
            return False
        if task.tile and task.tile[1] < task.columns:
            return False
        if task.tile and not self.leader and task.rows < task.tile[0] * threads:
            return False  # its tiles would be too few for the work that is here
        if self.columns:
            narrowed = task.within_columns(self.columns)
            if narrowed is None:
                return False
            task = narrowed
        written = {member.write.buffer for member in self.tasks}
        read = {access.buffer for member in self.tasks for access in member.reads}
        shared = written.intersection(x.buffer for x in task.reads) | read & {task.write.buffer}
        linked = [x for x in (*self.accesses(), *task.reads, task.write) if x.buffer in shared]
        rows = math.gcd(self.rows, task.rows, *(access.rows for access in linked))
        runs = {member.whole_runs for member in (task, *self.tasks)} - {0}
        if len(runs) > 1 or rows % max(runs, default=1):
            return False
        if self.columns and not self._in_step(task, shared):
            return False
        if not self._stays_fine(task, rows, shared, threads):
            return False
        self.tasks.append(task)
        self.rows, self.leader = rows, self.leader or (task if task.tile else None)
        return True

    def _in_step(self, task: Task, shared: set[Buffer]) -> bool:
        """Whether the task meets the shared buffers element for element, as column tiles need."""
        assert self.leader is not None
        size = self.leader.write.buffer.size
        theirs = [x for x in self.accesses() if x.buffer in shared and x is not self.leader.write]
        mine = [x for x in (*task.reads, task.write) if x.buffer in shared]
        exact = all(x.rows == x.buffer.size == size for x in (*mine, *theirs))
        return exact and task.rows * self.columns == size

    def _stays_fine(self, task: Task, rows: int, shared: set[Buffer], threads: int) -> bool:
        """Whether the coarser rows still fit the cache and keep the threads busy."""
        sides = (self.rows, sum(x.work for x in self.tasks)), (task.rows, task.work)
        if not all(_keeps_its_tile(member, rows) for member in (self.leader, task) if member):
            return False
        if sum(work for _, work in sides) < _PART_WORK:
            return True
        enough = PARTS_PER_THREAD * threads
        if self.leader:  # whose tiles are as few as its own work allows
            outweighs = task.work > _OUTWEIGHING * max(sides[0][1], _PART_WORK)
            if outweighs and len(self.tiling(threads)[0]) < enough:
                return False
        elif any(work >= _PART_WORK and rows < min(own, enough) for own, work in sides):
            return False
        largest = max((buffer.nbytes for buffer in shared), default=0)
        return rows == min(self.rows, task.rows) or largest <= rows * _LARGEST_ROW_BYTES

    def tiling(self, threads: int) -> tuple[np.ndarray, np.ndarray]:
        """The tiles, and the boundaries of the parts."""
        work = sum(task.work for task in self.tasks)
        most = min((task.most_parts for task in self.tasks if task.most_parts), default=0)
        if runs := max(task.whole_runs for task in self.tasks):
            return self._tiles_within_runs(runs, most or runs)
        is_split = work >= 2 * _PART_WORK and (threads > 1 or most > 0)
        if self.leader:
            tiles = self._leader_tiles(self.rows)
            parts = (most or len(tiles)) if is_split else 1
        else:
            each = min(math.ceil(work / (_PART_WORK * threads)), PARTS_PER_THREAD)
            parts = (most or each * threads) if is_split else 1
            tiles = self._even_tiles(parts)
        parts = min(parts, len(tiles))
        return tiles, np.arange(parts + 1) * len(tiles) // parts

    def _leader_tiles(self, rows: int) -> np.ndarray:
        leader = self.leader
        assert leader and leader.tile
        height = max(leader.tile[0] * self.rows // leader.rows, 1)
        if self.columns or len(self.tasks) == 1:
            return grid(rows, leader.columns, height, leader.tile[1])
        return grid(rows, _ALL_COLUMNS, height, _ALL_COLUMNS)  # a loop's inner axis may be longer

    def _even_tiles(self, parts: int) -> np.ndarray:
        """Several for each part, if there is something to keep in the cache between tasks."""
        moved = sum({x.buffer: x.buffer.nbytes for x in self.accesses() if x.rows > 1}.values())
        each = max(math.ceil(moved / (_TILE_BYTES * parts)), 1) if len(self.tasks) > 1 else 1
        height = math.ceil(self.rows / (each * parts))
        if height > 4 * _ROW_MULTIPLE:
            height += -height % _ROW_MULTIPLE
        return grid(self.rows, _ALL_COLUMNS, height, _ALL_COLUMNS)

    def _tiles_within_runs(self, runs: int, most_parts: int) -> tuple[np.ndarray, np.ndarray]:
        length, parts = self.rows // runs, min(runs, most_parts)
        one = self._leader_tiles(length)
        tiles = np.concatenate([one + np.array([run, run, 0, 0]) * length for run in range(runs)])
        return tiles, np.arange(parts + 1) * runs // parts * len(one)


def _keeps_its_tile(task: Task, rows: int) -> bool:
    """Whether a task that is cut into so many rows can still have tiles of about its own height."""
    grain = task.rows // rows
    return task.tile is None or 4 * grain <= task.tile[0] or task.tile[0] % grain == 0


def schedule(tasks: Sequence[Task], threads: int) -> list[Group]:
    """Each task moves up to the last group that it must wait for, if that group admits it.

    If not, a task with a small result goes right behind that group, out of the way of others.
    """
    groups: list[Group] = []
    last_write: dict[Buffer, Group] = {}
    last_read: dict[Buffer, Group] = {}
    opened: dict[Group, int] = {}
    teams: dict[object, Group] = {}
    for position, task in enumerate(tasks):
        waits = [last_write.get(access.buffer) for access in task.reads]
        group = _latest(*waits, last_read.get(task.write.buffer), teams.get(task.team))
        target = task.write.buffer
        is_small = task.kind == "loop" and target.nbytes <= _SMALL_BYTES
        is_free = is_small or target.slot is not None  # to make it early costs no memory
        may_move = group and (is_free or position - opened[group] < _FARTHEST_MOVE)
        if not (group and may_move and group.admit(task, threads)):
            behind = (group.order if group else (-1,)) if is_small else ()
            group = Group(task, (*(behind if len(behind) < _DEEPEST else ()), len(groups)))
            groups.append(group)
            opened[group] = position
        if task.team is not None:
            teams[task.team] = group
        for table, buffers in ((last_write, task.written), (last_read, (x for x, _ in task.reads))):
            table.update({x: _latest(group, table.get(x)) or group for x in buffers})
    return sorted(groups, key=lambda group: group.order)


def _latest(*groups: Group | None) -> Group | None:
    return max(filter(None, groups), key=lambda group: group.order, default=None)
