"""A Loop or an If through which lists pass, as one that passes tensors."""

from collections.abc import Sequence

from legato.errors import UnsupportedError
from legato.ir import Builder, Graph, Node, Tensor, dims, users
from legato.ir.control import Body, Subgraph, is_list, passes_lists
from legato.lowerings.registry import lowering
from legato.lowerings.rules.control import sequences
from legato.lowerings.rules.control.lists import ROWS, PackedList

Results = Sequence[Tensor | None]


def _flattened(g: Builder, values: Sequence[Tensor], ranks: dict[int, int | None]) -> list[Tensor]:
    """Those at the positions in `ranks` are packed, and their ranks are noted there."""
    tensors = []
    for index, x in enumerate(values):
        if index not in ranks:
            tensors.append(x)
            continue
        items = sequences.packed(g, x)
        if None not in (ranks[index], items.rank) and ranks[index] != items.rank:
            raise UnsupportedError("the items of a list that grows in the run must have one rank")
        ranks[index] = ranks[index] if items.rank is None else items.rank
        tensors += items.tensors()
    return tensors


def _rebuilt(g: Builder, tensors: Sequence[Tensor], ranks: dict[int, int | None]) -> list[Tensor]:
    rest, values = iter(tensors), list[Tensor]()
    for x in rest:
        is_packed = len(values) in ranks
        values.append(PackedList(g, x, next(rest), ranks[len(values)]).marked() if is_packed else x)
    return values


@lowering("If")
def if_(g: Builder, condition: Tensor, **bodies: Body) -> Results | None:
    """Lists that have one known length in both branches stay lists of known length."""
    if not passes_lists(g.draft("If", 0, condition, **bodies)):
        return None
    branches = bodies["then_branch"], bodies["else_branch"]
    with g.scope():
        pairs = list(zip(*(branch() for branch in branches)))
        lengths = {
            index: {sequences.known_length(g, y) for y in pair}
            for index, pair in enumerate(pairs)
            if is_list(pair[0])
        }
    counts = {i: n for i, (n, *others) in lengths.items() if n and not others}
    ranks: dict[int, int | None] = dict.fromkeys(i for i in lengths if i not in counts)

    def flat(branch: Body) -> list[Tensor]:
        results = branch()
        items = [x for index in counts for x in sequences.elements(g, results[index])]
        kept = [g.const(0) if index in counts else y for index, y in enumerate(results)]
        return _flattened(g, kept, ranks) + items

    count = len(pairs) + len(ranks)
    results = g.cond(
        condition, count + sum(counts.values()),
        lambda: flat(branches[0]), lambda: flat(branches[1]),
    )  # fmt: skip
    values, items = _rebuilt(g, results[:count], ranks), iter(results[count:])
    for index, length in counts.items():
        values[index] = sequences.construct(g, [next(items) for _ in range(length)])
    return values


@lowering("Loop")
def loop(g: Builder, *inputs: Tensor, body: Body, outputs: int) -> Results | None:
    node, initial = g.draft("Loop", outputs, *inputs, body=body), inputs[2:]
    if not passes_lists(node):
        return None
    lists = [index for index, x in enumerate(initial) if is_list(x)]
    if isinstance(body, Subgraph) and all(_appends_once(body.graph, index) for index in lists):
        with g.scope():
            stacks = _stacks(g, node, lists)[1]
        if all(_has_equal_rows(g, stacks[i], sequences.known_length(g, initial[i])) for i in lists):
            with g.scope():
                fits = all(_fits(g, initial[i], stacks[i]) for i in lists)
            if fits:
                return _stacked(g, node, lists)
    ranks: dict[int, int | None] = dict.fromkeys(lists)
    start = _flattened(g, initial, ranks)

    def step(i: Tensor, going: Tensor, *state: Tensor) -> list[Tensor]:
        going, *results = body(i, going, *_rebuilt(g, state, ranks))
        return [going, *_flattened(g, results, ranks)]

    count = len(node.outputs) + len(lists)
    return _rebuilt(g, g.ops("Loop", count, node.input(0), node.input(1), *start, body=step), ranks)


def _appends_once(body: Graph, index: int) -> bool:
    """Whether all that a step does with a list is to put one tensor at its end."""
    before, after = body.inputs[2 + index], body.outputs[1 + index].tensor
    insert, readers = after.node, users(body.nodes)
    if insert is None or insert.op != "SequenceInsert" or insert.input(2) is not None:
        return False
    leaving = [y.tensor for y in body.outputs if y.tensor in (before, after)]
    return readers[before] == [insert] and not readers[after] and leaving == [after]


def _stacks(g: Builder, node: Node, lists: list[int]) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The Loop's other results, and for each list the stack of what was appended."""
    initial = node.inputs[2:]
    others = [index for index in range(len(initial)) if index not in lists]

    def step(i: Tensor, going: Tensor, *state: Tensor) -> list[Tensor]:
        given = dict(zip(others, state))
        values = [given.get(index, g.op("SequenceEmpty")) for index in range(len(initial))]
        going, *results = node.attrs["body"](i, going, *values)
        rows = [sequences.elements(g, results[index])[0] for index in lists]
        return [going, *(y for index, y in enumerate(results) if index not in lists), *rows]

    count = len(node.attrs["body"].graph.outputs) - 1
    start = (initial[index] for index in others)
    results = g.ops("Loop", count, node.input(0), node.input(1), *start, body=step)
    return results[: -len(lists)], dict(zip(lists, results[-len(lists) :]))


def _has_equal_rows(g: Builder, stack: Tensor, earlier: int | None) -> bool:
    """Whether their sizes are known outside the Loop."""
    shape = stack.known_shape
    return earlier is not None and shape is not None and all(map(g.can_compute, shape[1:]))


def _fits(g: Builder, earlier: Tensor, stack: Tensor) -> bool:
    return all(x.known_shape == stack.shape[1:] for x in sequences.elements(g, earlier))


def _stacked(g: Builder, node: Node, lists: list[int]) -> Results:
    results, stacks = _stacks(g, node, lists)
    for index, stack in stacks.items():
        if earlier := sequences.elements(g, node.inputs[2 + index]):
            rows = g.op("Reshape", stack, g.const([-1]))  # after no step, the other sizes are lost
            whole = g.concat([*(x.reshape(-1) for x in earlier), rows], 0)
            count = stack.shape[0] + len(earlier)
            stack = g.reshape(whole, dims.replaced(stack.shape, 0, count))
        results.insert(index, g.op(ROWS, stack))
    return results
