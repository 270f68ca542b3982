"""Finding the old size of a freed axis where a tracer left it, in a number or in an attribute.

Such a graph runs at any size and is wrong at all but one. The number may also be meant as it is,
which the file cannot tell, so it is refused and not mended.
"""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from legato.errors import UnsupportedError, about_node
from legato.ir import Dim, Expr, Graph, Module, Node, Tensor, Window, dims, traits

# Their results depend on the length of the axes that they work along.
_TOTALS = traits.MATRIX_PRODUCTS | frozenset(
    """ArgMax ArgMin CumSum Einsum GlobalAveragePool GlobalLpPool ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare""".split()  # noqa: SIM905
)
# They share out a whole, or give places, along the axis.
_RANGING = traits.SOFTMAXES | {"LpNormalization", "TopK"}
_LOSSES = frozenset(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"))
_ARITHMETIC = traits.ELEMENTWISE | {"Clip", "Mean", "Sum"}
_PASSING = _ARITHMETIC | traits.MOVES | traits.CASTS | {"ReduceMean"}
_SCALING = traits.VIEWS | {"Cast", "Div", "Flatten", "Mul", "Neg"}
_LINEAR = _SCALING | traits.PRODUCTS | {"Add", "Sub"}
# They are told the size of their result.
_SIZED = traits.RESIZES | {"CenterCropPad", "ConvTranspose", "GridSample", "MaxUnpool"}
_COMMON = 16  # models are full of whole numbers up to this, which have nothing to do with a size
_USUAL_DIVISORS = (1, 2, 3, 5, 6, 8, 10)  # as of means, HardSwish and attention
_MOST_MULTIPLE = 1000  # of a count or its reciprocal; beyond it, a match says little
_CUTTING = frozenset(("Gather", "Slice", "Split"))
# PyTorch's notes name an adaptive pool, or show the axis that it adds to one of one dimension.
_ADAPTIVE = re.compile(r"adaptive|pool2d\S*\(args = \(%unsqueeze", re.IGNORECASE)


def refuse_traced_size(module: Module, size: Expr, old: int) -> None:
    """Its graph is typed, and has `size` where its source had `old`."""
    graph, is_pytorchs = module.graph, module.header.producer_name == "pytorch"
    search = _Search(size, old, marks_plain_pools=is_pytorchs and module.opset >= 10)
    for node in graph.walk():
        with about_node(node.origin):
            search.visit(node)
    for y in graph.outputs:
        if (copier := search.repeats.get(y.tensor)) is not None:
            raise _traced(copier, "the number of copies").at(copier.origin)
    for padder in search.unused_paddings:
        raise _traced(padder, "the padding").at(padder.origin)


def refuse_traced_scale(graph: Graph, length: Expr, old: int) -> None:
    """A factor of the old length or its root, wherever it is, unless a fixed axis explains it."""
    computed = (x for node in graph.walk() for x in node.reads() if x.value is None)
    fixed = {n for x in computed for n in x.known_shape or ()}
    if old in fixed or old <= 2:
        return
    root = math.sqrt(old)
    numbers = [math.log(old), root] if root % 1 or old >= 4 * _COMMON else [math.log(old)]
    divisors = [root]
    if old * old not in fixed:  # of which it may be the root, as in attention
        (numbers if old > _COMMON else divisors).append(old)
    divisors = [n for n in divisors if n not in _USUAL_DIVISORS]
    for node in graph.walk():
        sizes = (n for y in node.results() for n in y.known_shape or () if isinstance(n, Expr))
        if node.op in ("Div", "Mul") and any(length.atoms <= n.atoms for n in sizes):
            with about_node(node.origin):
                _refuse_any(node, node.inputs, _with_reciprocals(numbers))
                _refuse_divisors(node, divisors)


def kept_sizes(graph: Graph, size: Expr, old: int) -> Iterator[str]:
    """The numbers that equal the old size or its reciprocal, but show no other sign of it."""
    for node in graph.walk() if old > 2 else ():
        sizes = (n for y in node.results() for n in y.known_shape or () if isinstance(n, Expr))
        is_on_axis = node.op in _ARITHMETIC and any(size.atoms <= n.atoms for n in sizes)
        if is_on_axis and (value := _first_of(node, node.inputs, [old, 1 / old])):
            yield f"{value:g} in node '{node.origin}'"


def _refuse_divisors(node: Node, divisors: list[float]) -> None:
    """A small whole number counts only if it divides, and not the sum of a few things."""
    if any(x.behind(_SCALING).made_by("ReduceSum") for x in node.inputs):
        return
    if node.op == "Div":
        _refuse_any(node, node.inputs[1:], divisors)
    else:
        _refuse_any(node, node.inputs, [1 / n for n in divisors])


def _traced(node: Node, what: str) -> UnsupportedError:
    remedy = "export the model with that axis dynamic"
    return UnsupportedError(f"{what} of this {node.op} may follow from the old size; {remedy}")


class _Search:
    def __init__(self, size: Expr, old: int, marks_plain_pools: bool) -> None:
        self.size, self.old = size, old
        self.marks_plain_pools = marks_plain_pools  # with `ceil_mode`, which adaptive ones lack
        # For what comes of a sum along the axis: the numbers of terms that it may be divided by.
        self.counts: dict[Tensor, set[int]] = defaultdict(set)
        # For what is linear in a plain sum along the axis: the length of that.
        self._sums: dict[Tensor, int] = {}
        # What has the old size from an Expand, a Tile or a Resize, and that node.
        self.repeats: dict[Tensor, Node] = {}
        # The nodes whose padding no window needs and no Slice cuts off, so far.
        self.unused_paddings: list[Node] = []
        # For what comes of such nodes: how much of each one's padding is still to spare.
        self._spare: dict[Tensor, dict[Node, int]] = defaultdict(dict)

    def _lengths(self, x: Tensor | None) -> dict[int, int]:
        """By axis, the old sizes of those that follow the freed one."""
        shape = enumerate(() if x is None else x.known_shape or ())
        return {axis: self._before(n) for axis, n in shape if self._follows(n)}

    def _follows(self, size: Dim) -> bool:
        """Unlike that of `x[:1]`, which holds the symbol too."""
        short, long = (
            dims.substituted(size, dict.fromkeys(self.size.atoms, n)) for n in (1, 2**20)
        )
        return short != long

    def _before(self, size: Dim) -> int:
        return dims.at_size(dims.substituted(size, dict.fromkeys(self.size.atoms, self.old)), 1)

    def visit(self, node: Node) -> None:
        self._follow_counts(node)
        self._follow_sums(node)
        self._follow_repeats(node)
        self._follow_paddings(node)
        if node.op == "Concat" and node.output.known_shape:
            self._check_filling(node)
        if node.op == "Loop":
            lengths = {n for x in node.reads() for n in self._lengths(x).values()}
            _refuse_numbers(node, node.inputs[:1], lengths)
        for axis, length in self._lengths(node.input(0)).items():
            if node.op in traits.WINDOWS and axis >= 2:
                self._check_window(node, axis, length)
            self._check_result(node, axis, length)
            _check_positions(node, axis, length)

    def _follow_counts(self, node: Node) -> None:
        counts = set[int]().union(*(self.counts[x] for x in node.inputs))
        _refuse_numbers(node, _operands(node), counts)
        terms = _terms(node) if node.op in _TOTALS | _LOSSES else 1
        if self._follows(terms):
            x = node.inputs[0]
            counts = {self.old, *map(self._before, (terms, x.size, dims.product(x.shape[1:])))}
            counts -= {1} - {self._before(terms)}
            for earlier in _behind(x, _SCALING):
                _refuse_numbers(earlier, _operands(earlier), counts)
        elif node.op == "ReduceSum":
            counts |= {count * self._before(terms) for count in counts}
        elif node.op in _RANGING:
            return self._start_count(node)
        elif node.op not in _PASSING:
            return
        for y in node.results():
            self.counts[y] = counts

    def _start_count(self, node: Node) -> None:
        lengths = self._lengths(node.inputs[0])
        if lengths and (axis := node.attrs.get("axis", -1) % node.inputs[0].rank) in lengths:
            self.counts[node.outputs[-1]] = {lengths[axis]} - {1, 2}

    def _follow_sums(self, node: Node) -> None:
        """A sum that is scaled by a number is most often a mean, however that was spelled."""
        count = next(filter(None, map(self._sums.get, node.inputs)), None)
        if node.op == "ReduceSum" and self._follows(terms := _terms(node)):
            count = self.old if self._before(terms) % self.old == 0 else self._before(terms)
        elif node.op in ("Div", "Mul") and count:
            numbers = [_number(x) for x in node.inputs]
            if not (number := numbers[1] or numbers[0]):
                return
            if _may_average(1 / number if node.op == "Div" else number, count):
                raise _traced(node, f"the constant {number:g}")
        elif node.op not in _LINEAR:
            return
        if count and count > 2 and not self._lengths(node.output):
            self._sums[node.output] = count

    def _follow_repeats(self, node: Node) -> None:
        """Up to where the copies meet the freed axis, and so were mended."""
        x, origin = node.input(0), next(filter(None, map(self.repeats.get, node.inputs)), None)
        for y in node.results():
            if self.old == 1 or not self._with_old_size(y) or self._lengths(y):
                continue
            is_copied = (
                node.op in ("Expand", "Resize", "Tile") and x is not None and x.value is None
            )
            is_copied &= node.op != "Resize" or node.inputs[0].shape[-1] == 1
            if is_copied and self._with_old_size(y) > self._with_old_size(node.inputs[0]):
                self.repeats[y] = node
            elif origin:
                self.repeats[y] = origin

    def _follow_paddings(self, node: Node) -> None:
        """Padding that nothing uses up is there to reach a length, as `pad(x, total - n)` is."""
        spare = {padder: n for x in node.inputs for padder, n in self._spare[x].items()}
        used = self._padding_used(node) if spare else 0
        self.unused_paddings = [x for x in self.unused_paddings if spare.get(x, math.inf) > used]
        spare = {padder: n - int(used) for padder, n in spare.items() if n > used < math.inf}
        for before, after, length in self._paddings(node):
            if _may_fill_up(before, after, length):
                spare[node] = before + after - 1  # a centred window may take one more
                self.unused_paddings.append(node)
        for y in node.results():
            self._spare[y] = spare if self._lengths(y) else {}

    def _padding_used(self, node: Node) -> float:
        """A window takes what its taps need. Any other node that shortens the axis takes all."""
        x, lengths = node.inputs[0], self._lengths(node.input(0))
        if node.op not in traits.WINDOWS or not lengths:
            left = self._lengths(node.results()[0]).values()
            is_cut = max(left) < max(lengths.values(), default=0) if left else node.op in _CUTTING
            return math.inf if is_cut else 0
        window = Window.for_conv(list(map(self._before, x.shape[2:])), _kernel(node), **node.attrs)
        needs = [n - 1 - a - b for n, a, b in zip(window.extents, window.before, window.after)]
        return max((self._before(needs[axis - 2]) for axis in lengths if axis >= 2), default=0)

    def _paddings(self, node: Node) -> Iterator[tuple[int, int, int]]:
        """What a Pad, or a Concat of a filler, puts before and after the axis, and its length."""
        x, last = node.input(0), node.inputs[-1] if node.inputs else None
        lengths = self._lengths(x)
        if x is None or last is None or not lengths or "modules.padding" in str(node.notes()):
            return
        if node.op == "Concat" and (axis := node.attrs["axis"] % x.rank) in lengths:
            if _is_filler(last) and isinstance(count := last.shape[axis], int):
                yield 0, count, self._before(node.output.shape[axis]) - count
        elif node.op == "Pad" and node.inputs[1].value is not None:
            pads, given = node.inputs[1].ints(), node.input(3)
            axes = range(x.rank) if given is None else [axis % x.rank for axis in given.ints()]
            for axis, before, after in zip(axes, pads, pads[len(axes) :]):
                if axis in lengths:
                    yield before, after, lengths[axis]

    def _with_old_size(self, x: Tensor) -> int:
        return sum(self._before(n) == self.old for n in x.known_shape or ())

    def _check_filling(self, concat: Node) -> None:
        """As of `zeros_like(x)` after `x`."""
        axis = concat.attrs["axis"] % concat.output.rank
        lengths = {self._lengths(x).get(axis) for x in concat.inputs} - {1}
        for value in (x.value for x in concat.inputs if x.value is not None and x.value.size):
            if value.shape[axis] in lengths and (value == value.flat[0]).all():
                raise _traced(concat, "the length of a constant")

    def _check_window(self, node: Node, axis: int, length: int) -> None:
        """A tracer spells a global or an adaptive pool as one or a few large windows."""
        kernel = _kernel(node)
        if not kernel or not isinstance(width := kernel[axis - 2], int):
            return
        pads = node.attrs.get("pads", ())[axis - 2 :: len(kernel)]
        if any(pads) or node.attrs.get("auto_pad", "").startswith("SAME"):
            return
        stride = node.attrs.get("strides", (1,) * len(kernel))[axis - 2]
        is_tiling = width == stride > 1 and length % width == 0
        are_few = width > 3 and width * width > length
        is_unmarked = self.marks_plain_pools and "ceil_mode" not in node.attrs
        # Older opsets have no such mark, and a converter does not add it.
        is_unmarked &= width > 2 or (node.op == "AveragePool" and "pads" not in node.attrs)
        is_named = _ADAPTIVE.search(f"{node.origin} {node.notes()}")
        is_adaptive = is_named or (is_tiling and (are_few or is_unmarked))
        if width == length > 1 or (is_adaptive and "Pool" in node.op):
            raise _traced(node, "the kernel")

    def _check_result(self, node: Node, axis: int, length: int) -> None:
        """A node that gives the axis a fixed size, which is the old one or in proportion to it."""
        x, y = node.inputs[0], node.results()[0]
        size = y.shape[axis] if len(y.known_shape or ()) == x.rank else None
        if not isinstance(size, int) or size < 2 or len(self._lengths(y)) >= len(self._lengths(x)):
            return
        is_in_proportion = length and not (size % length and length % size)
        is_whole = size in {"DFT": (length, length // 2 + 1), "TopK": (length,)}.get(node.op, ())
        if node.op == "ConvTranspose" or (node.op in _SIZED and is_in_proportion) or is_whole:
            raise _traced(node, f"the size {size}")


def _kernel(node: Node) -> Sequence[Dim]:
    return node.attrs.get("kernel_shape") or (node.inputs[1].known_shape or ())[2:]


def _is_filler(x: Tensor) -> bool:
    value = x.behind(("Expand",)).value
    if value is None:
        return x.made_by("ConstantOfShape") is not None
    return bool(value.size and (value == value.flat[0]).all())


def _may_fill_up(before: int, after: int, length: int) -> bool:
    """Whether a padding is more likely to reach a fixed length than to be a border or a shift."""
    added, total = before + after, before + length + after
    if before == after:
        return before > 1 and (total.bit_count() == 1 or before == length)
    return added > 3 or (added > 1 and (total % 8 == 0 or total % 10 == 0))


def _check_positions(node: Node, axis: int, length: int) -> None:
    """Those that it stores or computes, as by clipping them to the last, or that it resizes to."""
    if node.op in traits.GATHERS and axis == node.attrs.get("axis", 0) % node.inputs[0].rank:
        for earlier in _behind(node.inputs[1], _ARITHMETIC | traits.VIEWS):
            _refuse_numbers(earlier, _operands(earlier), {length})
    if (last := _last_stored_index(node, axis)) * 2 > length:
        raise _traced(node, f"the index {last}")
    if node.op == "Resize" and (scale := _scale(node, axis)) and _is_ratio(scale, length):
        raise _traced(node, f"the scale {scale:g}")
    if node.op == "ReverseSequence" and axis == node.attrs.get("time_axis", 0):
        _refuse_numbers(node, node.inputs[1:], {length})


def _last_stored_index(node: Node, axis: int) -> int:
    """Into an axis of its first input. Those of a Gather have been mended."""
    is_indexing = node.op in (traits.GATHERS | traits.SCATTERS) - {"Gather"}
    if not is_indexing or (indices := node.inputs[1].value) is None:
        return 0
    if node.op.endswith("ND"):
        column = axis - node.attrs.get("batch_dims", 0)
        return int(indices[..., column].max(initial=0)) if 0 <= column < indices.shape[-1] else 0
    is_along = axis == node.attrs.get("axis", 0) % node.inputs[0].rank
    return int(indices.max(initial=0)) if is_along else 0


def _scale(resize: Node, axis: int) -> float | None:
    scales, rank = resize.input(2), resize.inputs[0].rank
    if scales is None or scales.value is None:
        return None
    axes = (each % rank for each in resize.attrs.get("axes") or range(rank))
    return dict(zip(axes, scales.value.tolist())).get(axis)


def _is_whole(number: float) -> bool:
    return number <= _MOST_MULTIPLE and math.isclose(number, round(number), rel_tol=1e-6)


def _is_ratio(number: float, length: int) -> bool:
    """Whether it is some whole number over the length, and no number that one would write."""
    is_plain = any(map(_is_whole, (number * 16, number * 100, number * 3, 1 / number)))
    return _is_whole(number * length) and not is_plain


def _may_average(factor: float, count: int) -> bool:
    """Whether it divides by a multiple or a share of the count, or by a little more."""
    if _is_whole(factor) or any(math.isclose(factor * n, 1, rel_tol=1e-6) for n in _USUAL_DIVISORS):
        return math.isclose(factor * count, 1, rel_tol=1e-6)
    share = factor * count
    return _is_whole(share) or _is_whole(1 / share) or count <= 1 / factor <= count + 1.001


def _terms(node: Node) -> Dim:
    """How many elements of its first input go into each of the result, where that is known."""
    x, y = node.inputs[0], node.output
    if any(each.known_shape is None for each in (*node.reads(), y)):
        return 1
    if node.op in traits.MATRIX_PRODUCTS:
        return x.shape[0 if node.attrs.get("transA") else -1]
    if node.op in _LOSSES:
        return node.inputs[1].size if node.attrs.get("reduction") == "sum" else 1
    if node.op == "CumSum":
        return 1 if node.inputs[1].value is None else x.shape[node.inputs[1].item()]
    if node.op == "Einsum":
        return dims.product({n for each in node.inputs for n in each.shape} - set(y.shape))
    terms = dims.exact_quotient(x.size, y.size)
    return 1 if terms is None else terms


def _behind(x: Tensor, ops: Container[str]) -> Iterator[Node]:
    """The nodes of these ops that lead to a tensor, with no other between."""
    seen, waiting = set[Node](), [x]
    while waiting:
        node = waiting.pop().node
        if node is not None and node.op in ops and node not in seen:
            seen.add(node)
            waiting += node.reads()
            yield node


def _operands(node: Node) -> tuple[Tensor, ...]:
    """Those that are quantities, unlike axes and shapes."""
    if node.op == "OneHot":
        return node.inputs[1:2]
    return node.inputs if node.op in _ARITHMETIC else ()


def _refuse_numbers(node: Node, operands: tuple[Tensor, ...], counts: set[int]) -> None:
    """What means, variances and norms make of a count."""
    numbers: list[float] = [n for n in counts if n > 1 or (n and node.op == "Div")]
    for n in (n for n in counts if n > 2):
        numbers += [n - 1, math.sqrt(n), math.sqrt(n - 1), math.log(n)]
        numbers += [n / (n - 1)] if node.op in ("Div", "Mul") else []
    _refuse_any(node, operands, _with_reciprocals(numbers))


def _with_reciprocals(numbers: list[float]) -> list[float]:
    return [*numbers, *(1 / n for n in numbers)]


def _number(x: Tensor | None) -> float | None:
    """The size of a constant that is one number throughout."""
    array = None if x is None else x.stored if x.value is None else x.value
    if array is None or not array.size or array.dtype.kind in "bO":
        return None
    value = abs(float(array.flat[0]))
    return value if math.isfinite(value) and (array == array.flat[0]).all() else None


def _refuse_any(node: Node, operands: tuple[Tensor, ...], numbers: list[float]) -> None:
    if (value := _first_of(node, operands, numbers)) is not None:
        raise _traced(node, f"the constant {value:g}")


def _first_of(node: Node, operands: tuple[Tensor, ...], numbers: list[float]) -> float | None:
    """An operand that is one of the numbers throughout."""
    for x in operands if numbers else ():
        if (value := _number(x)) is None:
            continue
        if node.op == "Pow" and (value >= 1 or value == 0.5):  # unlike that of a geometric mean
            continue
        rtol = 4e-3 if x.dtype.itemsize == 2 else 1e-5
        is_count = any(math.isclose(value, n, rel_tol=rtol) for n in numbers)
        if is_count and (value != 1 or 1 in numbers):
            return value
    return None
