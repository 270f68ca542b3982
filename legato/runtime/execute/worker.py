"""What each thread does: claim parts of the current step, until the table ends.

Whoever finishes a step's last part finds the next step. It does those of a single part itself, and
offers each worker a share of the first that has more. Workers claim from their own share, and then
from the others'. No one waits for another to arrive, so any one worker can finish the table.

An offer is one word, so that a late claim cannot mistake one step for another:

    step's position << 32 | (_NONE_LEFT + parts that are left of the share)
"""

from enum import IntEnum

import numpy as np

from legato.runtime.codegen import Kernel, Pointer, Value, maximum, minimum, where
from legato.runtime.codegen.abi import Status, Tile

LINE = 8  # words in a cache line
WORKER_WORDS = 2 * LINE
FUEL = 2**30  # the work after which a loop pauses, so that Python can see a Ctrl-C
_SPINS_BEFORE_YIELDING = 2000
_NONE_LEFT = 2**20  # so that claims which come too late do not borrow from the position
_HALF = 32
_ENDED = 2**30  # in the place of a position
_IDLE = -1


class Record(IntEnum):
    """The words that describe a step. Tiles go along each range of bands, chain after chain."""

    CALLS = 0  # where its pairs are: the slot of a kernel, and where that's arguments are
    CALL_COUNT = 1
    BANDS = 2  # of each chain
    COLUMNS = 3
    HEIGHT = 4
    WIDTH = 5
    ACROSS = 6  # tiles side by side
    CHAIN_TILES = 7
    UNITS = 8  # that parts are made of: chains, or else tiles
    UNIT_TILES = 9
    PARTS = 10
    JUMP = 11  # the position of the step that follows, if a kernel asks for it
    JUMP_COST = 12  # in fuel
    ROUNDS = 13  # times that each tile is done before the next


class RunWord(IntEnum):
    """The words of a run, which end with two lines for each worker."""

    WORDS = 0  # the address of the table, which begins with its records
    STEP_COUNT = 1
    THREADS = 2
    YIELD = 3
    CLOCK = 4  # or 0, if the run is not timed
    TIMES = 5  # the address of each step's total
    STATUS = LINE - 1  # its error ends the line that all read, and its jump begins the next
    STARTED = LINE + 1
    POSITION = LINE + 2  # at which it starts or has paused
    DONE = LINE + 3  # parts of the current step
    FUEL = LINE + 4
    LAST_TIME = LINE + 5
    OFFERS = 2 * LINE  # the first worker's
    ROUND = 3 * LINE  # that it is in


def worker(k: Kernel) -> None:
    run, threads = k.args, k.args[RunWord.THREADS]
    tile = k.array(np.int64, len(Tile))
    tile.store(k.tile.load(len(Tile)))
    do_part, following = k.function(_do_part), k.function(_following)
    is_first = (run + RunWord.STARTED).atomic_exchange(1) == 0
    duty = k.variable(where(is_first, run[RunWord.POSITION], _IDLE))  # the step that it is to begin

    def goes_alone() -> Value:
        is_within = duty.value < _end(run)
        parts = _record(run, where(is_within, duty.value, 0))[Record.PARTS]
        return is_within & ((parts < 2) | (threads == 1))

    with k.loop(lambda: k.constant(True, bool)):
        with k.when(duty.value == _IDLE):
            _await_offer(k, run)
        with k.when(duty.value != _IDLE):
            with k.loop(goes_alone):
                for part in k.range(_record(run, duty.value)[Record.PARTS]):
                    do_part(k, run, duty.value, part, tile)
                duty.value = following(k, run, duty.value)
            _offer(k, run, duty.value)
            duty.value = _IDLE
        turn = k.variable(0)
        with k.loop(lambda: (turn.value < threads) & (duty.value == _IDLE)):
            owner = (k.worker + turn.value) % threads
            offer, done, position = _offer_to(run, owner), k.variable(0), k.variable(0)
            with k.loop(lambda: _left(offer.atomic_load()) > 0):
                claim = offer.atomic_add(-1)
                with k.when(_left(claim) > 0):
                    position.value = claim >> _HALF
                    end = _record(run, position.value)[Record.PARTS] * (owner + 1) // threads
                    do_part(k, run, position.value, end - _left(claim), tile)
                    done.value += 1
            with k.when(done.value > 0):  # once, as each time takes the line from another core
                total = (run + RunWord.DONE).atomic_add(done.value) + done.value
                with k.when(total == _record(run, position.value)[Record.PARTS]):
                    duty.value = following(k, run, position.value)
            turn.value += 1


def _record(run: Pointer, position: Value) -> Pointer:
    return Pointer.at(run[RunWord.WORDS], np.int64) + position * len(Record)


def _offer_to(run: Pointer, owner: Value) -> Pointer:
    return run + RunWord.OFFERS + owner * WORKER_WORDS


def _left(offer: Value) -> Value:
    return (offer & (2**_HALF - 1)) - _NONE_LEFT


def _end(run: Pointer) -> Value:
    """The position from which no step is begun."""
    has_failed = (run + RunWord.STATUS + Status.ERROR).atomic_load() != 0
    return where(has_failed | (run[RunWord.FUEL] < 0), 0, run[RunWord.STEP_COUNT])


def _offer(k: Kernel, run: Pointer, position: Value) -> None:
    threads = run[RunWord.THREADS]
    with k.when(position >= _end(run)):
        run[RunWord.POSITION] = position
        for owner in k.range(threads):
            _offer_to(run, owner).atomic_store(_ENDED << _HALF | _NONE_LEFT)
        k.leave()
    parts = _record(run, position)[Record.PARTS]
    run[RunWord.DONE] = 0
    for owner in k.range(threads):
        share = parts * (owner + 1) // threads - parts * owner // threads
        with k.when(share > 0):  # the step could end before an empty one is written
            _offer_to(run, owner).atomic_store(position << _HALF | (share + _NONE_LEFT))


def _await_offer(k: Kernel, run: Pointer) -> None:
    offer, spins = _offer_to(run, k.worker), k.variable(0)
    with k.loop(lambda: _left(offer.atomic_load()) <= 0):
        with k.when(offer.atomic_load() >> _HALF == _ENDED):
            k.leave()
        spins.value += 1
        k.pause()
        with k.when(spins.value > _SPINS_BEFORE_YIELDING):
            k.call(run[RunWord.YIELD])


def _following(k: Kernel, run: Pointer, position: Value) -> Value:
    """Close a step, and find the next."""
    with k.when(run[RunWord.CLOCK] != 0):
        now, times = k.evaluate(run[RunWord.CLOCK]), Pointer.at(run[RunWord.TIMES], np.int64)
        times[position] += now - run[RunWord.LAST_TIME]
        run[RunWord.LAST_TIME] = now
    record, result = _record(run, position), k.variable(position + 1)
    with k.when(run[RunWord.STATUS + Status.JUMP] != 0):
        run[RunWord.STATUS + Status.JUMP] = 0
        run[RunWord.FUEL] -= record[Record.JUMP_COST]
        result.value = record[Record.JUMP]
    return result.value


def nth_tile(index: Value, count: Value) -> Value:
    """No result may depend on this order, which the tests therefore also reverse."""
    return index


def _do_part(k: Kernel, run: Pointer, position: Value, part: Value, tile: Pointer) -> None:
    words, record = Pointer.at(run[RunWord.WORDS], np.int64), _record(run, position)
    calls, bases = words + record[Record.CALLS], Pointer.at(tile[Tile.BASES], np.int64)
    units, parts, each = record[Record.UNITS], record[Record.PARTS], record[Record.UNIT_TILES]
    bands, height, width = record[Record.BANDS], record[Record.HEIGHT], record[Record.WIDTH]
    across, chain_tiles = maximum(record[Record.ACROSS], 1), maximum(record[Record.CHAIN_TILES], 1)
    tile[Tile.PART] = part
    for index in k.range(part * units // parts * each, (part + 1) * units // parts * each):
        number = nth_tile(index, units * each)
        first, within = number // chain_tiles * bands, number % chain_tiles
        band, column = within // across * height, within % across * width
        tile[Tile.BAND_START] = first + band
        tile[Tile.BAND_STOP] = first + minimum(band + height, bands)
        tile[Tile.COLUMN_START] = column
        tile[Tile.COLUMN_STOP] = minimum(column + width, record[Record.COLUMNS])
        for count in k.range(record[Record.ROUNDS]):
            run[RunWord.ROUND + tile[Tile.WORKER] * WORKER_WORDS] = count
            for call in k.range(record[Record.CALL_COUNT]):
                with k.when((run + RunWord.STATUS + Status.ERROR).atomic_load() == 0):
                    k.call(bases[calls[2 * call]], words + calls[2 * call + 1], tile)
