"""Groups tasks into steps that run tile by tile, so that what one writes is still in the cache
when the next reads it.

That one mechanism gives a product its epilogue, runs a norm or a softmax in a single pass over
memory, and takes attention block by block, however the model spelled them.
"""

import itertools
from collections.abc import Iterable, Sequence

from legato.runtime.execute.layout import Grid
from legato.runtime.planning.tasks import Access, Rounds, Task, Turn
from legato.runtime.planning.views import Buffer
from legato.runtime.planning.worklist import PARTS_PER_THREAD
from legato.runtime.sizes import (
    Size,
    ceil_div,
    common_factor,
    divides,
    floor_div,
    larger,
    round_up,
    smaller,
    typical,
)

_PART_WORK = 2**17  # less than this is not worth another thread's time
_WAKING = 8  # times that, in a step that will surely be shared
_TILE_BYTES = 2**17  # that the loops of a step touch in one tile
_LARGEST_BAND_BYTES = 2**20  # of a shared buffer, past which it would leave the cache anyway
_SMALL_BYTES = 2**20  # a result that may be made long before it is needed
_MOVABLE = ("loop", "transposition")  # the kinds of tasks whose small results are made so early
_FARTHEST_MOVE = 64  # tasks by which a larger one may be made early
_LARGEST_STEP = 32  # tasks
_DEEPEST = 16  # numbers in a step's order
_OUTWEIGHING = 8  # times a step's work, from which a task needs tiles of its own
_BAND_MULTIPLE = 64  # bands may be single elements, and tiles should hold whole vectors
_ALL_COLUMNS = 2**60


class PlannedStep:
    """Tasks that share their tiles. Each task's work is cut into the same number of `bands`."""

    def __init__(self, task: Task, order: tuple[int, ...] = ()) -> None:
        self.tasks, self.bands = [task], task.bands
        self.order = order  # steps run sorted by it, so a new one fits between any two
        self.leader = task if task.tiles else None  # whose tiles are used
        self.rounds: Rounds | None = None  # of a Loop that is nothing but this step

    @property
    def columns(self) -> Size:
        """The width of the leader's result, if the tiles are narrower than that."""
        tiles = self.leader.tiles if self.leader else None
        return tiles.columns if tiles and tiles.are_narrow else 0

    @property
    def work(self) -> Size:
        return sum(task.work for task in self.tasks)

    def accesses(self) -> Iterable[Access]:
        return (access for task in self.tasks for access in (*task.reads, task.write))

    def admit(self, task: Task, threads: int) -> bool:
        """Take the task in, if that is both right and likely to pay."""
        fitted = task.within_columns(self.columns) if self.columns != 0 else task
        if fitted is None:
            return False
        written = {member.write.buffer for member in self.tasks}
        read = {access.buffer for member in self.tasks for access in member.reads}
        shared = written.intersection(x.buffer for x in fitted.reads) | read & {task.write.buffer}
        accesses = (*self.accesses(), *fitted.reads, fitted.write)
        linked = [x for x in accesses if x.buffer in shared]
        bands = common_factor(self.bands, fitted.bands, *(access.bands for access in linked))
        if not self._is_legal(fitted, bands, linked):
            return False
        if not self._pays(fitted, bands, shared, threads):
            return False
        self.tasks.append(fitted)
        self.bands, self.leader = bands, self.leader or (task if task.tiles else None)
        return True

    def _is_legal(self, task: Task, bands: Size, linked: list[Access]) -> bool:
        """Whether each tile finds what it needs of the buffers that link the task to the step."""
        if not task.sharing.follows or not self.tasks[0].sharing.leads:
            return False
        if task.tiles and task.tiles.are_narrow:
            return False
        chains = {member.sharing.chains for member in (task, *self.tasks)} - {0}
        if len(chains) > 1 or not all(divides(count, bands) for count in chains):
            return False
        if not self.leader or self.columns == 0:
            return True
        result = self.leader.write  # which tiles of columns must meet element for element
        is_exact = all(
            x is result or x.bands == x.buffer.size == result.buffer.size for x in linked
        )
        return is_exact and task.bands * self.columns == result.buffer.size

    def _pays(self, task: Task, bands: Size, shared: set[Buffer], threads: int) -> bool:
        """Whether the coarser bands still fit the cache and keep the threads busy."""
        if len(self.tasks) > _LARGEST_STEP:
            return False
        tiles = None if self.leader else task.tiles
        if tiles and typical(task.bands) < typical(tiles.height) * threads:
            return False  # its tiles would be too few for the work that is here
        if not all(_keeps_its_tiles(member, bands) for member in (self.leader, task) if member):
            return False
        work, added = typical(self.work), typical(task.work)
        enough = PARTS_PER_THREAD * threads
        if work + added < _PART_WORK:
            return True
        if self.leader:  # whose tiles are as few as its own work allows
            outweighs = added > _OUTWEIGHING * max(work, _PART_WORK)
            if outweighs and typical(self.grid(threads).units) < enough:
                return False
        else:
            for own_bands, own_work in ((self.bands, work), (task.bands, added)):
                if own_work >= _PART_WORK and typical(bands) < min(typical(own_bands), enough):
                    return False
        largest = max((typical(buffer.nbytes) for buffer in shared), default=0)
        return bands in (self.bands, task.bands) or largest <= typical(bands) * _LARGEST_BAND_BYTES

    def grid(self, threads: int, are_awake: bool = False) -> Grid:
        """Less work is worth sharing if another step wakes the threads anyway."""
        most = min(filter(None, (task.sharing.most_parts for task in self.tasks)), default=None)
        chains = next((task.sharing.chains for task in self.tasks if task.sharing.chains != 0), 0)
        if chains != 0 and self.leader:
            return self._leader_grid()._replace(parts=1 if chains == 1 else most, chains=chains)
        least = _PART_WORK if are_awake else 2 * _PART_WORK
        work = self.work * self.rounds.count if self.rounds and self.leader else self.work
        is_split = smaller(floor_div(work, least), int(threads > 1 or most is not None))
        if self.leader:
            grid = self._leader_grid()
            return grid._replace(parts=larger((most or grid.units) * is_split, 1))
        each = smaller(ceil_div(self.work, _PART_WORK * threads), PARTS_PER_THREAD)
        return self._even_grid(larger((most or each * threads) * is_split, 1))

    def _leader_grid(self) -> Grid:
        assert self.leader and self.leader.tiles
        wanted = self.leader.tiles
        height = larger(floor_div(wanted.height, self.leader.bands // self.bands), 1)
        if self.columns != 0 or len(self.tasks) == 1:
            return Grid(self.bands, wanted.columns, height, wanted.width)
        return Grid(self.bands, _ALL_COLUMNS, height, _ALL_COLUMNS)  # a loop's may be more

    def _even_grid(self, parts: Size) -> Grid:
        """Several tiles for each part, if there is something to keep in the cache between tasks."""
        tiles = parts
        if len(self.tasks) > 1:
            moved = {x.buffer: x.buffer.nbytes for x in self.accesses() if x.bands != 1}
            tiles *= larger(ceil_div(sum(moved.values()), _TILE_BYTES * parts), 1)
        height = larger(ceil_div(self.bands, tiles), 1)
        is_tall = smaller(height // (4 * _BAND_MULTIPLE), 1)
        height = round_up(height, larger(is_tall * _BAND_MULTIPLE, 1))
        return Grid(self.bands, _ALL_COLUMNS, height, _ALL_COLUMNS, parts)


def grids(steps: Sequence[PlannedStep], threads: int) -> list[Grid]:
    are_awake = any(typical(step.work) >= _WAKING * _PART_WORK for step in steps)
    return [step.grid(threads, are_awake) for step in steps]


def _keeps_its_tiles(task: Task, bands: Size) -> bool:
    """Whether a task that is cut into so many bands can still have tiles of about its height."""
    if task.tiles is None:
        return True
    grain, height = typical(task.bands // bands), typical(task.tiles.height)
    return 4 * grain <= height or height % grain == 0


def schedule(tasks: Sequence[Task], threads: int) -> list[PlannedStep]:
    steps: list[PlannedStep] = []
    for are_turns, group in itertools.groupby(tasks, lambda task: isinstance(task, Turn)):
        run = list(group)
        steps += map(PlannedStep, run) if are_turns else _schedule_between_turns(run, threads)
    return steps


def _schedule_between_turns(tasks: Iterable[Task], threads: int) -> list[PlannedStep]:
    """Each task moves up to the last step that it must wait for, if that step admits it.

    If not, a task with a small result goes right behind that step, out of the way of others.
    """
    steps: list[PlannedStep] = []
    last_write: dict[Buffer, PlannedStep] = {}
    last_read: dict[Buffer, PlannedStep] = {}
    opened: dict[PlannedStep, int] = {}
    teams: dict[object, PlannedStep] = {}
    for position, task in enumerate(tasks):
        waits = [last_write.get(access.buffer) for access in task.reads]
        step = _latest(*waits, last_read.get(task.write.buffer), teams.get(task.sharing.team))
        target = task.write.buffer
        is_small = task.kind in _MOVABLE and typical(target.nbytes) <= _SMALL_BYTES
        is_free = is_small or target.slot is not None  # to make it early costs no memory
        may_move = step and (is_free or position - opened[step] < _FARTHEST_MOVE)
        if not (step and may_move and step.admit(task, threads)):
            anchor = step or last_write.get(target)  # a border should not open its buffer early
            behind = (anchor.order if anchor else (-1,)) if is_small else ()
            step = PlannedStep(task, (*(behind if len(behind) < _DEEPEST else ()), len(steps)))
            steps.append(step)
            opened[step] = position
        if task.sharing.team is not None:
            teams[task.sharing.team] = step
        for table, buffers in ((last_write, task.written), (last_read, (x for x, _ in task.reads))):
            table.update({x: _latest(step, table.get(x)) or step for x in buffers})
    return sorted(steps, key=lambda step: step.order)


def _latest(*steps: PlannedStep | None) -> PlannedStep | None:
    return max(filter(None, steps), key=lambda step: step.order, default=None)
