"""A builder that knows the rules. Legalizing, differentiating and running all subclass it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import onnx

from legato.errors import ModelError, UnsupportedError
from legato.frontends import reader, writer
from legato.ir import Builder, Module, Node, Tensor, dims, limits, primitives, schemas
from legato.ir.control import Subgraph
from legato.legalize import registry
from legato.legalize.opsets.upgrade import upgrade

DEEPEST = 48  # rules and functions within each other


class CircularRules(ModelError):
    pass


class Lowerer(Builder):
    """As it is, it keeps every node and only respells old ones. Subclasses override `refuses`."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        self.is_probing = False  # whether it is lowering a node only to learn its types
        self._under_way: list[str] = []
        self._emitted = 0  # by rules, for the node that is being replayed

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        self._emitted = 0
        super().replay_node(old, mapping)

    def ops(self, op: str, outputs: int, /, *inputs: Tensor | None, **attrs: Any) -> list[Tensor]:
        self._emitted = self._emitted + 1 if self._under_way else 0
        if self._emitted > limits.MOST_RULE_NODES:
            raise UnsupportedError(f"it would take over {limits.MOST_RULE_NODES:,} nodes")
        return super().ops(op, outputs, *inputs, **attrs)

    def refuses(self, node: Node) -> str | None:
        return node.defect or ("it is spelled for an old opset" if node.is_legacy else None)

    def objection(self, node: Node) -> str | None:
        if not self.is_probing:
            return self.refuses(node)
        return Lowerer.refuses(self, node) if primitives.is_primitive(node) else "not a primitive"

    def accepts(self, op: str, /, *inputs: Tensor | None, **attrs: object) -> bool:
        """Whether such a node would stay. A rule asks in order to rewrite no deeper than needed."""
        return self.objection(self.draft(op, 1, *inputs, **attrs)) is None

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        if len(ops := self._under_way) > DEEPEST:
            circle = ops[len(ops) - 1 - ops[::-1].index(node.op) :] if node.op in ops else ops
            path = " -> ".join([*circle, node.op])
            raise CircularRules(f"rules or functions rewrite each other in a circle: {path}")
        self._under_way.append(node.op)
        try:
            return self.rewrite(node)
        finally:
            self._under_way.pop()

    def rewrite(self, node: Node) -> Sequence[Tensor | None]:
        schema = schemas.schema(node.op)
        if node.is_legacy or (node.defect and schema and not schema.deprecated):
            return upgrade(self, node)
        function = self.module.function(node)
        if function is None or registry.has_user_lowering(node.op):
            for rule in registry.rules_for(node.op):
                if (results := rule(self, node)) is not None:
                    return results
        if function is None and not primitives.is_primitive(node):
            function = _schema_body(node)
        if function is None:
            raise UnsupportedError(self.lacks_rule(node))
        body = reader.read_function(function, node, self.module.opset)
        given = {x: node.input(i) for i, x in enumerate(body.inputs)}
        return self.replay(body, {x: value for x, value in given.items() if value is not None})

    @staticmethod
    def lacks_rule(node: Node) -> str:
        if not node.domain and schemas.schema(node.op) is None:
            return f"{node.op} is an unknown op"
        if node.domain and not registry.rules_for(node.op):
            return f"{node.op} is an unknown op; write a lowering for it and pass it with --rules"
        return f"no rule rewrites this {node.op_type}"

    def describe(self, node: Node) -> None:
        """An op's formula is also its type rule: lower it into a scope that is thrown away."""
        if node.refusal is None:
            probing, self.is_probing = self.is_probing, True
            try:
                with self.scope(), contextlib.suppress(UnsupportedError):
                    for output, result in zip(node.outputs, self.lower(node)):
                        if output is not None and result is not None:
                            output.learn(result)
            finally:
                self.is_probing = probing
        if any(y.known_shape is None for y in node.results()):
            _describe_without_rule(node)


def _bare_proto(node: Node) -> onnx.NodeProto:
    """The node alone, with its inputs and outputs named by position."""
    inputs = ["" if x is None else f"x{i}" for i, x in enumerate(node.inputs)]
    outputs = ["" if y is None else f"y{i}" for i, y in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs)
    proto.attribute.extend(writer.write_attribute(node, *entry) for entry in node.attrs.items())
    return proto


def _schema_body(node: Node) -> onnx.FunctionProto | None:
    """The function body that ONNX itself gives for an op, if there is one."""
    schema: Any = schemas.schema(node.op)  # its stubs lack the functions
    if schema is None or any(isinstance(value, Subgraph) for value in node.attrs.values()):
        return None
    if schema.has_context_dependent_function:
        types = [
            onnx.TypeProto() if x is None else writer.value_info("", x).type for x in node.inputs
        ]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                _bare_proto(node).SerializeToString(),
                [kind.SerializeToString() for kind in types],
            )
        except (RuntimeError, onnx.shape_inference.InferenceError):
            return None
    elif schema.has_function:
        body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function if function.node else None


def _describe_without_rule(node: Node) -> None:
    """Take the dtypes and ranks from ONNX's inference, or else from what the file declares."""
    inferred = {}
    if schema := schemas.schema(node.op, node.opset):
        given = {f"x{i}": x for i, x in enumerate(node.inputs) if x is not None}
        types = {name: writer.value_info(name, x).type for name, x in given.items()}
        with contextlib.suppress(Exception):  # it raises many kinds, and any means "not known"
            inferred = onnx.shape_inference.infer_node_outputs(schema, _bare_proto(node), types)
    for index, y in enumerate(node.outputs):
        if y is None or y.known_shape is not None:
            continue
        if (kind := inferred.get(f"y{index}")) is not None and kind.tensor_type.HasField("shape"):
            y.learn(reader.declared_type(onnx.ValueInfoProto(type=kind)))
        elif y.declared is not None:
            declared = reader.declared_type(y.declared)
            y.known_dtype = declared.known_dtype
            y.known_shape = declared.known_shape and tuple(dims.unknown() for _ in declared.shape)
        elif kind is not None and kind.tensor_type.elem_type:
            y.known_dtype = reader.declared_type(onnx.ValueInfoProto(type=kind)).known_dtype
