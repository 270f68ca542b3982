"""Reverse mode over a builder's nodes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from legato.autodiff import poles
from legato.autodiff.guards import Gradients, with_zeros_kept
from legato.autodiff.registry import gradient_rule, has_user_gradient, whole_rule
from legato.autodiff.rules.quantization import straight_through
from legato.errors import UnsupportedError
from legato.ir import Dim, Graph, Module, Node, Operand, Shape, Tensor
from legato.ir.control import Body, reads
from legato.lowerings.domains import require_domain
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.opsets.differences import CEIL_MODE_OPSET
from legato.lowerings.opsets.upgrade import upgrade
from legato.lowerings.registry import about_rule, as_tensors

WATCH = "legato::Watch"


class Differentiator(Lowerer):
    """While it records, a node that varies and has no gradient rule is replaced by its lowering.

    So the forward pass is computed once, and every node on the way back has a rule.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.varying: set[Tensor] = set()  # what depends on a watched tensor
        self._records = False
        self._unbounded: set[Tensor] = set()  # cotangents that have passed a pole

    @contextlib.contextmanager
    def recording(self, on: bool = True) -> Iterator[None]:
        before, self._records = self._records, on
        try:
            yield
        finally:
            self._records = before

    def refuses(self, node: Node) -> str | None:
        require_domain(self.module, node, "gradient", has_user_gradient)
        varies = self._records and not self.varying.isdisjoint(reads(node))
        if varies and gradient_rule(node.op) is None:
            return f"{node.op} has no gradient rule"
        return super().refuses(node)

    def keeps_lists(self) -> bool:
        return False

    def trace(self, body: Body, inputs: Sequence[Tensor]) -> Graph:
        with self.recording(False):  # a body is emitted again when it is differentiated
            return super().trace(body, inputs)

    def add(self, node: Node, verbatim: bool = False) -> Sequence[Tensor | None]:
        if node.attrs.get("ceil_mode") and node.opset < CEIL_MODE_OPSET:
            return upgrade(self, node)  # ONNX may infer another size for it than engines compute
        results = super().add(node, verbatim)
        quantize = node.op == "DequantizeLinear" and node.inputs[0].made_by("QuantizeLinear")
        if quantize and self._records and not self.varying.isdisjoint(quantize.inputs):
            return [straight_through(self, quantize, node, y) for y in results if y is not None]
        return results

    def attach(self, node: Node) -> None:
        super().attach(node)
        if not self.varying.isdisjoint(node.reads()):
            self.varying.update(y for y in node.results() if y.is_float or y.known_dtype is None)

    def binary(self, op: str, a: Operand, b: Operand, **attrs: Any) -> Tensor:
        """The gradient of a reduction is spread out as late as can be, and mostly never."""
        if op in ("Add", "Sub", "Mul", "Div") and not self._records:
            a, b = self._alike(a, b)
            for x, other in ((a, b), (b, a)):
                if (spread := x.made_by("Expand")) and _fits(other.known_shape, x.known_shape):
                    operands = (spread.inputs[0] if y is x else y for y in (a, b))
                    return self.expand(self.binary(op, *operands), x.shape)
        return super().binary(op, a, b, **attrs)

    def watch(self, x: Tensor) -> Tensor:
        """A twin of `x` to differentiate by. Its value is hidden, so nothing is folded into it."""
        twin = self._twin(x, x.known_shape)
        self.varying.add(twin)
        return twin

    def _twin(self, x: Tensor, shape: Shape | None) -> Tensor:
        node = Node(WATCH, (x,), {}, (Tensor(x.dtype, shape),), origin=self.origin)
        self.attach(node)
        return node.output

    def gated(self, dy: Tensor, passes: Tensor, like: Tensor | None = None) -> Tensor:
        """`dy` where `passes`, and 0 elsewhere. `like` is the cotangent that `dy` was made from.

        A product with the mask is ten times as fast as Where on onnxruntime, but turns infinity
        into NaN. So Where is kept for what has met a pole, as in `log(relu(x))`.
        """
        may_be_infinite = (dy if like is None else like) in self._unbounded
        return self.where(passes, dy, 0) if may_be_infinite else dy * passes.astype(dy.dtype)

    def backward(
        self, nodes: Sequence[Node], seeds: Iterable[tuple[Tensor, Tensor]]
    ) -> dict[Tensor, Tensor]:
        """The cotangent of each varying tensor that the seeded ones depend on through `nodes`."""
        cotangents: dict[Tensor, Tensor] = {}
        equal_sizes: set[frozenset[Dim]] = set()

        def accumulate(gradients: Gradients, may_be_infinite: bool) -> None:
            for x, dx in gradients:
                dx = self._respelled(dx, x.shape, equal_sizes)
                earlier, dx = cotangents.get(x), self.unbroadcast(dx, x.shape).astype(x.dtype)
                cotangents[x] = dx if earlier is None else earlier + dx
                if may_be_infinite or earlier in self._unbounded:
                    self._unbounded.add(cotangents[x])

        with self.recording(False):
            accumulate(self._wanted(seeds), False)
            for node in reversed(list(nodes)):
                if any(y in cotangents for y in node.outputs):
                    equal_sizes |= _contracted_sizes(node)
                    dys = [None if y is None else cotangents.get(y) for y in node.outputs]
                    with self.on_behalf_of(f"{node.origin}/grad"):
                        accumulate(*self._pull_back(node, dys))
        return cotangents

    def _wanted(self, pairs: Iterable[tuple[Tensor | None, Tensor | None]]) -> Gradients:
        return [(x, dx) for x, dx in pairs if x is not None and dx is not None if x in self.varying]

    def _pull_back(self, node: Node, dys: Sequence[Tensor | None]) -> tuple[Gradients, bool]:
        """The gradients of a node's inputs, and whether they may be infinite."""
        is_carried = poles.carries_pole(node) and not self._unbounded.isdisjoint(dys)
        if whole := whole_rule(node):
            rule, found = whole
            return self._wanted(rule(self, found, node.output, *dys)), is_carried
        gradients = with_zeros_kept(node, dys[0], self._wanted(self._by_rule(node, dys)))
        # No Relu on the way back has made a zero of a divisor that does not vary, such as a count.
        is_by_count = node.op == "Div" and node.inputs[1] not in self.varying
        return gradients, is_carried or (poles.has_pole(node) and not is_by_count)

    def _by_rule(
        self, node: Node, dys: Sequence[Tensor | None]
    ) -> Iterable[tuple[Tensor | None, Tensor | None]]:
        rule = gradient_rule(node.op)
        if rule is None:
            remedy = "give it a rule with --rules, or leave what feeds it out of --wrt"
            raise UnsupportedError(f"{node.op} has no derivative ({node.refusal}); {remedy}")
        with about_rule(rule):
            results = rule(self, node, *dys)
            if isinstance(results, dict):  # by tensor, since control flow also reads outer ones
                return results.items()
            return zip(node.inputs, as_tensors(results))

    def _respelled(self, dx: Tensor, shape: Sequence[Dim], equal: set[frozenset[Dim]]) -> Tensor:
        """With the sizes of `shape` where its own are known to equal them, so that none is summed.

        Attention's scores are as long as the text broadcast with its mask, which is just as long.
        """
        if not equal or dx.rank != len(shape):
            return dx
        sizes = tuple(m if {n, m} in equal else n for n, m in zip(dx.shape, shape))
        return dx if sizes == dx.shape else self._twin(dx, sizes)

    def unbroadcast(self, dx: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Sum a gradient down, or spread it out, to the shape of its tensor."""
        if dx.shape == tuple(shape):
            return dx
        if (negated := dx.made_by("Neg")) and not _fits(dx.shape, shape):  # negate after the sum
            return -self.unbroadcast(negated.inputs[0], shape)
        extra = dx.rank - len(shape)
        if extra < 0:
            dx, extra = self.unsqueeze(dx, range(-extra)), 0
        split, summed = list(dx.shape[:extra]), list(range(extra))
        for n, m in zip(dx.shape[extra:], shape):
            if n == m or n == 1 or (isinstance(m, int) and m != 1):
                split.append(n)
            else:  # where only the run tells whether m was broadcast, n // m is n or 1
                summed.append(len(split))
                split += [n] if m == 1 else [n // m, m]
        total = self.sum(self.reshape(dx, split), summed)
        kept = [1 if n == 1 else m for n, m in zip(dx.shape[extra:], shape)]
        return self.expand(self.reshape(total, kept), shape)


def pull_back(
    g: Differentiator,
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor]:
    """Emit `function(*inputs)` and its gradient for each input, which is zero if it is unused.

    What the gradients do not need of the function is dropped with the other dead nodes.
    """
    watched = [g.watch(x) for x in inputs]
    start = len(g.nodes)
    with g.recording():
        results = function(*watched)
    seeds = [(y, dy) for y, dy in zip(results, cotangents) if dy is not None]
    found = g.backward(g.nodes[start:], seeds)
    return [found[x] if x in found else g.zeros_like(x) for x in watched]


def _contracted_sizes(node: Node) -> set[frozenset[Dim]]:
    """The pair of sizes that a matrix product forces to be equal, if they are spelled apart."""
    if node.op != "MatMul":
        return set()
    a, b = node.inputs
    pair = frozenset((a.shape[-1], b.shape[max(b.rank - 2, 0)]))
    return {pair} if len(pair) == 2 else set()


def _fits(shape: Sequence[Dim] | None, whole: Sequence[Dim] | None) -> bool:
    """Whether a shape provably broadcasts to another."""
    if shape is None or whole is None or len(shape) > len(whole):
        return False
    return all(n in (1, m) for n, m in zip(reversed(shape), reversed(whole)))
