"""Binds and runs the body of a Loop again and again, without coming back to Python in between.

The body's inputs are the counter, the state and then what it takes from outside. Its results are
the new state, which begins with the condition, and then a row for each stack.

A round that needs another plan or more room, or that fails, is left for the caller to do.
"""

from typing import NamedTuple, TypeVar

import numpy as np

from legato.runtime.codegen import Integer, Kernel, Offsets, Pointer, Value, cpu, where
from legato.runtime.execute import binding
from legato.runtime.execute.table import Handle, run_alone

ROOM = 2**19  # bytes, for a result and for a stack


class Limit(NamedTuple):
    register: Integer
    most: Integer


class Result(NamedTuple):
    slot: Integer
    itemsize: Integer
    first_size: Integer  # where its shape is, among those of all results
    rank: Integer
    store: Integer  # the address of its room. A state has two, which take turns


class Element(NamedTuple):
    """A number of the run that is the element of an input."""

    number: Integer
    slot: Integer
    position: Integer


_Record = TypeVar("_Record", Limit, Result, Element)


class Arguments(NamedTuple):
    """The tables hold the records above, and `sizes` holds addresses."""

    counter: Offsets  # the first round to do, and afterwards the first that was not done
    stop: Offsets
    guards: Offsets
    table: Handle
    number_count: Integer
    limits: Offsets
    limit_count: Integer
    results: Offsets
    result_count: Integer
    state_count: Integer
    state_slot: Integer
    sizes: Offsets  # of the results' shapes, in the round to come
    shapes: Offsets  # those of the latest round
    size_count: Integer
    state_size_count: Integer
    elements: Offsets
    element_count: Integer


def rounds(k: Kernel) -> None:
    args = k.record(Arguments, np.int64)
    first, table = args.counter[0], args.table
    numbers = args.guards + binding.FIRST_NUMBER
    for counter in k.range(first, args.stop[0]):
        done = counter - first
        _bind(k, args)
        _check_room(k, args, done)
        _require(k, run_alone(k, table))
        _keep_results(k, args, done)
        args.counter[0] = counter + 1
        for i in k.range(args.state_size_count):
            numbers[i] = args.shapes[i]
        for i in k.range(args.element_count):
            element = _nth(Element, args.elements, i)
            source = Pointer.at(table.bases[element.slot], np.int64)
            numbers[element.number] = source[element.position]
        _require(k, Pointer.at(table.bases[args.state_slot], bool)[0])


def _nth(kind: type[_Record], table: Pointer, index: Value) -> _Record:
    count = len(kind._fields)
    return kind(*(table[index * count + field] for field in range(count)))


def _require(k: Kernel, condition: Value) -> None:
    with k.when(~condition):
        k.leave()


def _bind(k: Kernel, args: Arguments) -> None:
    registers = args.table.registers
    _require(k, binding.passes(k, args.guards))
    for i in k.range(binding.FIRST_NUMBER, binding.FIRST_NUMBER + args.number_count):
        registers[i] = args.guards[i]
    _require(k, binding.passes(k, registers))
    for i in k.range(args.limit_count):
        limit = _nth(Limit, args.limits, i)
        _require(k, registers[limit.register] <= limit.most)


def _size(args: Arguments, index: Value) -> Value:
    return Pointer.at(args.sizes[index], np.int64)[0]


def _bytes(k: Kernel, args: Arguments, result: Result) -> Value:
    total = k.variable(result.itemsize)
    for i in k.range(result.first_size, result.first_size + result.rank):
        total.value *= _size(args, i)
    return total.value


def _check_room(k: Kernel, args: Arguments, done: Value) -> None:
    for i in k.range(args.result_count):
        copies = where(i < args.state_count, 1, done + 1)
        _require(k, copies * _bytes(k, args, _nth(Result, args.results, i)) <= ROOM)
    for i in k.range(args.state_size_count, args.size_count):  # the rows of a stack are alike
        _require(k, (done == 0) | (_size(args, i) == args.shapes[i]))


def _keep_results(k: Kernel, args: Arguments, done: Value) -> None:
    """A result may be any input, so the state moves only once all are copied."""
    bases, turn = args.table.bases, done % 2 * ROOM
    for i in k.range(args.result_count):
        result = _nth(Result, args.results, i)
        size = _bytes(k, args, result)
        target = result.store + where(i < args.state_count, turn, done * size)
        _copy(k, Pointer.at(target, np.uint8), Pointer.at(bases[result.slot], np.uint8), size)
    for i in k.range(args.state_count):
        bases[args.state_slot + i] = _nth(Result, args.results, i).store + turn
    for i in k.range(args.size_count):
        args.shapes[i] = _size(args, i)


def _copy(k: Kernel, target: Pointer, source: Pointer, size: Value) -> None:
    lanes = cpu.vector_bytes()
    whole = size - size % lanes
    for at in k.range(0, whole, lanes):
        (target + at).store((source + at).load(lanes))
    for at in k.range(whole, size):
        target[at] = source[at]
