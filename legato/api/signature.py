"""What a model says of itself, under the names that onnxruntime gives these things."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from legato.frontends import writer
from legato.ir import Graph, Module, Tensor


@dataclass(frozen=True)
class Argument:
    """An input or output. A dimension is a size, a name, or None where nothing is known."""

    name: str
    type: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, name: str, tensor: Tensor, declared: onnx.ValueInfoProto | None) -> Argument:
        info = (
            declared if declared and declared.HasField("type") else writer.value_info(name, tensor)
        )
        kind = info.type.tensor_type
        fields = ((dim, dim.WhichOneof("value")) for dim in kind.shape.dim)
        shape = [getattr(dim, field) if field else None for dim, field in fields]
        return cls(name, _type_name(info.type), shape if kind.HasField("shape") else None)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        return f"{self.name}: {self.type}" + ("" if self.shape is None else f"[{sizes}]")


def _type_name(kind: onnx.TypeProto) -> str:
    """As in `tensor(float)` or `seq(map(int64,tensor(float)))`."""
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
    return f"tensor({_element(kind.tensor_type.elem_type)})"


def _element(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()


def inputs_of(graph: Graph, with_default: bool = False) -> list[Argument]:
    inputs = (x for x in graph.inputs if (x.default is not None) == with_default)
    return [Argument.of(str(x.name), x, x.declared) for x in inputs]


def outputs_of(graph: Graph) -> list[Argument]:
    return [Argument.of(str(y.name), y.tensor, y.declared) for y in graph.outputs]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, module: Module) -> ModelMetadata:
        model, graph = module.header, module.graph.header or onnx.GraphProto()
        return cls(
            producer_name=model.producer_name,
            graph_name=graph.name,
            domain=model.domain,
            description=model.doc_string,
            graph_description=graph.doc_string,
            version=model.model_version,
            custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        )
