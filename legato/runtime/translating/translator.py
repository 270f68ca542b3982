"""From nodes with static shapes to tasks.

An elementwise op only extends a formula, and a movement op changes its views.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from legato.errors import ModelError, UnsupportedError, about_node
from legato.ir import Node, Tensor, dims, dtypes, inference, needed, traits, users
from legato.ir.simplify import permutation
from legato.runtime import recipes
from legato.runtime.codegen import Words
from legato.runtime.encodings import WEIGHT
from legato.runtime.kernels import dots
from legato.runtime.kernels.loop import identity
from legato.runtime.ops import convolution, encoded, pooling, products, softmax, transposed
from legato.runtime.parameters import slice_starts
from legato.runtime.planning import formulas
from legato.runtime.planning.formulas import Formula
from legato.runtime.planning.tasks import Sharing
from legato.runtime.planning.views import View
from legato.runtime.planning.worklist import Worklist, across, axis_order, picking
from legato.runtime.sizes import Size, typical
from legato.runtime.translating import fusion
from legato.runtime.translating.recompute import Backward, recompute_scores
from legato.runtime.translating.softmax import SOFTMAX, reduced_axes, with_softmaxes

LISTED = "legato::Sizes"  # a tensor whose content is its value
_SCATTERS = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}

Translation = Callable[["Translator", Node], Formula | Sequence[Formula]]
_TRANSLATIONS: dict[str, Translation] = {}


def translation(*ops: str) -> Callable[[Translation], Translation]:
    """Register the function that adds an op's tasks, and returns its results as formulas."""

    def register(function: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(ops, function))
        return function

    return register


class Translator:
    def __init__(self, work: Worklist, inputs: dict[Tensor, View]) -> None:
        self.work = work
        self.values = {x: formulas.load(view) for x, view in inputs.items()}
        self.nodes: Sequence[Node] = ()
        self.position = 0
        self.expiring: dict[Tensor, tuple[Formula, int]] = {}  # stored, but only until then
        self.demands: dict[Tensor, fusion.Demand] = {}
        self.attention: dict[Node, Backward] = {}
        self.users: dict[Tensor, list[Node]] = {}

    def translate(
        self, nodes: Sequence[Node], outputs: dict[Tensor, int], kept: Sequence[Tensor]
    ) -> None:
        """Compute each tensor of `outputs` into its slot. The caller takes `kept` as formulas."""
        nodes, self.attention = recompute_scores(nodes)
        self.nodes = nodes = needed(with_softmaxes(nodes), [*outputs, *kept])[0]
        self.demands = fusion.demands(nodes, [*outputs, *kept])
        self.users = users(nodes)
        for position, node in enumerate(nodes):
            self.work.origin, self.position = node.origin, position
            if node.op == WEIGHT:  # its readers go by its inputs
                continue
            is_view = node.op in traits.VIEWS
            with about_node(node.origin):
                for y, formula in zip(node.outputs, self.results(node)):
                    if y is None:
                        continue
                    formula = self.define(y, formula)
                    if y in outputs:
                        self.deliver(y, outputs[y])
                    elif not is_view and self.demands[y].prefers_memory(formula, position):
                        self.stored(y)

    def define(self, y: Tensor, formula: Formula) -> Formula:
        """Its readers, and the array of an output, go by the type that was inferred for it."""
        is_alike = len(formula.shape) == y.rank and all(map(dims.equal, formula.shape, y.shape))
        if formula.dtype != y.dtype or not is_alike:
            made = f"{formula.dtype}{formula.shape}"
            raise ModelError(f"it gives {made} where {y.dtype}{y.shape} is needed")
        self.values[y] = self.work.expand(formula, y.shape)
        return self.values[y]

    def __getitem__(self, x: Tensor) -> Formula:
        if x not in self.values:
            _require_ordinary(x)
            array = x.numpy() if x.size > inference.SMALL else np.asarray(x.numpy(), order="C")
            self.values[x] = formulas.load(View.of(array))
        elif x in self.expiring and self.expiring[x][1] < self.position:
            self.values[x] = self.expiring.pop(x)[0]
        return self.values[x]

    def stored(self, x: Tensor) -> View:
        formula = self[x]
        view = self.work.store(formula)
        if fusion.is_activation(formula):
            self.expiring[x] = formula, self.position + fusion.NEAR
        self.values[x] = formulas.load(view)
        return view

    def deliver(self, y: Tensor, slot: int) -> None:
        formula = self[y]
        view = formula.view if formula.op == "Load" else None
        if view and view.is_whole and view.buffer.is_computed and view.buffer.slot is None:
            view.buffer.slot = slot
        elif y.size != 0:
            copy = self.work.copy(formula)
            copy.buffer.slot = slot
            self.values[y] = formula if view else formulas.load(copy)

    def broadcast(self, x: Tensor, shape: tuple[Size, ...]) -> Formula:
        """What is repeated is computed once."""
        formula = self[x]
        is_repeated = formula.op != "Load" and _repeats(formula.shape, shape)
        if is_repeated and not fusion.is_cheap_outer_product(formula):
            formula = formulas.load(self.stored(x))
        return self.work.expand(formula, shape)

    def results(self, node: Node) -> Sequence[Formula]:
        for x in (*node.reads(), *node.results()):
            _require_ordinary(x)
        if all(y.size == 0 for y in node.results()):
            return [formulas.constant(0, y.dtype, y.shape) for y in node.results()]
        result = _TRANSLATIONS[node.op](self, node)
        return [result] if isinstance(result, Formula) else result

    @translation(*fusion.ELEMENTWISE)
    def elementwise(self, node: Node) -> Formula:
        op, y = node.op, node.output.shape
        for x in node.inputs:
            if fusion.is_requantization(self[x]):
                self.stored(x)
        args = self.work.compatible([self.broadcast(x, y) for x in node.inputs])
        last = node.inputs[-1]
        if op in ("Max", "And") and node.inputs[0] is last:  # where `--recompute` begins again
            return formulas.load(self.work.store_here(formulas.apply(op, *args)))
        if op == "Pow" and last.is_constant and last.size == 1 and last.item() in (2, 3, 4):
            base = args[0].astype(dtypes.accumulator(args[0].dtype))
            multiply = functools.partial(formulas.apply, "Mul")
            return functools.reduce(multiply, [base] * int(last.item())).astype(args[0].dtype)
        if op in ("Max", "Min") and last.is_constant and last.size == 1 and last.is_float:
            op += "" if math.isnan(last.item()) else ".number"
        divides = op in traits.DIVISIONS and not node.output.is_float
        parameters = (self.work.error("integer division by zero"),) if divides else ()
        if variant := node.attrs.get("fmod") or node.attrs.get("direction"):
            op = f"{op}.{variant}"
        return Formula(op, node.output.dtype, tuple(args), parameters=parameters)

    @translation(*traits.FOLDS)
    def reduction(self, node: Node) -> Formula:
        x, y, op = node.inputs[0], node.output, traits.FOLDS[node.op]
        if x.size == 0:
            return formulas.constant(identity(op, x.dtype), x.dtype, y.shape)
        result = self.work.reduce(op, self[x], reduced_axes(node))
        return self.work.move(result, lambda view: view.reshape(y.shape))

    @translation(SOFTMAX)
    def softmax(self, node: Node) -> Formula:
        return softmax.softmax(self.work, self[node.inputs[0]], node.attrs["axis"])

    @translation(*traits.RESHAPES, "Identity")
    def reshape(self, node: Node) -> Formula:
        return self.work.move(self[node.inputs[0]], lambda view: view.reshape(node.output.shape))

    @translation("Transpose")
    def transpose(self, node: Node) -> Formula:
        return self[node.inputs[0]].moved(lambda view: view.transpose(permutation(node)))

    @translation("Expand")
    def expand(self, node: Node) -> Formula:
        return self.broadcast(node.inputs[0], node.output.shape)

    @translation("Slice")
    def cut(self, node: Node) -> Formula:
        def narrowed(view: View) -> View:
            for axis, (start, step) in slice_starts(node).items():
                view = view.narrow(axis, start, node.output.shape[axis], step)
            return view

        return self.work.move(self[node.inputs[0]], narrowed)

    @translation(LISTED)
    def listed(self, node: Node) -> Formula:
        y = node.output
        return formulas.load(View.listing(Words(y.dims()), y.shape)).astype(y.dtype)

    @translation("Range")
    def arange(self, node: Node) -> Formula:
        (start, _, delta), y = node.inputs, node.output
        dtype = dtypes.accumulator(y.dtype)
        result = formulas.load(View.counting(y.shape)).astype(dtype)
        for op, x, neutral in (("Mul", delta, 1), ("Add", start, 0)):
            if x.value is None or x.item() != neutral:
                operand = formulas.load(self.stored(x).reshape(()).expand(y.shape))
                result = formulas.apply(op, result, operand.astype(dtype))
        return result.astype(y.dtype)

    @translation("Pad")
    def pad(self, node: Node) -> Formula:
        x, pads, value = node.inputs[0], node.inputs[1].dims(), node.input(2)
        fill = formulas.constant(0, x.dtype, ())
        if value is not None and value.size != 0:
            fill = formulas.load(self.stored(value).reshape(()))
        if x.size == 0:
            return fill.expand(node.output.shape)
        return formulas.load(self.work.pad(self[x], pads[: x.rank], pads[x.rank :], fill))

    @translation("Concat")
    def concat(self, node: Node) -> Formula:
        axis, y = node.attrs["axis"] % node.output.rank, node.output
        largest = max(node.inputs, key=lambda x: typical(x.size))
        target, start = View.new(y.dtype, y.shape, axis_order(self[largest])), 0
        for x in node.inputs:
            if (count := x.shape[axis]) != 0:
                self.work.write(self[x], target.narrow(axis, start, count))
            start += count
        return formulas.load(target)

    def _index_error(self, x: Tensor, axis: int) -> int:
        return self.work.error("an index is out of range for an axis of size {}", x.shape[axis])

    @translation("Gather")
    def gather(self, node: Node) -> Formula:
        (x, indices), shape = node.inputs, node.output.shape
        axis = node.attrs.get("axis", 0) % x.rank
        size = x.shape[axis]
        if indices.is_constant and not indices.rank and -size <= indices.item() < size:
            at = indices.item() + size if indices.item() < 0 else indices.item()
            return self.work.move(self[x], lambda view: view.narrow(axis, at, 1).reshape(shape))
        source = self.work.plain(formulas.load(self.stored(x)), [axis])
        still = (*source.axes[:axis], *[()] * indices.rank, *source.axes[axis + 1 :])
        spread = (*[1] * axis, *indices.shape, *[1] * (x.rank - axis - 1))
        if indices.size != math.prod(shape):
            self.stored(indices)
        index = self.work.move(self[indices], lambda view: view.reshape(spread)).expand(shape)
        view = View(source.buffer, source.offset, still).expand(shape)
        parameters = picking(source, axis, self._index_error(x, axis))
        return Formula("Pick", x.dtype, (index,), view, parameters=parameters)

    @translation("GatherElements")
    def gather_elements(self, node: Node) -> Formula:
        x, indices = node.inputs
        axis = node.attrs.get("axis", 0) % x.rank
        source = self.work.plain(formulas.load(self.stored(x)), range(x.rank))
        parameters = picking(source, axis, self._index_error(x, axis))
        view = across(source, axis, indices.shape)
        return Formula("Pick", x.dtype, (self[indices],), view, parameters=parameters)

    @translation("ScatterElements")
    def scatter_elements(self, node: Node) -> Formula:
        x, indices, updates = node.inputs
        if updates.size == 0:
            return self[x]
        axis, dtype = node.attrs.get("axis", 0) % x.rank, dtypes.accumulator(x.dtype)
        if self[indices].cost > fusion.CHEAP:  # a scatter may have to go one element at a time
            self.stored(indices)
        index, values = self.work.compatible([self[indices], self[updates].astype(dtype)])
        target = self.work.copy(self[x].astype(dtype), axis_order(values))
        op = _SCATTERS[node.attrs.get("reduction", "none")]
        self.work.scatter(op, target, axis, index, values, self._index_error(x, axis))
        return formulas.load(target).astype(x.dtype)

    @translation("MatMul")
    def matmul(self, node: Node) -> Formula:
        a, b = node.inputs
        if a.size == 0:
            return formulas.constant(0, a.dtype, node.output.shape)
        readers, backward = self.users[node.output], self.attention.get(node)
        is_narrow = b.rank == 2 and b.made_by(WEIGHT) is None and self._is_narrow(a, b)
        is_float32 = dtypes.accumulator(a.dtype) == dtypes.accumulator(b.dtype) == dtypes.FLOAT32
        if backward:
            product = self.attention_product(node, backward)
        elif is_float32 and not is_narrow and (packed := encoded.packed(self.work, b)):
            product = encoded.matmul(self.work, self.factor(a), *packed)
        else:
            is_flipped = a.rank == b.rank == 2 and [x.op for x in readers] == ["Transpose"]
            multiply = products.transposed_matmul if is_flipped else products.matmul
            product = multiply(self.work, *map(self.stored if is_narrow else self.factor, (a, b)))
        return product.astype(a.dtype).moved(lambda view: view.reshape(node.output.shape))

    def attention_product(self, node: Node, backward: Backward) -> Formula:
        for product in backward.products:  # nothing may have to be computed between them
            for x in product.inputs:
                if x in self.values and x not in backward.scores:
                    self.stored(x)
        a, b = map(self.factor, node.inputs)
        side = next((i for i, x in enumerate(node.inputs) if x in backward.scores), None)
        is_first = not any(product.output in self.values for product in backward.products)
        return products.matmul(self.work, a, b, side, Sharing(follows=not is_first, team=backward))

    def _is_narrow(self, a: Tensor, b: Tensor) -> bool:
        """Otherwise bfloat16 is multiplied as float32, which gives the same products."""
        is_bfloat16 = a.dtype == b.dtype == dtypes.BFLOAT16
        return is_bfloat16 and (dots.has_quick_bfloat16() or self.work.amx() is not None)

    def operand(self, x: Tensor) -> Formula:
        """A factor of a product, in a type that the microkernel has."""
        integer = np.dtype(f"i{max(x.dtype.itemsize, 4)}")
        dtype = dtypes.accumulator(x.dtype) if x.is_float else integer
        if x.is_constant and dtype != x.dtype:
            return formulas.load(View.of(self.work.shared(recipes.cast, x.numpy(), dtype)))
        return self[x].astype(dtype)

    def factor(self, x: Tensor) -> View:
        formula = self.operand(x)
        return self.stored(x) if formula is self[x] else self.work.store(formula)

    @translation(*traits.CONVOLUTIONS)
    def convolution(self, node: Node) -> Formula:
        (x, w), bias, y = node.inputs[:2], node.input(2), node.output
        dtype, shape = dtypes.accumulator(y.dtype), y.shape
        if x.size == 0 or w.size == 0:
            result = formulas.constant(0, dtype, shape)
        else:
            convolve = convolution.conv if node.op == "Conv" else transposed.conv_transpose
            operand = self.__getitem__ if self._is_narrow(x, w) else self.operand
            result = convolve(self.work, operand(x), operand(w), node.attrs)
        if bias is not None:
            column = self.stored(bias).reshape((shape[1], *[1] * (y.rank - 2)))
            shifts = formulas.load(column.expand(shape)).astype(dtype)
            result = formulas.apply("Add", result, shifts)
        return result.astype(y.dtype)

    @translation("MaxPool")
    def max_pool(self, node: Node) -> Sequence[Formula]:
        return pooling.max_pool(self.work, self[node.inputs[0]], node.attrs, len(node.outputs) > 1)

    @translation(pooling.WINDOW_SUMS)
    def window_sums(self, node: Node) -> Formula:
        return pooling.window_sums(self.work, self[node.inputs[0]], node.attrs)


def _repeats(shape: Sequence[Size], broadcast: Sequence[Size]) -> bool:
    return sum(n != 1 for n in shape) < sum(n != 1 for n in broadcast)


def _require_ordinary(x: Tensor) -> None:
    if x.dtype not in dtypes.ORDINARY:
        kind = "strings" if x.dtype == object else x.dtype
        raise UnsupportedError(f"the runtime cannot compute with {kind}")
