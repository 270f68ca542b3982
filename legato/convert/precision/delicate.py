"""Which nodes half precision would spoil, as far as a graph's structure tells."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from legato.convert.precision.scalers import ROOMY, keeping_zero_away, scalers
from legato.ir import DType, Graph, Node, Tensor, dtypes, primitives, traits
from legato.ir.dtypes import FLOAT16
from legato.ir.match import ANY, KNOWN, Pattern, op, var
from legato.ir.signatures import named_dtype
from legato.legalize.narrowing import needing_width
from legato.quantized.formats import FORMATS

Reasons = dict[Node, str]

_SUMS = frozenset(
    """CumProd CumSum GlobalAveragePool GlobalLpPool ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceMean ReduceProd ReduceSum ReduceSumSquare""".split()  # noqa: SIM905
)
# Norms, losses, and ops whose operands are coordinates or scales.
_DELICATE = set(FORMATS) | set(
    """DFT Det GroupNormalization InstanceNormalization LRN LayerNormalization LpNormalization
    MeanVarianceNormalization NegativeLogLikelihoodLoss RMSNormalization RoiAlign STFT
    SoftmaxCrossEntropyLoss""".split()  # noqa: SIM905
)
# What a sum's terms go through in an exported norm or softmax.
_GROWING = frozenset({"Abs", "Exp", "Mul", "Pow"})
# Beside the elementwise primitives, the ops whose results are as large as their operands.
_PASSING = traits.MOVES | {"Abs", "Ceil", "Clip", "Reciprocal", "Sum"} | traits.EXTREMA
_ROOTS = frozenset({"Log", "Sqrt"})  # they bring a square back into range
_LAYERS = traits.PRODUCTS | traits.RECURRENT | {"Attention", "Einsum"}
_SHALLOW = 4  # a product no deeper than this is geometry, or positions times frequencies
_ANGLE = "it computes an angle for Sin, Cos or Tan"
_BOXES = "it leads into NonMaxSuppression"
_INDEX = "it computes an index, a size or a coordinate"
_FEATURES = "its constants show values that are too large or too close together for a half"
# By op, the inputs that must be exact, and why.
_EXACT: dict[str, tuple[slice, str]] = {
    **dict.fromkeys(("Sin", "Cos", "Tan"), (slice(1), _ANGLE)),
    "NonMaxSuppression": (slice(None), _BOXES),
    **dict.fromkeys((*traits.ROUNDINGS, "Mod", "Range"), (slice(None), _INDEX)),
    **dict.fromkeys(traits.RESIZES, (slice(1, None), _INDEX)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool"), (slice(1, 2), _INDEX)),
    "OneHot": (slice(2), _INDEX),
}
_FRACTION = ANY - op(traits.ROUNDINGS) | op(traits.ROUNDINGS) - ANY  # between two indices
_TWOS = KNOWN.where(lambda x: (x.numpy() == 2).all())
_SQUARE = var("x") * var("x") | ANY**_TWOS


def needing_float32(graph: Graph) -> Reasons:
    nodes = list(_inner_first(graph))
    deep = _after_layers(nodes)
    scaling = dict.fromkeys(scalers(nodes, deep), _FEATURES)
    features = [x for node in scaling for x in node.reads() if x.is_float]
    leading = _behind(nodes, features, functools.partial(_is_early, deep))
    reasons = _spectra(nodes) | _wide_ranges(nodes, scaling)
    reasons = dict.fromkeys(leading, _FEATURES) | reasons | scaling
    reasons |= _leading_to_exact_inputs(nodes, deep)
    for node in nodes:
        if any(x.known_dtype is None for x in (*node.reads(), *node.results())):
            reasons[node] = "it meets a sequence, or a tensor whose type is not known"
    return reasons


def keeping_width(graph: Graph, wide: DType, narrow: DType) -> Reasons:
    """The nodes in a `wide` type whose constants show that `narrow` would change their results."""
    if all(x.known_dtype != wide for each in graph.graphs() for x in each.tensors()):
        return {}
    causes, found = needing_width(graph, wide, narrow), Reasons()
    for node in graph.walk():
        constants = (x for x in node.inputs if x is not None and x.value is not None)
        if cause := next(filter(None, map(causes.get, (*node.results(), *constants))), None):
            found[node] = cause
    return found


def _after_layers(nodes: list[Node]) -> set[Tensor]:
    """The floats that come from a learned layer."""
    deep: set[Tensor] = set()
    for node in nodes:
        if _is_layer(node) or not deep.isdisjoint(node.reads()):
            deep.update(y for y in node.results() if y.is_float)
    return deep


def _is_early(deep: set[Tensor], node: Node) -> bool:
    """Whether it is no learned layer, or else the first."""
    return not _is_layer(node) or deep.isdisjoint(node.reads())


def _wide_ranges(nodes: list[Node], scaling: Reasons) -> Reasons:
    """The nodes whose values may leave the range of float16.

    A sum, a count or an epsilon is `large` until it meets ordinary data, as in the division that
    ends a norm. A mask's value stays `huge` whatever it is combined with, until a softmax.
    """
    wide: Reasons = {}
    large: set[Tensor] = set()
    huge: set[Tensor] = set()
    guards = set(keeping_zero_away(nodes))
    for node in nodes:
        floats = [x for x in node.inputs if x is not None and x.is_float]
        data = [x for x in floats if x.value is None]
        extremes = [x.value for x in floats if x.value is not None and _is_extreme(x.value)]
        if node.op == "ConstantOfShape" and _is_extreme(node.attrs.get("value", np.zeros(1))):
            extremes.append(node.attrs["value"])
        ends = {output.tensor for body in node.subgraphs() for output in body.outputs}
        is_huge = not huge.isdisjoint([*floats, *ends]) or any(map(_is_huge, extremes))
        takes_large = _passes(node) and not large.isdisjoint(floats)
        makes_large = node.op in _SUMS or _counts(node)
        is_extreme = bool(extremes) or node in guards
        if is_huge or is_extreme:
            wide[node] = "it meets a constant that float16 cannot hold"
        elif makes_large or takes_large:
            wide[node] = "it holds a sum or a count"
        elif node.op in _DELICATE:
            wide[node] = "it is a norm, a loss, a transform or a quantization"
        stays_large = takes_large and large.issuperset(data)
        if makes_large or stays_large or ((is_extreme or node in scaling) and _passes(node)):
            large.update(node.results())
        if is_huge and (ends or _passes(node)) and node.op not in ("Clip", "Max", "Min"):
            huge.update(node.results())
        term = node.inputs[0].node if node.op in _SUMS else None
        while term is not None and term.op in _GROWING:
            wide[term] = "it holds a sum or a count"
            term = term.inputs[0].node
    return wide


def _leading_to_exact_inputs(nodes: list[Node], deep: set[Tensor]) -> Reasons:
    """The nodes that compute an angle, a box or an index, back to the nearest learned layer.

    A first layer that makes angles is taken too.
    """
    starts: dict[str, list[Tensor]] = defaultdict(list)
    found: Reasons = {}
    for node in nodes:
        inputs, reason = _exact_inputs(node)
        if exact := [x for x in inputs if x is not None and x.is_float]:
            starts[reason] += exact
            if node.op not in traits.RESIZES:  # whose coordinates have a type of their own
                found[node] = reason

    is_first = functools.partial(_is_early, deep)
    for reason, tensors in starts.items():
        passes = is_first if reason == _ANGLE else lambda node: not _is_layer(node)
        found = dict.fromkeys(_behind(nodes, tensors, passes), reason) | found
    return found


def _exact_inputs(node: Node) -> tuple[Sequence[Tensor | None], str]:
    """Those that a rounding would spoil, and why."""
    if node.op in traits.CASTS and node.output.known_dtype in dtypes.INTEGERS:
        return node.inputs[:1], _INDEX
    if _makes(node, _FRACTION):
        return node.inputs, _INDEX
    if node.op not in _EXACT:
        return (), ""
    where, reason = _EXACT[node.op]
    return node.inputs[where], reason


def _spectra(nodes: list[Node]) -> Reasons:
    """The nodes from a square to the Log or Sqrt that ends it. They need twice the range."""
    powers: set[Node] = set()
    for node in nodes:
        data = [x for x in node.inputs if x is not None and x.is_float and x.value is None]
        is_linear = _passes(node) or node.op in _SUMS or node.op == "MatMul"
        takes_powers = data and all(x.node in powers for x in data)
        is_square = node.op == "ReduceSumSquare" or _makes(node, _SQUARE)
        if is_square or (is_linear and takes_powers and node.op not in _ROOTS):
            powers.add(node)
    ends = [node for node in nodes if node.op in _ROOTS and node.inputs[0].node in powers]
    squares = _behind(nodes, [node.inputs[0] for node in ends], powers.__contains__)
    return dict.fromkeys([*squares, *ends], "it holds squares, as of a power spectrum")


def _behind(nodes: list[Node], tensors: list[Tensor], passes: Callable[[Node], bool]) -> list[Node]:
    """The nodes that floats pass on their way to some tensors, into and out of subgraphs too."""
    links = _links(nodes)
    seen, waiting, found = set(tensors), list(tensors), dict[Node, None]()
    while waiting:
        x = waiting.pop()
        sources = links.get(x, [])
        if x.node is not None and not x.node.subgraphs() and passes(x.node):
            found[x.node], sources = None, x.node.reads()
        waiting += (new := {each for each in sources if each.is_float} - seen)
        seen |= new
    return list(found)


def _links(nodes: list[Node]) -> dict[Tensor, list[Tensor]]:
    """Where the results of If and Loop, and the inputs of a body, get their values."""
    links: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        skipped = int(node.op == "Loop")  # its condition
        for body in node.subgraphs():
            results = [y.tensor for y in body.outputs[skipped:]]
            pairs = [*zip(node.outputs, results), *zip(body.inputs, node.inputs)]
            for target, source in [*pairs, *zip(body.inputs[2 * skipped :], results)]:
                links[target] += [] if source is None else [source]
    return links


def _inner_first(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        for body in node.subgraphs():
            yield from _inner_first(body)
        yield node


def _is_layer(node: Node) -> bool:
    if node.op in traits.MATRIX_PRODUCTS and (shape := node.inputs[0].known_shape):
        depth = shape[0 if node.attrs.get("transA") else -1]
        return not isinstance(depth, int) or depth > _SHALLOW
    if node.op == "Einsum":
        terms, _, result = node.attrs["equation"].partition("->")
        return any(letter.isalpha() and letter not in result for letter in terms)
    return node.op in _LAYERS or bool(node.domain)


def _makes(node: Node, pattern: Pattern) -> bool:
    return any(pattern.match(y) is not None for y in node.results())


def _passes(node: Node) -> bool:
    if node.op == "MatMul":  # an outer product, as of positions and frequencies
        return (node.inputs[0].known_shape or ())[-1:] == (1,)
    record = primitives.PRIMITIVES.get(node.op)
    return node.op in (*_PASSING, "ConstantOfShape") or bool(record and record.is_elementwise)


def _counts(node: Node) -> bool:
    """Whether it makes floats of sizes, positions or integer sums, which halves cannot hold."""
    if node.op == "Cast" and named_dtype(node) in dtypes.FLOATS:
        return node.inputs[0].known_dtype in (dtypes.INT32, dtypes.INT64)
    return node.op == "Range" and node.inputs[0].is_float


def _is_huge(array: np.ndarray, largest: float = float(np.finfo(FLOAT16).max)) -> bool:
    """Whether a finite element is beyond float16. In bfloat16, float32's largest overflows too."""
    if not array.size or (-largest <= float(array.min()) and float(array.max()) <= largest):
        return False
    return bool((np.isfinite(array) & (np.abs(array.astype(np.float64)) > largest)).any())


def _is_extreme(array: np.ndarray) -> bool:
    """Whether it leaves no room for arithmetic, or is an epsilon that float16 would round away."""
    is_tiny = array.size == 1 and 0 < abs(array.item()) < float(np.finfo(FLOAT16).smallest_normal)
    return bool(is_tiny) or _is_huge(array, ROOMY)
