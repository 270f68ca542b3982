"""`--fuse`: fewer and larger nodes. Each pattern is tried at the node that ends it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from legato.convert.fuse import raising
from legato.ir import Graph, Module, Node, Tensor, dtypes
from legato.lowerings.lowerer import Lowerer

_SCALING = {"Mul": np.multiply, "Div": np.divide, "Add": np.add, "Sub": np.subtract}


def fused(module: Module, opset: int) -> Module:
    return replace(module, graph=_Fuser(module, opset).rebuild(module.graph))


class _Fuser(Lowerer):
    verbatim = True

    def __init__(self, module: Module, opset: int) -> None:
        super().__init__(module)
        self.opset = opset
        graphs = [module.graph, *(body for n in module.graph.walk() for body in n.subgraphs())]
        self._uses = Counter(x for graph in graphs for x in _uses(graph))
        self._shared: set[Tensor] = set()  # new tensors that have more than one reader

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        super().replay_node(old, mapping)
        self._shared.update(mapping[y] for y in old.results() if self._uses[y] > 1)

    def add(self, node: Node, verbatim: bool = False) -> list[Tensor | None]:
        patterns: list[Callable[[Node], Tensor | None]] = [
            self._into_convolution, self._before_convolution, self._into_gemm,
            self._into_normalization, lambda node: raising.raised(self, node, self.opset),
        ]  # fmt: skip
        is_known = all(x.known_shape is not None for x in node.inputs if x is not None)
        if is_known and len(node.results()) == 1 and not node.is_legacy and not node.defect:
            for pattern in patterns:
                if (y := pattern(node)) is not None:
                    return [y]
        return list(super().add(node, verbatim))

    def _sole(self, x: Tensor, *ops: str) -> Node | None:
        """The node that made a tensor, if nothing else reads what it makes."""
        node = next(filter(None, map(x.made_by, ops)), None)
        return node if node and x not in self._shared and len(node.results()) == 1 else None

    def _again(self, like: Node, *inputs: Tensor | None, **attrs: object) -> Tensor:
        y = self.op(like.op, *inputs, **(like.attrs | attrs))
        if y.node is not None and y.node.name is None:
            y.node.name, y.node.proto = like.name, like.notes()
        return y

    def _weight(self, like: Tensor | None, value: np.ndarray, dtype: dtypes.DType) -> Tensor:
        return self.initializer(None if like is None else like.name, value.astype(dtype))

    def _with_constant(self, node: Node, *ops: str) -> tuple[Node, np.ndarray] | None:
        """For arithmetic on the result of one of `ops` and a constant: that node, and it."""
        orders = [node.inputs, node.inputs[::-1]][: 1 + (node.op in ("Add", "Mul"))]
        for x, c in orders if node.op in _SCALING else ():
            if c.value is not None and c.rank <= x.rank and (source := self._sole(x, *ops)):
                return source, c.value.astype(float).reshape(
                    (1,) * (x.rank - c.rank) + c.value.shape
                )
        return None

    def _into_convolution(self, node: Node) -> Tensor | None:
        """A batch norm, a scale or a shift for each channel after it."""
        if node.op == "BatchNormalization" and not node.attrs.get("training_mode"):
            conv = self._sole(node.inputs[0], "Conv", "ConvTranspose")
            if conv is None or any(x.value is None for x in node.inputs[1:]):
                return None
            scale, bias, mean, variance = (x.numpy().astype(float) for x in node.inputs[1:])
            gain = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
            return self._rescaled(conv, gain, bias - mean * gain)
        if not (found := self._with_constant(node, "Conv", "ConvTranspose")):
            return None
        conv, c = found
        if c.size != c.shape[1] or c.size not in (1, conv.output.shape[1]):
            return None
        is_gain = node.op in ("Mul", "Div")
        with np.errstate(all="ignore"):
            value = _SCALING[node.op](float(is_gain), c.ravel())
        return self._rescaled(conv, *((value, np.zeros(1)) if is_gain else (np.ones(1), value)))

    def _rescaled(self, conv: Node, gain: np.ndarray, shift: np.ndarray) -> Tensor | None:
        x, w, b = conv.inputs[0], conv.inputs[1], conv.input(2)
        if w.value is None or (b is not None and b.value is None):
            return None
        channels, groups = int(conv.output.shape[1]), conv.attrs.get("group", 1)
        gain, ones = np.broadcast_to(gain, channels), (1,) * (w.rank - 2)
        if conv.op == "Conv":
            factors = gain.reshape(channels, 1, *ones)
        else:
            factors = gain.reshape(groups, -1, *ones).repeat(len(w.value) // groups, 0)
        weights = w.value.astype(float) * factors
        bias = (0 if b is None else b.numpy().astype(float)) * gain + shift
        with np.errstate(over="ignore"):
            if not all(np.isfinite(each.astype(w.dtype)).all() for each in (weights, bias)):
                return None
        if (gain != 1).any():
            w = self._weight(w, weights, w.dtype)
        return self._again(
            conv, x, w, self._weight(b, bias, w.dtype) if b is not None or bias.any() else None
        )

    def _before_convolution(self, node: Node) -> Tensor | None:
        """A Pad with zeros, or a scale."""
        if node.op != "Conv":
            return None
        x, w, *bias = node.inputs
        if (pad := self._sole(x, "Pad")) and (widths := _zero_padding(pad)) is not None:
            if node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
                return None
            pads = (widths + np.array(node.attrs.get("pads", 0))).tolist()
            return self._again(node, pad.inputs[0], w, *bias, pads=pads, auto_pad=None)
        scaling = self._sole(x, "Mul", "Div")
        if scaling is None or w.value is None:
            return None
        for source, c in [scaling.inputs, scaling.inputs[::-1]][: 1 + (scaling.op == "Mul")]:
            if c.value is not None and source.known_shape == x.shape:
                by = c.value.astype(float).reshape((1,) * (x.rank - c.rank) + c.value.shape)
                is_per_channel = by.size == by.shape[1] and node.attrs.get("group", 1) == 1
                with np.errstate(all="ignore"):
                    weights = (
                        _SCALING[scaling.op](w.value, by)
                        if by.size == 1 or is_per_channel
                        else None
                    )
                    if weights is not None and np.isfinite(weights.astype(w.dtype)).all():
                        return self._again(node, source, self._weight(w, weights, w.dtype), *bias)
        return None

    def _into_gemm(self, node: Node) -> Tensor | None:
        for y, bias in (node.inputs, node.inputs[::-1]) if node.op == "Add" else ():
            product = self._sole(y, "MatMul")
            if not product or not y.is_float or any(len(x.shape) != 2 for x in product.inputs):
                continue
            if bias.rank <= 2 and all(n in (1, m) for n, m in zip(bias.shape[::-1], y.shape[::-1])):
                gemm = self.op("Gemm", *product.inputs, bias)
                if gemm.node is not None:
                    gemm.node.name = gemm.node.name or product.name
                return gemm
        return None

    def _into_normalization(self, node: Node) -> Tensor | None:
        """The scale and the bias after a norm that was raised without them."""
        for y, p in (node.inputs, node.inputs[::-1]) if node.op in ("Mul", "Add") else ():
            norm = self._sole(y, "LayerNormalization", "RMSNormalization")
            if not norm or len(norm.inputs) > 2 or p.known_dtype != norm.inputs[1].known_dtype:
                continue
            x, scale = norm.inputs
            extra = p.rank - scale.rank
            if extra < 0 or p.rank > y.rank or p.shape != (1,) * extra + scale.shape:
                continue
            if node.op == "Mul" and scale.value is not None and (scale.value == 1).all():
                return self._again(norm, x, self.reshape(p, scale.shape))
            if node.op == "Add" and norm.op == "LayerNormalization":
                return self._again(norm, x, scale, self.reshape(p, scale.shape))
        return None


def _uses(graph: Graph) -> list[Tensor]:
    read = [x for node in graph.nodes for x in node.inputs if x is not None]
    return read + [output.tensor for output in graph.outputs]


def _zero_padding(pad: Node) -> np.ndarray | None:
    """The widths that it adds to the spatial axes, if that is all it does."""
    widths, value = pad.inputs[1].value, pad.input(2)
    is_zero = value is None or (value.value is not None and not value.value.any())
    is_plain = pad.attrs.get("mode", "constant") == "constant" and pad.input(3) is None
    if widths is None or not is_zero or not is_plain:
        return None
    sides = widths.reshape(2, -1)
    return None if sides[:, :2].any() or (sides < 0).any() else sides[:, 2:].ravel()
