"""How a row of the sample table is written."""

import dataclasses
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Each row is run at every one of these settings of the symbolic dimensions.
SIZES = [
    {"n": 2, "m": 3, "k": 4, "d": 5, "h": 7, "w": 9},
    {"n": 1, "m": 5, "k": 2, "d": 6, "h": 8, "w": 6},
]


@dataclasses.dataclass
class Fed:
    """A graph input. Its dimensions are ints or keys of `SIZES`."""

    shape: tuple
    dtype: np.dtype
    draw: Callable  # (rng, shape) -> array
    differentiable: bool = False


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32, differentiable=True):
    return Fed(shape, np.dtype(dtype), lambda rng, s: rng.uniform(low, high, s), differentiable)


def ints(*shape, low=0, high=3, dtype=np.int64):
    return Fed(shape, np.dtype(dtype), lambda rng, s: rng.integers(low, high, s))


def bools(*shape):
    return Fed(shape, np.dtype(bool), lambda rng, s: rng.random(s) < 0.6)


def given(values, dtype=np.float32):
    """An input that is always fed these values, and is not differentiated."""
    array = np.asarray(values, dtype)
    return Fed(array.shape, array.dtype, lambda rng, s: array)


class Row:
    """One node. Other keywords are its attributes; a trailing `_` avoids a name that is taken.

    An input is a `Fed`, None, or a constant (an array, or ints for int64). The truth is
    `reference(*inputs)` if given, else onnxruntime, else ONNX's reference. `smooth=False` is for
    a row whose gradient is a convention that finite differences cannot show. `float64=False` is
    for an op that cannot be computed in float64 throughout. `lowest_opset` is the lowest opset
    that can say it.
    """

    def __init__(
        self, op, *inputs, tag="", domain="", opset=None, outputs=1, reference=None, smooth=True,
        float64=True, lowest_opset=11, sizes=SIZES, domain_opset=1, **attributes,
    ):  # fmt: skip
        self.op, self.inputs, self.domain, self.domain_opset = op, inputs, domain, domain_opset
        self.attributes = {name.removesuffix("_"): value for name, value in attributes.items()}
        self.outputs, self.reference, self.sizes = outputs, reference, sizes
        self.float64, self.lowest_opset = float64, lowest_opset
        self.opset = opset or (18 if domain else max(18, onnx.defs.get_schema(op).since_version))
        self.id = f"{op}-{tag}" if tag else op
        self.fed = {f"x{i}": x for i, x in enumerate(inputs) if isinstance(x, Fed)}
        self.wrt = [name for name, x in self.fed.items() if x.differentiable and smooth]

    def model(self, double=False):
        """With `double`, float64 stands for every float32 that is fed."""
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" for i in range(self.outputs)]
        node = helper.make_node(
            self.op, names, results, "sample", domain=self.domain, **self.attributes
        )
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(_widened(x.dtype, double)), x.shape
            )
            for name, x in self.fed.items()
        ]
        constants = [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, self.inputs)
            if name and name not in self.fed
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        graph = helper.make_graph([node], self.id, inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(self.domain, self.domain_opset)] if self.domain else []
        return helper.make_model_gen_version(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, sizes, double=False, seed=0):
        rng = np.random.default_rng(seed)
        return {
            name: np.asarray(x.draw(rng, [sizes.get(n, n) for n in x.shape])).astype(
                _widened(x.dtype, double)
            )
            for name, x in self.fed.items()
        }


def _widened(dtype, double):
    return np.dtype(np.float64) if double and dtype == np.float32 else dtype


class Within(Row):
    """An op that needs other nodes around it, or a body, written in ONNX's textual syntax.

    The nodes read `x0`, `x1`... and give `y0`, `y1`... `TYPE` stands for the type of `x0`.
    """

    def __init__(self, op, nodes, *inputs, **options):
        super().__init__(op, *inputs, **options)
        self.nodes = nodes

    def model(self, double=False):
        model, nodes = super().model(double), self.nodes
        if model.graph.input:
            kind = onnx.TensorProto.DataType.Name(model.graph.input[0].type.tensor_type.elem_type)
            nodes = nodes.replace("TYPE", kind.lower())
        del model.graph.node[:]
        model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node)
        return onnx.shape_inference.infer_shapes(model)
