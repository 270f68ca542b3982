"""Sequences, and optionals that are known to be full or empty.

An op that reads a sequence finds its tensors by looking at the nodes that made it. An op that
makes one becomes a SequenceConstruct, which has no rule and is dropped once nothing reads it.
Those whose length only the run tells are in `lists.py`.
"""

import functools
from collections.abc import Callable, Sequence

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Node, Tensor, dims, dtypes
from legato.ir.control import Body, maker
from legato.ir.dims import axis_index
from legato.lowerings.registry import lowering
from legato.lowerings.rules.control import lists
from legato.lowerings.rules.movement import split


def _history(sequence: Tensor) -> tuple[Node | None, list[Node]]:
    """The node that began a sequence, and those that edited it, in order."""
    edits, node = [], maker(sequence)
    while node and node.op in _EDITS:
        edits.append(node)
        node = maker(node.inputs[0])
    return node, edits[::-1]


def _dynamic(g: Builder, sequence: Tensor) -> lists.Dynamic | None:
    first, edits = _history(sequence)
    if first is None or (items := lists.held_by(g, first)) is None:
        return None
    for edit in edits:
        if edit.op != "SequenceInsert" or edit.input(2) is not None:
            raise UnsupportedError("a list whose length only the run tells can only be appended to")
        items = _appended(g, items, edit.inputs[1])
    return items


def _appended(g: Builder, items: lists.Dynamic, x: Tensor) -> lists.RowList | lists.PackedList:
    if isinstance(items, lists.RowList) and items.stack.shape[1:] == x.known_shape:
        return lists.RowList(g, g.concat([items.stack, g.unsqueeze(x, 0)], 0))
    return items.packed().appended(x)


def known_length(g: Builder, sequence: Tensor) -> int | None:
    return None if _dynamic(g, sequence) else len(elements(g, sequence))


def packed(g: Builder, sequence: Tensor) -> lists.PackedList:
    if dynamic := _dynamic(g, sequence):
        return dynamic.packed()
    items, first = elements(g, sequence), _history(sequence)[0]
    named = dtypes.from_onnx(first.attrs.get("dtype", 1) if first else 1)
    empty = lists.PackedList.empty(g, items[0].dtype if items else named)
    return functools.reduce(lists.PackedList.appended, items, empty)


def elements(g: Builder, sequence: Tensor) -> list[Tensor]:
    node, edits = _history(sequence)
    if node is None or node.op not in ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"):
        name = sequence.name or "an operand"
        raise UnsupportedError(f"the length of the sequence '{name}' is only known at run time")
    is_split = node.op == "SplitToSequence"
    items = _pieces(g, *node.inputs, **node.attrs) if is_split else list(node.inputs)
    for edit in edits:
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
    if position is None and (dynamic := _dynamic(g, sequence)):
        return _appended(g, dynamic, x).marked()
    return construct(g, _inserted(elements(g, sequence), x, position))


@lowering("SequenceErase")
def erase(g: Builder, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    return construct(g, _erased(elements(g, sequence), position))


@lowering("SequenceAt")
def at(g: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    if dynamic := _dynamic(g, sequence):
        return dynamic.at(position)
    items = elements(g, sequence)
    if position.value is None and len({x.shape for x in items}) == 1:
        return g.gather(g.stack(items, 0), position.reshape())
    if position.value is None and len({x.rank for x in items}) == 1:
        return packed(g, sequence).at(position)
    return items[_index(items, position)]


@lowering("SequenceLength")
def length(g: Builder, sequence: Tensor) -> Tensor:
    if dynamic := _dynamic(g, sequence):
        return dynamic.length()
    return g.size(len(elements(g, sequence)))


@lowering("ConcatFromSequence")
def concatenate(g: Builder, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    if dynamic := _dynamic(g, sequence):
        return dynamic.joined(axis, new_axis)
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


@lowering(lists.ROWS)
def rows(g: Builder, stack: Tensor) -> Tensor | None:
    """For a list that is an output."""
    is_sayable = not g.refuses(g.draft("SplitToSequence", 1, stack, keepdims=0))
    return g.op("SplitToSequence", stack, keepdims=0) if is_sayable else None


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
