"""A builder that knows the rules. Legalizing, differentiating and running all subclass it."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from legato.errors import UnsupportedError
from legato.frontends import reader, writer
from legato.ir import Builder, Module, Node, Tensor, dims, limits, primitives, schemas, traits
from legato.ir.control import Subgraph, is_list, passes_lists, reads
from legato.ir.tensor import UnknownType
from legato.lowerings import domains, functions, registry, validity
from legato.lowerings.opsets.upgrade import upgrade
from legato.messages import shell_word

# What a formula raises on operands that it was not written for, and also when it has a bug.
_CONFUSED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Lowerer(Builder):
    """As it is, it keeps every node and only respells old ones. Subclasses override `refuses`."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module
        self.unwanted: str | None = None  # an op that it refuses for the time being
        self._emitted = 0  # by rules, for the node that is being replayed
        self._first_rules: list[registry.Rule] = []  # those under way

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        self._emitted = 0
        domains.require_domain(self.module, old, "lowering", registry.has_user_lowering)
        if old.defect or (old.proto is not None and (self._under_way or old.subgraphs())):
            validity.check_structure(old)  # the reader's check passed the others
        try:
            super().replay_node(old, mapping)
        except _CONFUSED:
            validity.check_types(replace(old, inputs=tuple(mapping.get(x, x) for x in old.inputs)))
            raise

    def ops(self, op: str, outputs: int, /, *inputs: Tensor | None, **attrs: Any) -> list[Tensor]:
        self._emitted = self._emitted + 1 if self._under_way else 0
        if self._emitted > limits.MOST_RULE_NODES:
            raise UnsupportedError(f"it would take over {limits.MOST_RULE_NODES:,} nodes")
        return super().ops(op, outputs, *inputs, **attrs)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        if node.domain and (node.op == traits.GRADIENT or self._passes_a_graph(node)):
            return self._lower_within_limit(node)
        if node.op == "Loop":  # its count and condition may be blank, but must be there
            node.inputs = (node.input(0), node.input(1), *node.inputs[2:])  # type: ignore[arg-type]
        if node.op == "If" and node.inputs[0].is_constant and any(map(is_list, reads(node))):
            verbatim = verbatim and self.keeps_lists()  # a dead branch may hold on to the list
        is_open = node.op == "Loop" or (node.op == "If" and not node.inputs[0].is_constant)
        if is_open and passes_lists(node) and not self.keeps_lists():
            with contextlib.suppress(UnsupportedError):
                return Lowerer.lower(self, node)
        return super().add(node, verbatim)

    def _passes_a_graph(self, node: Node) -> bool:
        """To a function, within which it could not see the constants that a builder shares."""
        has_graph = any(isinstance(value, Subgraph) for value in node.attrs.values())
        return has_graph and self.module.function(node) is not None

    def keeps_lists(self) -> bool:
        """Whether lists may pass through a Loop or an If."""
        if getattr(self, "opset", schemas.NEWEST) < 13:
            return False
        return all(self.accepts(op, Tensor(), Tensor()) for op in ("SequenceInsert", "SequenceAt"))

    def refuses(self, node: Node) -> str | None:
        if node.op == self.unwanted:
            return "it is not wanted here"
        return node.defect or ("it is spelled for an old opset" if node.is_legacy else None)

    def accepts(self, op: str, /, *inputs: Tensor | None, **attrs: object) -> bool:
        """Whether such a node would stay. A rule asks in order to rewrite no deeper than needed."""
        return self.refuses(self.draft(op, 1, *inputs, **attrs)) is None

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        schema = schemas.schema(node.op)
        if node.is_legacy or (node.defect and schema and not schema.deprecated):
            return upgrade(self, node)
        function = self.module.function(node)
        if function is None or registry.has_user_lowering(node.op):
            for rule in registry.rules_for(node.op):
                if (results := self._apply(rule, node)) is not None:
                    return results
        if function is None and not primitives.is_primitive(node):
            function = _schema_body(node)
        if function is None:
            raise UnsupportedError(self.lacks_rule(node))
        body = reader.read_function(function, node, self.module.opset)
        given = {x: node.input(i) for i, x in enumerate(body.inputs)}
        return self.replay(body, {x: value for x, value in given.items() if value is not None})

    def _apply(self, rule: registry.Rule, node: Node) -> Sequence[Tensor | None] | None:
        """A `first` rule emits a near twin of its node. If that leads back here, it was refused."""
        if rule.priority != 1:
            return rule(self, node)
        if rule in self._first_rules:
            return None
        self._first_rules.append(rule)
        try:
            return rule(self, node)
        finally:
            self._first_rules.pop()

    @staticmethod
    def lacks_rule(node: Node) -> str:
        if not node.domain and schemas.schema(node.op) is None:
            return f"{node.op} is an unknown op"
        if node.op == "ai.onnx.ml::ZipMap":
            remedy = f"cut it off by `convert --outputs {shell_word(node.inputs[0].name)}`"
            return f"ZipMap gives maps, not tensors; {remedy}"
        if node.domain and not registry.rules_for(node.op):
            return f"{node.op} is an unknown op; write a lowering for it and pass it with --rules"
        return f"no rule rewrites this {node.op_type}"

    def describe(self, node: Node) -> None:
        """An op's formula is also its type rule: lower it in a builder that is thrown away."""
        if node.refusal is None:
            _Scratch(self, node).type_outputs()
        if any(y.known_shape is None for y in node.results()):
            _describe_without_rule(node)


def refusal(headline: str, g: Lowerer, nodes: Iterable[Node]) -> UnsupportedError:
    """Lists the nodes. Those that only failed for want of another's types are left out."""
    nodes = list(nodes)
    causes = [node for node in nodes if not isinstance(node.refusal, UnknownType)] or nodes
    lines = {f"  {node.label}: {g.refuses(node)}, and {node.refusal}": None for node in causes}
    return UnsupportedError("\n".join([f"{headline}:", *lines]))


class _Unlister(Lowerer):
    verbatim = True

    def refuses(self, node: Node) -> str | None:
        if self.module.function(node) is not None and not registry.has_user_lowering(node.op):
            return "its body may hold a list"
        is_about_list = "Sequence" in node.op and node.op != "ReverseSequence"
        return "it is about a list" if is_about_list or "Optional" in node.op else None


def without_lists(module: Module) -> Module:
    return replace(module, graph=_Unlister(module).rebuild(module.graph))


def without_carried_lists(module: Module) -> Module:
    """With every tensor typed. The runtime could not do this, as it types a node only late."""
    within = set[str]().union(*map(functions.ops_within, module.functions.values()))
    loops = (node for node in module.graph.walk() if node.op == "Loop")
    if not {"Loop", "SequenceInsert"} <= within and not any(map(passes_lists, loops)):
        return module
    return without_lists(module)


class ToPrimitives(Lowerer):
    def refuses(self, node: Node) -> str | None:
        return super().refuses(node) if primitives.is_primitive(node) else "it is not a primitive"


class _Scratch(ToPrimitives):
    """Lowers one node of another builder to primitives, on stand-ins for that builder's tensors."""

    def __init__(self, outer: Lowerer, node: Node) -> None:
        super().__init__(outer.module)
        self.outer, self.node = outer, node
        self.origin, self.trusts_shapes = outer.origin, outer.trusts_shapes
        # Work on weights is wasted unless the result can be a constant.
        first = node.input(0)
        self.fold_weights = outer.fold_weights and first is not None and first.is_constant
        self._stand_ins: dict[Tensor | None, Any] = {None: None}

    def recall(self, key: Hashable) -> Any:
        """The other builder's symbols can be read here too."""
        if isinstance(key, dims.Symbol) and (source := self.outer.recall(key)):
            tensor, axis = source
            return self._stand_in(tensor), axis
        return super().recall(key)

    def type_outputs(self) -> None:
        with self.scope(), contextlib.suppress(UnsupportedError):
            results = self._lower_within_limit(self._twin(self.node))
            for output, result in zip(self.node.outputs, results):
                if output is not None and result is not None:
                    output.learn(result)

    def _twin(self, node: Node) -> Node:
        attrs = dict(node.attrs)
        for name, body in node.attrs.items():
            if isinstance(body, Subgraph):
                outer = {x: self._stand_in(body.outer.get(x, x)) for x in body.graph.captures()}
                attrs[name] = replace(body, g=self, outer=outer)
            elif callable(body):
                raise UnsupportedError("its body emits into another builder")
        return replace(node, inputs=tuple(map(self._stand_in, node.inputs)), attrs=attrs)

    def _stand_in(self, x: Any) -> Tensor:
        """A sequence or an optional keeps the nodes that made it, since rules look through them."""
        chain, link = [], x
        while link not in self._stand_ins:
            chain.append(link)
            link = link.node.input(0) if _is_container(link) else None
        for old in reversed(chain):  # without recursion, as a sequence may have had many edits
            new = self._stand_ins[old] = Tensor(name=old.name)
            new.learn(old)
            new.g, new.node = self, self._twin(old.node) if _is_container(old) else None
        return self._stand_ins[x]


def _is_container(x: Tensor) -> bool:
    op = x.node.op if x.node and x.known_dtype is None else ""
    return op == "Identity" or "Sequence" in op or "Optional" in op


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
                validity.bare_proto(node).SerializeToString(),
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
    if schemas.schema(node.op, node.opset):
        with contextlib.suppress(Exception):  # it raises many kinds, and any means "not known"
            inferred = validity.inferred_types(node)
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
