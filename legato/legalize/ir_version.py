"""Keeping a file within an IR version: a target's, or that of the engines of its opset's time."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import onnx
from google.protobuf.message import Message

from legato.errors import UnsupportedError, warn
from legato.frontends import writer
from legato.ir import DType, Module

_ML = "ai.onnx.ml"
# Fields that change no result, by the IR version that brought them. The model's own metadata and
# a graph's `value_info` are older, and are held apart from the messages that are searched.
_NOTES = {"metadata_props": 10, "value_info": 10, "device_configurations": 11}


def fit_opsets_time(module: Module) -> None:
    """Only what the model computes with may ask for a later IR version than its opset did."""
    if _ML in module.opsets and not module.functions:
        module.opsets[_ML] = _oldest_ml_opset(module)
    opsets = [onnx.helper.make_opsetid(*entry) for entry in module.opsets.items()]
    own = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    _drop_notes(module, max([own, *map(writer.ir_version_of, _dtypes(module))]))


def fit_ir_version(module: Module, highest: int) -> None:
    for dtype in _dtypes(module):
        if (needed := writer.ir_version_of(dtype)) > highest:
            raise UnsupportedError(f"{dtype} needs IR version {needed}; the target has {highest}")
    _drop_notes(module, highest)
    if writer.write_model(module, store=lambda *_: None).ir_version > highest:
        module.header.ir_version = highest


def _dtypes(module: Module) -> set[DType]:
    tensors = (x for graph in module.graph.graphs() for x in graph.tensors())
    return {x.known_dtype for x in tensors if x.known_dtype is not None}


def _oldest_ml_opset(module: Module) -> int:
    """In which its ops are still the same ones."""
    given = module.opsets[_ML]
    ops = {node.op_type for node in module.graph.walk() if node.domain == _ML}
    try:
        return max((onnx.defs.get_schema(op, given, _ML).since_version for op in ops), default=1)
    except onnx.defs.SchemaError:
        return given


def _drop_notes(module: Module, version: int) -> None:
    """In place, so the module must be fresh from a pass. Its messages are still the source's."""
    fields = [name for name, since in _NOTES.items() if since > version]
    is_dropped = False

    def bare(proto: Any) -> Any:
        nonlocal is_dropped
        if proto is not None and any(_holders(proto, fields)):
            proto, is_dropped = copy.deepcopy(proto), True
            for holder, name in list(_holders(proto, fields)):
                holder.ClearField(name)
        return proto

    for graph in module.graph.graphs():
        graph.header = bare(graph.header)
        graph.outputs = [y._replace(declared=bare(y.declared)) for y in graph.outputs]
        for node in graph.nodes:
            node.proto = bare(node.proto)
        for x in graph.tensors():
            x.declared = bare(x.declared)
    module.functions = {key: bare(function) for key, function in module.functions.items()}
    if "device_configurations" in fields and module.header.configuration:
        module.header.ClearField("configuration")
        is_dropped = True
    if is_dropped:
        warn(f"IR version {version} has no metadata on nodes and tensors, so that is dropped")


def _holders(message: Message, fields: Collection[str]) -> Iterator[tuple[Message, str]]:
    """Each message, at any depth, in which one of the fields is set, and that field."""
    for field, value in message.ListFields():
        if field.name in fields:
            yield message, field.name
        elif field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from _holders(part, fields)
