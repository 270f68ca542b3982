"""Which tensors are differentiated, and by which."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from legato.autodiff.aliases import find_aliases
from legato.autodiff.options import Patterns, StepOptions, listed
from legato.errors import LegatoError
from legato.ir import Graph, Node, Tensor, dtypes, traits
from legato.messages import suggestion
from legato.quantized.operands import encoding_inputs

Named = dict[str, Tensor]

_ALL = range(16)
# Beside scales and zero points, these inputs hold no trained weight, however they are computed.
_FIXED: dict[str, Sequence[int]] = {
    "BatchNormalization": (3, 4),
    "NegativeLogLikelihoodLoss": (1, 2),
    "SoftmaxCrossEntropyLoss": (1, 2),
    "org.pytorch.aten::binary_cross_entropy_with_logits": (2, 3),
    "RotaryEmbedding": (1, 2),
    "com.microsoft::RotaryEmbedding": (2, 3),
    "com.microsoft::GroupQueryAttention": (7, 8),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Resize", "Upsample"), _ALL[1:]),
    **dict.fromkeys(("Dropout", "CastLike", "OneHot", "RoiAlign", "STFT", "TopK"), _ALL[1:]),
    "Pad": (1,),
}
# A mask is fixed if it is stored as such. One that is computed, as from a table of biases, is not.
_MASKS = {
    "Attention": 3,
    "com.microsoft::Attention": 5,
    "com.microsoft::MultiHeadAttention": 5,
    "com.microsoft::GroupQueryAttention": 10,
}

# What exporters call the same things once their op has been spelled out in arithmetic.
_BUFFER = re.compile(r"(running_(mean|var)|moving_(mean|variance)|inv_freq|(cos|sin)_cached?)$")


def choose_results(graph: Graph, named: Named, patterns: Patterns) -> Named:
    if listed(patterns):
        return matching("--of", named, patterns, {})
    for name, tensor, _ in graph.outputs:
        if tensor.is_float:
            return {str(name): tensor}
    for _, tensor, _ in graph.outputs:  # scikit-learn's exporter gives a list of dictionaries
        zipped = tensor.behind({"Identity"}).made_by("ai.onnx.ml::ZipMap")
        if zipped and zipped.inputs[0].name in named:
            return {str(zipped.inputs[0].name): zipped.inputs[0]}
    if unknown := next((y for y in graph.outputs if y.tensor.known_dtype is None), None):
        raise LegatoError(f"the type of the output '{unknown.name}' is not known{_why(graph)}")
    raise LegatoError("no output is floating-point; name a tensor with --of")


def choose_variables(
    graph: Graph, named: Named, of: Named, options: StepOptions, quantized: Named | None = None
) -> Named:
    """What `--wrt` and `--freeze` leave. Training counts its `quantized` weights in."""
    weights = trainable(graph, named, of.values(), quantized or {})
    aliases = find_aliases(graph, weights) if options.wrt or options.freeze else {}
    if listed(options.wrt):
        chosen = matching("--wrt", named, options.wrt, aliases, bool(options.optimizer))
    elif not (chosen := weights):
        raise LegatoError("no trainable weight reaches the result; name a tensor with --wrt")
    frozen = matching("--freeze", named, options.freeze, aliases)
    chosen = {name: x for name, x in chosen.items() if name not in frozen}
    if not chosen:
        raise LegatoError("--freeze leaves nothing to differentiate by")
    return chosen


def _why(graph: Graph) -> str:
    failed = next((node for node in graph.nodes if node.output.known_dtype is None), None)
    return f" from {failed.label} on; give {failed.op} a lowering with --rules" if failed else ""


def matching(
    flag: str,
    named: Named,
    patterns: Patterns,
    aliases: dict[str, set[str]],
    prefers_weights: bool = False,
) -> Named:
    """`aliases` has the other names of each weight.

    With `prefers_weights`, a glob that matches some weights matches no other tensor.
    """
    floats = [name for name, x in named.items() if x.is_float or name in aliases]
    chosen: Named = {}
    for pattern in listed(patterns):
        if pattern in named and pattern not in floats:
            kind = named[pattern].known_dtype or "of no known type"
            raise LegatoError(f"{flag} '{pattern}' is {kind}, and so has no gradient")
        names = [pattern]
        if pattern not in named:
            names = [n for n in floats if answers_to(pattern, {n, *aliases.get(n, ())})]
            names = [n for n in names if prefers_weights and n in aliases] or names
        if not names:
            hint = suggestion(pattern, floats)
            raise LegatoError(f"{flag} '{pattern}' matches no floating-point tensor{hint}")
        chosen |= {name: named[name] for name in names}
    return chosen


def answers_to(pattern: str, names: set[str]) -> bool:
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)


def trainable(graph: Graph, named: Named, results: Iterable[Tensor], quantized: Named) -> Named:
    """Constant nodes count in a model that has no other weights, a new head aside."""
    reached = _sources(graph.nodes, results)

    def weights(stored: Iterable[tuple[Tensor, np.ndarray | None]]) -> Named:
        return {
            str(x.name): x
            for x, value in stored
            if x in reached and x.is_float and x.name in named
            if value is not None and value.ndim and not _is_buffer(str(x.name), value)
        }

    initializers = [(x, x.default) for x in graph.inputs]
    initializers += [(x, x.value) for x in graph.initializers]
    constants = ((node.output, node.output.value) for node in graph.nodes if node.op == "Constant")
    found = weights(initializers) | quantized
    has_own = any(x.node is None and not name.startswith("head.") for name, x in found.items())
    return found if has_own else weights(constants) | found


def _sources(nodes: Sequence[Node], results: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that reach `results` as data."""
    reached = set(results)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(_data_inputs(node))
            for graph in node.subgraphs():
                reached |= _sources(graph.nodes, (y.tensor for y in graph.outputs))
    return reached


def _data_inputs(node: Node) -> Iterator[Tensor]:
    op = node.op
    fixed = _ALL if op in traits.SIZES_ONLY else _FIXED.get(op) or encoding_inputs(node)
    compares = all(y.known_dtype == dtypes.BOOL for y in node.results())
    for index, x in enumerate(node.inputs):
        if x is not None and index not in fixed:
            is_mask = compares or index == _MASKS.get(op)
            if not is_mask or x.behind(traits.VIEWS | traits.CASTS).stored is None:
                yield x


def _is_buffer(name: str, value: np.ndarray) -> bool:
    """Whether it is a statistic or a table by its name, or a mask by its elements."""
    if _BUFFER.search(name):
        return True
    if value.size < 2 or (value.flat[0] not in (0, 1) and not value.flat[0] <= -1e4):
        return False
    barred = value <= -1e4
    if barred.any():
        return bool((barred | (value == 0)).all())
    is_square = value.ndim > 1 and value.shape[-1] == value.shape[-2] > 1
    return is_square and bool((value == np.tri(value.shape[-1], dtype=bool)).all())
