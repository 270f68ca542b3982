"""The builder that gives each growing axis its greatest length."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from legato.convert.cache.lengths import Lengths
from legato.errors import UnsupportedError
from legato.ir import Dim, Expr, Module, Node, Operand, Tensor, dims, traits
from legato.ir.dims import Symbol
from legato.lowerings.lowerer import Lowerer

# It gets the old node, whose tensors have their true sizes, and that node's new inputs.
Rule = Callable[..., Tensor | Sequence[Tensor | None]]
RULES: dict[str, Rule] = {}


def padding_rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


class Padder(Lowerer):
    verbatim = True
    past: Tensor  # the number of past tokens, as a vector

    def __init__(self, module: Module, lengths: Lengths) -> None:
        super().__init__(module)
        self.lengths = lengths
        self.caches: dict[Tensor, Tensor] = {}  # each old input, and its twin at full length
        self.zero_padded: set[Tensor] = set()  # the old tensors whose twins' padding is all 0

    def _symbol(self, symbol: Symbol) -> Tensor:
        """So `sizes` gives true lengths."""
        return self.past if symbol == self.lengths.past.symbol else super()._symbol(symbol)

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        given = [y.tensor for body in old.subgraphs() for y in body.outputs]
        if not self.lengths.touches([*old.inputs, *given]):
            return super().replay_node(old, mapping)
        with self.on_behalf_of(old.origin):
            if old.subgraphs():
                self._require_plain_bodies(old, given)
                return super().replay_node(old, mapping)
            results = self._padded(old, [mapping.get(x, x) for x in old.inputs])
            for before, after in zip(old.outputs, results):
                if before is not None and after is not None:
                    mapping[before] = self.assume(after, self.lengths.padded_shape(before))

    def _padded(self, old: Node, inputs: list[Tensor]) -> Sequence[Tensor | None]:
        if (content := old.output.content) is not None and all(map(self._is_at_hand, content.flat)):
            sizes = self.sizes(map(self.lengths.settled, content.flat))
            return [self.reshape(sizes, content.shape).astype(old.output.dtype)]
        if old.op not in RULES or old.refusal is not None:
            raise old.refusal or self.cannot(old)
        self._require_known_sizes(old)
        results = RULES[old.op](self, old, *inputs)
        return [results] if isinstance(results, Tensor) else results

    def _is_at_hand(self, dim: Dim) -> bool:
        atoms = dim.atoms - self.lengths.past.atoms if isinstance(dim, Expr) else ()
        return all(map(self.recall, atoms))

    def _require_known_sizes(self, old: Node) -> None:
        """A size that inference has given up on may grow unseen."""
        tensors = [x for x in (*old.inputs, *old.outputs) if x is not None]
        is_typed = all(x.known_shape is not None for x in tensors)
        if not is_typed or not all(self._is_at_hand(n) for x in tensors for n in x.shape):
            raise UnsupportedError(f"cannot tell how the sizes of this {old.op} follow the cache's")

    def _require_plain_bodies(self, old: Node, results: Sequence[Tensor]) -> None:
        if any(map(self.lengths.has_padding, [*old.inputs, *results, *old.outputs])):
            if old.op != "If":
                raise self.cannot(old)
            self._require_known_sizes(old)
        elif old.op not in traits.CONTROL_FLOW:
            raise self.cannot(old)

    @staticmethod
    def cannot(node: Node) -> UnsupportedError:
        return UnsupportedError(f"this {node.op_type} works along the cache, which cannot be fixed")

    def again(self, old: Node, *inputs: Tensor | None) -> list[Tensor | None]:
        """The same node on other inputs."""
        twins: dict[Tensor, Tensor] = {}
        super().replay_node(replace(old, inputs=inputs), twins)  # type: ignore[arg-type]
        for twin in twins.values():
            twin.declared = None
        return [twins.get(y) for y in old.outputs]

    def count(self, dim: Dim, dtype: Any = "int64") -> Tensor:
        """A true length, as a scalar."""
        return self.tensor(self.lengths.settled(dim), dtype)

    def growing_axes(self, old: Tensor) -> list[int]:
        return [axis for axis, n in enumerate(self.lengths.shape(old)) if self.lengths.grows(n)]

    def filled(
        self, old: Tensor, x: Tensor, value: Operand, axes: Iterable[int] | None = None
    ) -> Tensor:
        """The twin `x`, with a value in its padding along some axes, or all."""
        if old in self.zero_padded and isinstance(value, int) and value == 0:
            return x
        chosen = range(x.rank) if axes is None else [dims.axis_index(a, x.rank) for a in axes]
        for axis in sorted(set(chosen).intersection(self.growing_axes(old))):
            is_true = self.iota(x.shape, axis) < self.count(old.shape[axis])
            x = self.assume(self.where(is_true, x, value), x.shape)
        return x

    def stretched(self, old: Tensor, x: Tensor, axis: int, length: Dim) -> Tensor:
        """The twin `x`, with more padding."""
        if old in self.caches and self.caches[old].shape[axis] == length:
            return self.caches[old]
        after = dims.replaced((0,) * x.rank, axis, length - x.shape[axis])
        return self.assume(self.pad(x, (0,) * x.rank, after), dims.replaced(x.shape, axis, length))

    def shifted(self, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """As `narrow`, from a start that may follow the past. What lies outside becomes padding."""
        if x.shape[axis] == 1:
            return self.expand(x, dims.replaced(x.shape, axis, length))
        places = self.arange(length) * step + self.count(start)
        last = self.count(x.shape[axis] - 1)
        places = self.where(places < 0, 0, self.where(last < places, last, places))
        return self.gather(x, places, axis)
