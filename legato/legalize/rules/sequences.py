"""Sequences of a known length, and optionals that are known to be full or empty.

An op that reads a sequence finds its tensors by looking at the nodes that made it. An op that
makes one becomes a SequenceConstruct, which has no rule and is dropped once nothing reads it.
"""

from collections.abc import Callable, Sequence

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Node, Tensor, dims
from legato.ir.control import Body
from legato.ir.dims import axis_index
from legato.legalize.registry import lowering
from legato.legalize.rules.movement import split


def _maker(value: Tensor) -> Node | None:
    """The node that made a value, behind any that only pass it on."""
    node = value.node
    while node and node.inputs and node.op in ("Identity", "Optional", "OptionalGetElement"):
        node = node.inputs[0].node
    return node


def elements(g: Builder, sequence: Tensor) -> list[Tensor]:
    edits, node = [], _maker(sequence)
    while node and node.op in _EDITS:
        edits.append(node)
        node = _maker(node.inputs[0])
    if node is None or node.op not in ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        name = sequence.name or "an operand"
        raise UnsupportedError(f"the length of the sequence '{name}' is only known at run time")
    is_split = node.op == "SplitToSequence"
    items = _pieces(g, *node.inputs, **node.attrs) if is_split else list(node.inputs)
    for edit in reversed(edits):
        items = _EDITS[edit.op](items, *edit.inputs[1:])
    return items


def construct(g: Builder, items: Sequence[Tensor]) -> Tensor:
    return g.op("SequenceConstruct" if items else "SequenceEmpty", *items)


def _pieces(
    g: Builder, x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if sizes is not None and sizes.rank:
        return split(g, x, sizes, axis=axis, outputs=int(sizes.size))
    total, step = int(x.shape[axis_index(axis, x.rank)]), 1 if sizes is None else sizes.item()
    if step < 1:
        raise ModelError(f"cannot split into parts of {step}")
    parts = [g.narrow(x, axis, i, min(step, total - i)) for i in range(0, total, step)]
    return parts if keepdims or step != 1 else [g.squeeze(part, axis) for part in parts]


def _index(items: list[Tensor], position: Tensor, past_end: bool = False) -> int:
    index = position.item()
    if not -len(items) <= index < len(items) + past_end:
        raise ModelError(f"position {index} is out of range for a sequence of {len(items)}")
    return index + len(items) if index < 0 else index


def _inserted(items: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = len(items) if position is None else _index(items, position, past_end=True)
    return [*items[:index], x, *items[index:]]


def _erased(items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    if not items:
        raise ModelError("there is nothing to erase from an empty sequence")
    index = len(items) - 1 if position is None else _index(items, position)
    return items[:index] + items[index + 1 :]


_EDITS: dict[str, Callable[..., list[Tensor]]] = {
    "SequenceInsert": _inserted,
    "SequenceErase": _erased,
}


@lowering("SplitToSequence")
def split_to_sequence(g: Builder, x: Tensor, sizes: Tensor | None = None, **attrs: int) -> Tensor:
    return construct(g, _pieces(g, x, sizes, **attrs))


@lowering("SequenceInsert")
def insert(g: Builder, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    return construct(g, _inserted(elements(g, sequence), x, position))


@lowering("SequenceErase")
def erase(g: Builder, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    return construct(g, _erased(elements(g, sequence), position))


@lowering("SequenceAt")
def at(g: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    items = elements(g, sequence)
    if position.value is None and len({x.shape for x in items}) == 1:
        return g.gather(g.stack(items, 0), position.reshape())
    return items[_index(items, position)]


@lowering("SequenceLength")
def length(g: Builder, sequence: Tensor) -> Tensor:
    return g.size(len(elements(g, sequence)))


@lowering("ConcatFromSequence")
def concatenate(g: Builder, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    if not (items := elements(g, sequence)):
        raise ModelError("an empty sequence cannot be joined")
    return (g.stack if new_axis else g.concat)(items, axis)


@lowering("SequenceMap")
def map_(g: Builder, first: Tensor, *others: Tensor, body: Body, outputs: int) -> list[Tensor]:
    columns = [items := elements(g, first)]
    columns += [elements(g, x) if x.known_dtype is None else [x] * len(items) for x in others]
    for column in columns:
        dims.same(len(items), len(column), "the lengths of the sequences")
    rows = [body(*row) for row in zip(*columns)]
    return [construct(g, [row[i] for row in rows]) for i in range(outputs)]


def _content(optional: Tensor | None) -> Tensor | None:
    """What an optional holds. A tensor holds itself."""
    if optional is None or optional.known_dtype is not None:
        return optional
    if node := optional.made_by("Identity"):
        return _content(node.inputs[0])
    if node := optional.made_by("Optional"):
        return node.input(0)
    if optional.node and "Sequence" in optional.node.op:
        return optional
    raise UnsupportedError(f"only the run tells what the optional '{optional.name}' holds")


@lowering("OptionalHasElement")
def has_element(g: Builder, optional: Tensor | None = None) -> Tensor:
    return g.const(_content(optional) is not None)


@lowering("OptionalGetElement")
def get_element(g: Builder, optional: Tensor) -> Tensor:
    if (content := _content(optional)) is None:
        raise ModelError("the optional is empty")
    return content
