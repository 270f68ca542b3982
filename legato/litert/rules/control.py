"""If and Loop. Their subgraphs read outer tensors freely; the file lists those as operands."""

from collections.abc import Callable, Sequence

from legato.errors import UnsupportedError
from legato.ir import Dim, Graph, Output, Tensor, dims
from legato.ir.control import Body, trace_subgraphs
from legato.ir.dtypes import INT32
from legato.litert.table import translates
from legato.litert.translator import Translator


def _continued(
    g: Translator,
    graph: Graph,
    inputs: Sequence[Tensor],
    finish: Callable[..., Sequence[Tensor]],
    is_loop: bool = False,
) -> Graph:
    """A traced subgraph with more inputs, and with what `finish` emits after its nodes."""
    with g.scope() as scope:
        formal = [*graph.inputs, *(Tensor(x.dtype, x.shape) for x in inputs)]
        for x in formal:
            g._own(x)
        for node in graph.nodes:
            g.attach(node)
        results = finish(*formal[len(graph.inputs) :])
        outputs = [Output(None, y) for y in g.distinct(results, formal if is_loop else ())]
    return Graph(formal, outputs, scope.nodes).pruned()


def _results(graph: Graph) -> list[Tensor]:
    return [y.tensor for y in graph.outputs]


@translates("If")
def branch(g: Translator, condition: Tensor, *, outputs: int, **bodies: Body) -> list[Tensor]:
    node = g.draft("If", outputs, condition, **bodies)
    trace_subgraphs(g, node)
    then, otherwise = (
        _continued(g, graph, [], lambda graph=graph: _results(graph)[:outputs])
        for graph in (node.attrs["then_branch"], node.attrs["else_branch"])
    )
    return g.builtins(
        "IF", [condition], node.outputs, thenSubgraphIndex=then, elseSubgraphIndex=otherwise
    )


class _Buffer:
    """A scan output whose shape is known before the loop. Each step writes its row."""

    def __init__(self, g: Translator, stack: Tensor) -> None:
        self.g, self.length = g, stack.shape[0]
        rows = dims.maximum(self.length, 1)  # the body is prepared even if it never runs
        self.types = self.start = [g.full((rows, *stack.shape[1:]), 0, stack.dtype)]

    def add(self, step: Tensor, row: Tensor, stack: Tensor) -> list[Tensor]:
        g = self.g
        corner = [step.astype(INT32), *[g.int32(0)] * row.rank]
        place = g.builtin("PACK", *corner, shape=[stack.rank], valuesCount=stack.rank, axis=0)
        return [g.builtin("DYNAMIC_UPDATE_SLICE", stack, g.unsqueeze(row, 0), place)]

    def result(self, steps: Tensor, stack: Tensor) -> Tensor:
        is_full = stack.shape[0] == self.length
        return stack if is_full else self.g.narrow(stack, 0, 0, self.length)


class _Chain:
    """Any other scan output. It grows as a vector, and the shape of a row goes along."""

    def __init__(self, g: Translator, stack: Tensor) -> None:
        self.g, self.shape = g, stack.shape
        row: list[Dim] = [1, *(n if g.can_compute(n) else 0 for n in stack.shape[1:])]
        # An empty tensor has no memory, which WHILE cannot copy, so the vector starts with a 0.
        self.start = [g.const([0], stack.dtype), g.lengths(row)]
        self.types = [Tensor(stack.dtype, [dims.unknown()]), self.start[1]]

    def add(self, step: Tensor, row: Tensor, elements: Tensor, _: Tensor) -> list[Tensor]:
        return [self.g.concat([elements, row.ravel()]), self.g.lengths([1, *row.shape])]

    def result(self, steps: Tensor, elements: Tensor, row: Tensor) -> Tensor:
        g = self.g
        sizes = g.concat([g.unsqueeze(steps.astype(INT32), 0), row[1:]])
        return g.builtin("RESHAPE", elements[1:], sizes, shape=self.shape)


@translates("Loop")
def loop(
    g: Translator,
    count: Tensor | None = None,
    going: Tensor | None = None,
    *initial: Tensor,
    outputs: int,
    body: Body,
) -> list[Tensor]:
    """The state of WHILE is the step's number, the condition, the carried values and the stacks."""

    def counted(step: Tensor, *state: Tensor) -> Sequence[Tensor]:
        g.counters.add(step)
        return body(step, *state)

    node = g.draft("Loop", outputs, count, going, *initial, body=counted)
    node.inputs = (count, going, *initial)  # type: ignore[arg-type]
    trace_subgraphs(g, node)
    (count, going), graph = node.inputs[:2], node.attrs["body"]
    flags = (x for x in (going, graph.outputs[0].tensor) if x not in (None, graph.inputs[1]))
    may_stop = not all(x.value is not None and x.item() for x in flags)
    if count is None and not may_stop:
        raise UnsupportedError("it never ends")
    stacks = [
        (_Buffer if all(map(g.can_compute, y.shape)) else _Chain)(g, y)
        for y in node.outputs[len(initial) :]
    ]
    step, first_stack = graph.inputs[0], 2 + len(initial)

    def by_stack(parts: Sequence[Tensor]) -> list[list[Tensor]]:
        rest = iter(parts)
        return [[next(rest) for _ in stack.start] for stack in stacks]

    def finish(*parts: Tensor) -> list[Tensor]:
        flag, *results = _results(graph)
        rows = zip(stacks, results[len(initial) :], by_stack(parts))
        grown = [x for stack, row, own in rows for x in stack.add(step, row, *own)]
        return [step + 1, flag, *results[: len(initial)], *grown]

    def goes_on(step: Tensor, flag: Tensor, *_: Tensor) -> list[Tensor]:
        tests = [*([] if count is None else [step < count]), *([flag] if may_stop else [])]
        return g.distinct([tests[0] & tests[1] if len(tests) > 1 else tests[0]])

    whole = _continued(g, graph, [x for stack in stacks for x in stack.types], finish, True)
    start = [g.size(0), g.const(True) if going is None else going, *initial]
    start += (x for stack in stacks for x in stack.start)
    subgraphs = {"condSubgraphIndex": g.trace(goes_on, whole.inputs), "bodySubgraphIndex": whole}
    types = [*whole.inputs[:2], *node.outputs[: len(initial)], *whole.inputs[first_stack:]]
    state = g.builtins("WHILE", start, types, **subgraphs)
    ends = zip(stacks, by_stack(state[first_stack:]))
    return [*state[2:first_stack], *(stack.result(state[0], *own) for stack, own in ends)]
