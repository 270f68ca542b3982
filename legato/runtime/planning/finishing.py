"""Drops each loop that the kernel before it can do in registers.

`kernels/finish.py` and `kernels/requantize.py` say what that is.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from legato.ir import DType
from legato.ir.dtypes import FLOAT32, INT32
from legato.runtime.kernels import finish, requantize
from legato.runtime.kernels.dots import LEFT_BYTES
from legato.runtime.planning.loops import Loop, LoopTask
from legato.runtime.planning.tasks import Task, Turn
from legato.runtime.planning.views import Buffer, Level, View, axis_of, coalesced
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import divides

_FARTHEST = 16  # tasks between the two
_BOUNDS = {"Relu": np.maximum, "Max.number": np.maximum, "Min.number": np.minimum}
_CLIP = f"(({'|'.join(_BOUNDS)}) )*"


def with_finishes(work: Worklist) -> list[Task]:
    uses = Counter(buffer for task in work.tasks for buffer in _touched(task))
    tasks: list[Task] = []
    for task in work.tasks:
        if isinstance(task, LoopTask) and (index := _maker(tasks, task)) is not None:
            is_only_reader = uses[tasks[index].write.buffer] == 2
            if is_only_reader and (merged := _merged(work, tasks[index], task.loop)):
                tasks[index] = merged
                continue
        tasks.append(task)
    return tasks


def _touched(task: Task) -> list[Buffer]:
    return [*(x.buffer for x in task.reads), *task.written]


def _maker(tasks: Sequence[Task], loop: LoopTask) -> int | None:
    """The task that makes the loop's operand, if that could as well write the loop's result."""
    if loop.kind == "softmax":  # whose formula is only its operand
        return None
    read = {x.buffer for x in loop.reads}
    for index in range(len(tasks))[: -_FARTHEST - 1 : -1]:
        task = tasks[index]
        if isinstance(task, Turn) or loop.write.buffer in _touched(task):
            return None
        if task.write.buffer in read:
            return index if task.finisher and task.write.buffer.slot is None else None
    return None


def _merged(work: Worklist, task: Task, loop: Loop) -> Task | None:
    assert task.finisher
    sums, columns, recipe = task.write.buffer, task.finisher.columns, loop.recipe
    source = [view.buffer for view in recipe.views].index(sums) + 1
    *outer, inner = loop.levels
    is_in_order = axis_of(loop.levels, source) == ((sums.size, 1),)
    is_plain = not loop.combine and not loop.scatters and loop.places[source].offset == 0
    if not (is_in_order and is_plain and inner.strides[0] == 1 and divides(columns, inner.size)):
        return None
    if (steps := _steps(loop, source, columns)) is None:
        return None
    outer.append(Level(inner.size // columns, (columns,)))
    rows = axis_of(outer, 0)
    target = View(loop.target.buffer, loop.target.offset, (rows, coalesced([(columns, 1)])))
    ops, constants = tuple(op for op, _ in steps), [constant for _, constant in steps]
    chain, make = _CHAINS[sums.dtype]
    if not re.fullmatch(chain, "".join(f"{op} " for op in ops)):
        return None
    table = work.shared(make, ops, columns, *constants)
    return None if table is None else task.finisher.task(target, View.of(table))


def _steps(loop: Loop, source: int, columns: int) -> list[tuple[str, Any]] | None:
    """The formula as a chain of ops from the sums, each with a constant.

    An op's name is followed by its dtype, unless that is float32.
    """
    instructions = loop.recipe.instructions
    steps: list[tuple[str, Any]] = []
    at = instructions[loop.recipe.result]
    while at.args:
        args = [instructions[arg] for arg in at.args]
        if at.op in ("Add", "Mul") and args[0].op == "Load" and args[0].source != source:
            args.reverse()
        constant = np.zeros((), FLOAT32) if len(args) == 1 else None
        if len(args) == 2 and args[1].op == "Load":
            constant = _by_column(loop, args[1].source, columns)
        if constant is None or (at.op in _BOUNDS and constant.size != 1):
            return None
        steps.insert(0, (at.op if at.dtype == FLOAT32.name else f"{at.op}:{at.dtype}", constant))
        at = args[0]
    return steps if (at.op, at.source) == ("Load", source) else None


def _by_column(loop: Loop, source: int, columns: int) -> np.ndarray | None:
    """An operand that is one moderate number, or one for each column."""
    place, (*outer, inner) = loop.places[source], loop.levels
    array = place.buffer.array
    if array is None or place.offset != 0 or any(level.strides[source] != 0 for level in outer):
        return None
    is_vector = (inner.size, inner.strides[source], array.size) == (columns, 1, columns)
    if not (array.size == 1 or (is_vector and array.flags.c_contiguous)):
        return None
    return array if (np.abs(array) < 2.0**32).all() else None


def _finish_table(ops: tuple[str, ...], columns: int, *constants: np.ndarray) -> np.ndarray:
    scales, shifts, bounds = np.ones(columns), np.full(columns, -0.0), np.array([-np.inf, np.inf])
    for op, constant in zip(ops, (each.ravel() for each in constants)):
        if op == "Add":
            shifts += constant
        elif op == "Mul":
            scales, shifts = scales * constant, shifts * constant
        else:
            bounds = _BOUNDS[op](bounds, constant)
    return finish.table(scales, shifts, *bounds)


def _requantize_table(
    ops: tuple[str, ...], columns: int, *constants: np.ndarray
) -> np.ndarray | None:
    """None if the constants are not those of a quantizer."""
    offsets, scales, shifts = np.zeros(columns, np.int64), np.ones(columns), np.zeros(columns)
    zero, bounds, rounding = np.zeros(1), np.array([-np.inf, np.inf]), ops.index("Round")
    for index, (op, constant) in enumerate(zip(ops, (each.ravel() for each in constants))):
        if index > rounding and (constant.size != 1 or constant % 1 != 0):
            return None
        if op.endswith(":int32"):
            offsets = offsets + constant if op.startswith("Add") else offsets - constant
        elif op == "Mul":
            scales = scales * constant
        elif op == "Add" and index < rounding:
            shifts = shifts + constant
        elif op == "Add":
            zero, bounds = constant, bounds + constant
        elif op in _BOUNDS:
            bounds = _BOUNDS[op](bounds, np.rint(constant))
    limits, levels = np.iinfo(LEFT_BYTES), np.concatenate([zero, bounds])
    fits_int32 = (np.abs(scales) + np.abs(shifts) / 2.0**31 < 0.99).all()  # with room to round
    if not (fits_int32 and limits.min <= levels.min() and levels.max() <= limits.max):
        return None
    return requantize.table(offsets, scales, shifts, *levels.astype(int))


# By the dtype of the sums: a pattern of the ops that may follow, and what makes their table.
_CHAINS: dict[DType, tuple[str, Callable[..., np.ndarray | None]]] = {
    FLOAT32: (f"(Add |Mul )*{_CLIP}", _finish_table),
    INT32: (
        f"((Add|Sub):int32 )*Cast (Mul )?(Add )?{_CLIP}Round (Add )?{_CLIP}Cast:{LEFT_BYTES} ",
        _requantize_table,
    ),
}
