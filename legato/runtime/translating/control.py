"""Loop and If within a table. Their bodies' tasks lie between turns:

Loop:  state = initial                  If:  unless the condition holds, jump to B
    A: count, or jump to END                 the first branch; results = its outputs
       the body; state = its outputs         jump to END
       jump to A                          B: the second branch; results = its outputs
  END:                                  END:
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from legato.ir import Graph, Node, Tensor, dtypes
from legato.runtime.codegen import Call, kernel
from legato.runtime.encodings import WEIGHT
from legato.runtime.kernels import jumps
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import ALONE, Access, Rounds, Turn
from legato.runtime.planning.updates import write_in_place
from legato.runtime.planning.views import Buffer, View
from legato.runtime.planning.worklist import Worklist
from legato.runtime.sizes import Size, typical
from legato.runtime.translating.translator import Translator, translation

_ROUND_COST = 2**10  # the work that any round amounts to


@translation("Loop")
def loop(outer: Translator, node: Node) -> Sequence[Formula]:
    work, body = outer.work, node.attrs["body"]
    count = _scalar(outer, node.input(0), dtypes.INT64, np.iinfo(np.int64).max)
    counter = work.copy(formulas.constant(-1, dtypes.INT64, ()))
    going = work.copy(formulas.load(_scalar(outer, node.input(1), dtypes.BOOL, True)))
    state = [work.copy(outer[x]) for x in node.inputs[2:]]
    inner = _within(outer, body, dict(zip(body.inputs, (counter, going, *state))))
    rows = [output.tensor for output in body.outputs[1 + len(state) :]]
    stacked = zip(node.outputs[len(state) :], rows)
    stacks = {y: (View.new(y.dtype, y.shape), row) for y, row in stacked if y is not None}

    start, end = object(), object()
    opened = [stack.buffer for stack, _ in stacks.values()]
    _turn(work, jumps.next_round, [counter, count, going], label=start, target=end, opened=opened)
    first = len(work.tasks) - 1
    with work.repeatedly():
        results = _translate(inner, body)
        for stack, row in stacks.values():
            _append(work, stack, counter, inner[row])
        updates = [(work.move(results[0], lambda view: view.reshape(())), going)]
        updates += zip(results[1:], state)
        write_in_place(work, [(new, old) for new, old in updates if not _is_load_of(new, old)])

    if _is_load_of(*updates[0]) and (known := _known_count(node)) is not None:
        work.tasks[first] = replace(work.tasks[first], rounds=Rounds(known, counter.buffer))  # type: ignore[call-arg]
    tasks = work.tasks[first:]
    cost = _ROUND_COST + sum(typical(task.work) for task in tasks)
    carried = {x.buffer for x in (counter, going, *state)}
    made = {x for task in tasks for x in task.written} - carried
    lasting = [x.buffer for task in tasks for x in task.reads if x.buffer not in made]
    lasting += [*opened, *(view.buffer for view in state)]
    _turn(work, jumps.jump, [], target=start, cost=cost, kept=lasting)
    _turn(work, None, [], label=end)
    whole = [None if y is None else formulas.load(stacks[y][0]) for y in node.outputs[len(state) :]]
    return [*map(formulas.load, state), *whole]  # type: ignore[list-item]


@translation("If")
def branch(outer: Translator, node: Node) -> Sequence[Formula]:
    work, condition = outer.work, _scalar(outer, node.inputs[0], dtypes.BOOL, True)
    bodies = [node.attrs[name] for name in ("then_branch", "else_branch")]
    inner = [_within(outer, body, {}) for body in bodies]
    results = [None if y is None else View.new(y.dtype, y.shape) for y in node.outputs]

    def add(index: int) -> None:
        with work.conditionally():
            for formula, result in zip(_translate(inner[index], bodies[index]), results):
                if result is not None:
                    work.write(formula, result)

    second, end = object(), object()
    opened = [result.buffer for result in results if result is not None]
    _turn(work, jumps.jump_unless, [condition], target=second, opened=opened)
    add(0)
    _turn(work, jumps.jump, [], target=end)
    _turn(work, None, [], label=second)
    add(1)
    _turn(work, None, [], label=end)
    return [result and formulas.load(result) for result in results]  # type: ignore[misc]


def _known_count(node: Node) -> Size | None:
    """The rounds of a Loop whose body keeps its condition, if the sizes decide them."""
    count, condition = node.input(0), node.input(1)
    starts = condition is None or (condition.is_constant and condition.item())
    return count.dims()[0] if starts and count is not None and count.is_known else None


def _scalar(outer: Translator, x: Tensor | None, dtype: dtypes.DType, default: Any) -> View:
    formula = formulas.constant(default, dtype, ()) if x is None else outer[x].astype(dtype)
    return outer.work.store(formula).reshape(())


def _within(outer: Translator, body: Graph, inputs: dict[Tensor, View]) -> Translator:
    """What a body takes from outside is computed before it, and once."""
    computed = (x for x in body.captures() if not x.is_constant and not x.made_by(WEIGHT))
    captured = {x: outer.stored(x) for x in computed}
    return Translator(outer.work, captured | inputs)


def _translate(inner: Translator, body: Graph) -> list[Formula]:
    origin, results = inner.work.origin, [output.tensor for output in body.outputs]
    inner.translate(body.nodes, {}, results)
    inner.work.origin = origin
    for y, count in Counter(results).items():
        if count > 1:
            inner.stored(y)
    return [inner[y] for y in results]


def _append(work: Worklist, stack: View, counter: View, row: Formula) -> None:
    if 0 not in stack.shape:
        shape = (1, *stack.shape[1:])
        index, code = formulas.load(counter.expand(shape)), work.error("it ran past its count")
        work.scatter(None, stack, 0, index, work.expand(row, shape), code)


def _is_load_of(formula: Formula, view: View) -> bool:
    return formula.op == "Load" and formula.view == view


def _turn(
    work: Worklist,
    write: Callable[..., None] | None,
    operands: Sequence[View],
    kept: Sequence[Buffer] = (),
    **fields: Any,
) -> None:
    """The buffers that are `kept` live at least until here."""
    calls = [Call(kernel(write), [view.place for view in operands])] if write else []
    read = dict.fromkeys([*(view.buffer for view in operands), *kept])
    turn = Turn(
        kind="turn", origin=work.origin, reads=list(map(Access, read)), bands=1, work=0,
        write=Access(Buffer(dtypes.BOOL, 0)), calls=lambda _: calls, sharing=ALONE, **fields,
    )  # fmt: skip
    work.add(turn)
