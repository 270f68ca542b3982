"""A graph of builtins as the bytes of a `.tflite` file."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from legato.errors import UnsupportedError
from legato.frontends.files import require_litert
from legato.ir import Dim, Graph, Node, Tensor, dims
from legato.ir.graph import fresh_name
from legato.litert.integers.codes import Codes
from legato.litert.translator import LONGEST
from legato.litert.versions import version

SIGNATURE = "serving_default"
INLINE_LIMIT = 2**31 - 2**27  # bytes of weights. A flatbuffer ends at 2 GB, and the nodes need room
_ALIGNMENT = 16
_SMALLEST_OUTSIDE = 1024  # bytes
_LAST_SHORT_CODE = 127  # that fits the byte in which old readers look for a builtin
# The tables of options that are not named for their builtins.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "Reducer"),
    "RANDOM_UNIFORM": "Random",
}
# The options that are written as words, and the enumerations of those.
_WORDS = {
    "fusedActivationFunction": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "outType": "TensorType",
    "outputType": "TensorType",
    "padding": "Padding",
}


@functools.cache
def schema() -> Any:
    require_litert()
    return importlib.import_module("ai_edge_litert.schema_py_generated")


@functools.cache
def _options_table(builtin: str) -> str:
    wanted = f"{_OPTIONS.get(builtin, builtin.replace('_', ''))}Options".lower()
    return next((name for name in vars(schema().BuiltinOptions) if name.lower() == wanted), "NONE")


class _Buffer:
    """The schema's own class does not align its data, and kernels read that in place."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.offset = 0  # in the file, if the data follows the flatbuffer

    def Pack(self, builder: Any) -> int:
        s = schema()
        if self.offset or not self.data.size:
            return s.BufferT(offset=self.offset, size=self.data.size).Pack(builder)
        builder.Prep(_ALIGNMENT, self.data.size)
        return s.BufferT(self.data).Pack(builder)


class Flatbuffer:
    """`example` gives the size at which a symbolic axis is stored, until the caller resizes it."""

    def __init__(
        self, graph: Graph, example: Callable[[Dim], int], metadata: Mapping[str, str]
    ) -> None:
        self.s, self.example = schema(), example
        self.buffers = [_Buffer(np.zeros(0, np.uint8))]  # the first is that of computed tensors
        self.subgraphs: list[Any] = []
        self.codes: dict[tuple[str, int], int] = {}
        self._by_content: dict[bytes, int] = {}
        self._by_tensor: dict[Tensor, int] = {}
        inputs, outputs = [str(x.name) for x in graph.inputs], [str(y.name) for y in graph.outputs]
        self._names = {*inputs, *outputs}
        self._ends = dict(
            zip([*graph.inputs, *(y.tensor for y in graph.outputs)], inputs + outputs)
        )
        main = self.subgraphs[self._subgraph(graph, [], "main")]
        ends = (
            list(map(self.s.TensorMapT, names, indices))
            for names, indices in ((inputs, main.inputs), (outputs, main.outputs))
        )
        self.signature = self.s.SignatureDefT(*ends, SIGNATURE, 0)
        self.metadata = [
            self.s.MetadataT(f"onnx:{key}", self._buffer(np.frombuffer(text.encode(), np.uint8)))
            for key, text in metadata.items()
        ]

    def _subgraph(
        self, graph: Graph, outer: Sequence[Tensor], name: str, passes: bool = False
    ) -> int:
        """Its index. It takes the `outer` tensors as more inputs, and a loop `passes` them on."""
        index, result = len(self.subgraphs), self.s.SubGraphT([], name=name, operators=[])
        self.subgraphs.append(result)
        places: dict[Tensor | None, int] = {None: -1}

        def listed(tensors: Sequence[Tensor]) -> list[int]:
            for x in tensors:
                if x not in places:
                    places[x] = len(result.tensors)
                    result.tensors.append(self._tensor(x, x in graph.inputs))
            return [places[x] for x in tensors]

        result.inputs = listed([*graph.inputs, *outer])
        for node in graph.nodes:
            if node.op != "Constant":
                result.operators.append(self._operator(node, listed))
        result.outputs = listed([*(y.tensor for y in graph.outputs), *(outer if passes else ())])
        return index

    def _operator(self, node: Node, listed: Callable[[Sequence[Tensor]], list[int]]) -> Any:
        s, builtin = self.s, node.op_type
        read = (x for body in node.subgraphs() for x in body.captures() if x.value is None)
        outer, options = list(dict.fromkeys(read)), dict(node.attrs)
        for name, value in options.items():
            if isinstance(value, Graph):
                title = f"{node.origin}/{name.removesuffix('SubgraphIndex')}"
                options[name] = self._subgraph(value, outer, title, name.startswith("body"))
            elif name in _WORDS:
                options[name] = getattr(getattr(s, _WORDS[name]), value)
        spare = [Tensor(x.dtype, x.shape) for x in outer if builtin == "WHILE"]
        table = _options_table(builtin)
        return s.OperatorT(
            self.codes.setdefault((builtin, version(node)), len(self.codes)),
            listed([*node.inputs, *outer]),
            listed([*node.outputs, *spare]),
            getattr(s.BuiltinOptions, table),
            None if table == "NONE" else getattr(s, f"{table}T")(**options),
        )

    def _tensor(self, x: Tensor, is_input: bool) -> Any:
        name = self._ends.get(x) or fresh_name(_name(x), self._names)
        kind = getattr(self.s.TensorType, x.dtype.name.upper(), None)
        if kind is None or (x.dtype.kind == "V" and x.dtype.itemsize == 1):
            raise UnsupportedError(f"'{name}' is {x.dtype}, which LiteRT does not compute in")
        shape = [self.example(n) for n in x.shape]
        if max(shape, default=0) > LONGEST:
            raise UnsupportedError(f"'{name}' has the shape {dims.show(x.shape)}, beyond int32")
        signature = None if x.is_static else [n if isinstance(n, int) else -1 for n in x.shape]
        if x.value is not None and x not in self._by_tensor:
            self._by_tensor[x] = self._buffer(x.value)
        buffer = self._by_tensor.get(x, 0)
        tensor = self.s.TensorT(shape, kind, buffer, name, shapeSignature=signature, hasRank=True)
        if isinstance(x, Codes):
            tensor.quantization = self.s.QuantizationParametersT(
                scale=x.scales, zeroPoint=np.array(x.zeros), quantizedDimension=x.axis
            )
        return tensor

    def _buffer(self, array: np.ndarray) -> int:
        """Equal ones are stored once, as are a table of embeddings and the layer tied to it."""
        little = np.ascontiguousarray(array if np.little_endian else array.byteswap())
        data = little.reshape(-1).view(np.uint8)
        index = self._by_content.setdefault(xxhash.xxh3_128_digest(data.data), len(self.buffers))
        if index == len(self.buffers):
            self.buffers.append(_Buffer(data))
        return index

    def chunks(self) -> Iterator[Any]:
        """Weights that pass the limit follow the flatbuffer, which then holds their offsets."""
        outside = []
        if sum(buffer.data.size for buffer in self.buffers) > INLINE_LIMIT:
            outside = [buffer for buffer in self.buffers if buffer.data.size >= _SMALLEST_OUTSIDE]
        for buffer in outside:
            buffer.offset = 1  # any but the default takes the room of the true one
        end = len(head := self._packed())
        for buffer in outside:
            buffer.offset = end + -end % _ALIGNMENT
            end = buffer.offset + buffer.data.size
        yield (head := self._packed()) if outside else head
        end = len(head)
        for buffer in outside:
            yield from (bytes(buffer.offset - end), buffer.data.data)
            end = buffer.offset + buffer.data.size

    def _packed(self) -> memoryview:
        import flatbuffers

        s, codes = self.s, []
        for builtin, number in self.codes:
            code = getattr(s.BuiltinOperator, builtin)
            codes.append(s.OperatorCodeT(min(code, _LAST_SHORT_CODE), None, number, code))
        model = s.ModelT(3, codes, self.subgraphs, "Legato", self.buffers)
        model.metadata, model.signatureDefs = self.metadata, [self.signature]
        inline = sum(buffer.data.size + 64 for buffer in self.buffers if not buffer.offset)
        builder = flatbuffers.Builder(inline + 2**20)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return memoryview(builder.Bytes)[builder.Head() :]


def _name(x: Tensor) -> str:
    if x.name or x.node is None or x.node.op == "Constant":
        return x.name or "constant"
    return f"{x.node.origin}/{x.node.op_type}"
