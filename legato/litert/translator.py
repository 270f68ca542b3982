"""The builder that turns legal nodes into LiteRT's builtins.

A builtin is a node such as `litert::CONV_2D`, whose attributes are its options in the schema's
spelling. A rule gives it its types. Whatever else a rule emits is translated in turn.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from legato.errors import UnsupportedError
from legato.ir import Dim, DType, Expr, Module, Node, Tensor, dims, primitives
from legato.ir.dims import Symbol
from legato.ir.dtypes import INT32
from legato.litert.table import entries
from legato.lowerings.lowerer import Lowerer

DOMAIN = "litert"
HIGHEST_RANK = 6  # of the layers and softmaxes that XNNPACK takes
LONGEST = 2**31 - 1  # of an axis, since sizes are int32


def made_by(x: Tensor, *builtins: str) -> Node | None:
    node = x.node
    return node if node and node.domain == DOMAIN and node.op_type in builtins else None


class Translator(Lowerer):
    """It translates `only` some ops, or else all."""

    fold_weights = True

    def __init__(self, module: Module, only: Container[str] | None = None) -> None:
        super().__init__(module)
        self.only = only
        self.counters: set[Tensor] = set()  # of loops

    def refuses(self, node: Node) -> str | None:
        if node.op in primitives.FREE or node.domain == DOMAIN:
            return None
        return f"{node.op} is no builtin" if self.only is None or node.op in self.only else None

    def describe(self, node: Node) -> None:
        super().describe(node)
        if node.op == "DequantizeLinear":  # weights stay quantized
            node.output.value = None

    def lower(self, node: Node) -> Sequence[Tensor | None]:
        entry = entries().get(node.op)
        results = entry.rule(self, node) if entry else None
        if results is None:
            return super().lower(node)
        if (y := results[0]) is not None and y.value is None and y.content is None:
            y.content = None if node.output is None else node.output.content
        return results

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        if old.domain != DOMAIN:
            return super().replay_node(old, mapping)
        inputs = [mapping.get(x, x) for x in old.inputs]
        with self.on_behalf_of(old.origin):
            results = self.builtins(old.op_type, inputs, old.outputs, **old.attrs)
        mapping.update(zip(old.outputs, map(self._inherit, old.outputs, results)))

    def builtins(
        self, name: str, inputs: Sequence[Tensor | None], types: Sequence[Tensor], **options: Any
    ) -> list[Tensor]:
        """Emit a builtin whose results have the dtypes and shapes of `types`."""
        node = self.draft(f"{DOMAIN}::{name}", len(types), **options)
        node.inputs, node.is_typed = tuple(inputs), True  # type: ignore[arg-type]
        for y, like in zip(node.outputs, types):
            y.known_dtype, y.known_shape = like.dtype, like.shape
        # Sharing stops at a subgraph, whose shapes LiteRT can foresee only from its own nodes.
        key = node.op, node.inputs, tuple(node.attrs.items()), node.output.dtype
        shared = {} if name.startswith("RANDOM") else self._scopes[-1].shared
        if key not in shared:
            self.attach(node)
            shared[key] = node.outputs
        return list(shared[key])

    def builtin(
        self,
        name: str,
        *inputs: Tensor | None,
        shape: Sequence[Dim] | None = None,
        dtype: DType | None = None,
        **options: Any,
    ) -> Tensor:
        """One with a single result, by default of the first input's dtype and shape."""
        x: Any = inputs[0]
        like = Tensor(x.dtype if dtype is None else dtype, x.shape if shape is None else shape)
        return self.builtins(name, inputs, [like], **options)[0]

    def typed(self, op: str, *inputs: Tensor | None, **attrs: Any) -> Node:
        """A node with the type of its result, which is not emitted."""
        node = self.draft(op, 1, *inputs, **attrs)
        self.give_types(node)
        return node

    def int32(self, values: Any) -> Tensor:
        return self.const(np.asarray(values, INT32))

    def shape_of(self, x: Tensor) -> Tensor:
        """As an int32 vector."""
        if x.is_static:
            return self.int32(x.shape)
        return self.builtin("SHAPE", x, shape=[x.rank], dtype=INT32, outType="INT32")

    def lengths(self, shape: Sequence[Dim]) -> Tensor:
        """Dimensions as an int32 vector, from ops that LiteRT computes before the run."""
        if dims.is_static(shape):
            return self.int32([min(max(int(n), -LONGEST), LONGEST) for n in shape])
        atoms = (n.symbol for n in shape if isinstance(n, Expr) and n.symbol and n.symbol.is_atom)
        for x, _ in map(self.source, atoms):
            if x.shape == tuple(shape):
                return self.shape_of(x)
        scalars = map(self.length, shape)
        return self.builtin("PACK", *scalars, shape=[len(shape)], valuesCount=len(shape), axis=0)

    def length(self, dim: Dim) -> Tensor:
        """A dimension as an int32 scalar."""
        if not isinstance(dim, Expr):
            return self.int32(min(max(dim, -LONGEST), LONGEST))
        if max(map(abs, dim.terms.values())) > LONGEST // 2:  # a bound that stands for "the end"
            return self.size(dim).clip(-LONGEST, LONGEST).astype(INT32)
        terms = []
        for monomial, factor in sorted(dim.terms.items(), key=str):
            factors = [*map(self._length_of, monomial), self.int32(factor)]
            terms.append(functools.reduce(Tensor.__mul__, factors))
        return functools.reduce(Tensor.__add__, terms)

    def _length_of(self, symbol: Symbol) -> Tensor:
        if symbol.is_atom:
            x, axis = self.source(symbol)
            bounds = (self.int32([n]) for n in (axis, axis + 1, 1))
            return self.builtin(
                "STRIDED_SLICE", self.shape_of(x), *bounds, shape=(), shrinkAxisMask=1
            )
        a, *others = map(self.length, symbol.args)
        for b in others:
            if symbol.kind == "//":
                a = self.builtin("FLOOR_DIV", a, b if b.is_constant else self.maximum(b, 1))
            elif symbol.kind == "broadcast":  # the larger one, unless the other is 0
                a = self.minimum(self.maximum(a, b), self.minimum(self.minimum(a, b), 1) * LONGEST)
            else:
                a = self.maximum(a, b) if symbol.kind == "max" else self.minimum(a, b)
        return a

    def copy(self, x: Tensor) -> Tensor:
        """A tensor of its own with the same elements, since LiteRT has no identity."""
        if x.is_static and x.shape != (0,):  # which as an option stands for a scalar
            node = self.draft(f"{DOMAIN}::RESHAPE", 1, x, newShape=x.shape)
        else:
            node = self.draft(f"{DOMAIN}::RESHAPE", 1, x, self.shape_of(x))
        node.output.known_dtype, node.output.known_shape = x.dtype, x.shape
        self.attach(node)
        return node.output

    def distinct(self, results: Sequence[Tensor], passed: Sequence[Tensor] = ()) -> list[Tensor]:
        """Outputs for the graph under construction: each is made by a node of it, and listed once.

        A loop's body may also leave one of the inputs that are `passed` in its place.
        """
        fresh, outputs = {y for node in self.nodes for y in node.outputs}, []
        for index, y in enumerate(results):
            if y.known_dtype is None or y.known_shape is None:
                raise UnsupportedError("LiteRT passes on only tensors whose rank is known")
            is_in_place = index < len(passed) and passed[index] is y
            outputs.append(y if y in fresh or is_in_place else self.copy(y))
            fresh.discard(y)
        return outputs
