"""A graph that grows node by node, with the oracle's value for every tensor."""

import contextlib
import dataclasses
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests import oracles

OPSET = 19
LARGEST = 120_000  # elements
_NOISE, _WORST_EFFECT = 4e-6, 1e-4


class Rejected(Exception):
    """The node is invalid or too large, or rounding could change its result."""


@dataclasses.dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray
    shaken: tuple  # what it would be if every earlier node erred, one way and the other

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim


class Draft:
    def __init__(self, sizes, symbolic):
        self.sizes, self.symbolic = sizes, symbolic
        self.rng = np.random.default_rng(0)
        self.nodes, self.results, self.outputs = [], [], []
        self.feeds, self.weights, self.parameters, self.dims = {}, {}, {}, {}
        self.pool = []  # the float32 values that later nodes may read
        self.wrt = []
        self.rows = []  # those of the sample table that it uses
        self.functions = {}
        self._count = 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self):
        return self.pick(self.sizes)

    def shape(self, rank):
        shape = [self.size() for _ in range(rank)]
        while math.prod(shape) > LARGEST // 4:
            shape[self.rng.integers(rank)] = self.between(1, 4)
        return shape

    def operand(self, ranks=range(6)):
        """Most often the latest value of a suitable rank."""
        fitting = [x for x in self.pool if x.rank in ranks]
        if not fitting:
            return self.floats(self.shape(self.pick([rank for rank in ranks if rank < 5])))
        return fitting[-1] if self.chance(0.7) else self.pick(fitting)

    def floats(self, shape, scale=1.0):
        if math.prod(shape) > LARGEST:
            raise Rejected
        array = np.asarray(self.rng.uniform(-scale, scale, shape), np.float32)
        self.pool.append(self.leaf(array, self.pool and self.chance(0.35), differentiable=True))
        return self.pool[-1]

    def leaf(self, array, constant, differentiable=False):
        x = self._value(array)
        (self.weights if constant else self.feeds)[x.name] = array
        self.dims[x.name] = [f"s{n}" if n in self.symbolic else n for n in array.shape]
        self.wrt += [x.name] * (differentiable and not constant)
        return x

    def parameter(self, values):
        """A constant that keeps its type when the graph is widened."""
        x = self._value(np.asarray(values, np.int64 if isinstance(values, list) else None))
        self.parameters[x.name] = x.array
        return x

    def _value(self, array, shaken=None):
        self._count += 1
        return Value(f"v{self._count}", array, shaken or (array, array))

    def add(self, op, *inputs, outputs=1, domain="", oracle=None, **attributes):
        """Returns the first result. Inputs that are not values become constants."""
        inputs = [x if x is None or isinstance(x, Value) else self.parameter(x) for x in inputs]
        names = [x.name if x else "" for x in inputs]
        node = helper.make_node(op, names, [f"y{i}" for i in range(outputs)], **attributes)
        versions = zip(*((x.array, *x.shaken) if x else [None] * 3 for x in inputs))
        try:
            oracle = oracle or _oracle(node, inputs)
            runs = [[np.asarray(y) for y in oracle(arrays)] for arrays in versions]
        except Exception as error:
            raise Rejected from error
        results = [self._result(*arrays) for arrays in zip(*runs)]
        node.output[:], node.name, node.domain = [y.name for y in results], results[0].name, domain
        self.nodes.append(node)
        self.results += results
        self.pool += [y for y in results if y.array.dtype == np.float32]
        return results[0]

    def _result(self, array, *shaken):
        if array.size > LARGEST or any(other.shape != array.shape for other in shaken):
            raise Rejected
        exact = array.astype(np.float64)
        scale = np.abs(exact).max(initial=1)
        if not scale < 1e4 or not all(
            np.abs(other.astype(np.float64) - exact).max(initial=0) <= _WORST_EFFECT * scale
            for other in shaken
        ):
            raise Rejected
        if array.dtype == np.float32:
            noise = _NOISE * (np.abs(exact) + scale / 2) * self.rng.choice([-1, 1], array.shape)
            shaken = [np.asarray(x + n, np.float32) for x, n in zip(shaken, (noise, -noise))]
        return self._value(array, tuple(shaken))

    def finish(self):
        """The outputs are all that nothing reads, and a few others of any kind."""
        read = {name for node in self.nodes for name in node.input}
        others = [x for x in self.pool if self.chance(0.08)]
        unread = [y for y in self.results if y.name not in read]
        self.outputs = list(dict.fromkeys(unread + others)) or [self.operand()]

    def model(self, outputs=None, double=False):
        def declared(name, array, shape):
            dtype = helper.np_dtype_to_tensor_dtype(widened(array, double).dtype)
            return helper.make_tensor_value_info(name, dtype, shape)

        constants = {name: widened(x, double) for name, x in self.weights.items()} | self.parameters
        graph = helper.make_graph(
            self.nodes,
            "random",
            [declared(name, x, self.dims[name]) for name, x in self.feeds.items()],
            [onnx.ValueInfoProto(name=y.name) for y in outputs or self.outputs],
            [numpy_helper.from_array(x, name) for name, x in constants.items()],
        )
        opsets = {"": self.opset} | {
            row.domain: row.domain_opset
            for row in sorted(self.rows, key=lambda row: row.domain_opset)
            if row.domain
        }
        opsets |= {"local": 1} if self.functions else {}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        functions = list(self.functions.values())
        model = helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)
        for function in model.functions:
            function.opset_import.append(imports[0])
        return model

    @property
    def opset(self):
        return max([OPSET, *(row.opset for row in self.rows)])

    def grow(self, move, seed):
        self.rng = np.random.default_rng(seed)
        with contextlib.suppress(Rejected):
            move(self)


def widened(array, double=True):
    return array.astype(np.float64) if double and array.dtype == np.float32 else array


def _oracle(node, inputs):
    types = {x.name: helper.np_dtype_to_tensor_dtype(x.array.dtype) for x in inputs if x}
    graph = helper.make_graph(
        [node],
        "node",
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    session = oracles.onnxruntime_session(model)
    return lambda arrays: session.run(None, {x.name: a for x, a in zip(inputs, arrays) if x})
