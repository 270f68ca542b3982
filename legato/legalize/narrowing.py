"""Where a model's own constants show that a narrower dtype would change its results.

What is fed is not known, so a model whose constants show nothing is narrowed.
"""

import functools
import math

import ml_dtypes
import numpy as np

from legato.ir import DType, Graph, Module, Node, Tensor, dtypes, traits
from legato.ir.graph import users
from legato.legalize.magnitudes import COPYING, FOLLOWED, Magnitude, Magnitudes, operands
from legato.lowerings.typed import typed

_LARGEST_FACTOR = 2**15  # of a fed integer; a layer's width is less, and a hash's multiplier more
_ENDLESS = 1e20  # an offset from here on stands for infinity
_FINEST_STEP = 0.25  # between neighbouring numbers, from which on whole units are at risk
_LEAST_UNIT = 4e-3  # at which a scaler that divides first is held to 1e-3 of its deviation
_MANY_PERIODS = 2**8
_COMPARISONS = traits.INEQUALITIES | {"Equal"}
_OFFSETTING = _COMPARISONS | {"Add", "Clip", "Max", "Min", "Sub"}
_FACTORS = traits.PRODUCTS | {"Div", "Mul"}
_OPENED = ("BatchNormalization", "Gemm", "Pack", "ReduceSumSquare", "Scan", "Sum", "Unpack")


def _named(x: Tensor, size: float) -> str:
    """A constant, with its element that is nearest to a size."""
    values = np.ravel(x.node.attrs["value"] if x.value is None and x.node else x.numpy())
    number = values[np.abs(np.abs(values.astype(float)) - min(size, 1e308)).argmin()]
    return f"the constant '{x.name}' ({number})" if x.name else f"the constant {number}"


def _is_round(sizes: np.ndarray) -> np.ndarray:
    """Whether each is a power of 10 or of 2, as masks and guards are and measured values not."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        powers = [base ** np.round(np.log(sizes) / math.log(base)) for base in (2.0, 10.0)]
        return np.asarray(np.isclose(powers, sizes, 1e-7, 0).any(axis=0))


def _cancels(node: Node, offset: Tensor) -> bool:
    return node.op == "Sub" or (node.op == "Add" and bool((offset.numpy() < 0).any()))


def _before_offset(x: Tensor) -> Tensor:
    """Without a constant that was just added to it, which makes it large and no coarser."""
    total = x.made_by("Add")
    varying = [each for each in total.inputs if each.value is None] if total else []
    return varying[0] if len(varying) == 1 else x


class _Needs:
    """The tensors and the nodes of a typed graph that need `wide`, each with the cause."""

    def __init__(self, graph: Graph, wide: DType, narrow: DType) -> None:
        self.graph, self.wide, self.narrow = graph, wide, narrow
        self.tensors: dict[Tensor, str] = {}
        self.origins: dict[str, str] = {}
        is_integer = wide in dtypes.INTEGERS
        if narrow in dtypes.INTEGERS:
            self.limit = float(dtypes.highest(narrow))
        else:
            info = ml_dtypes.finfo(narrow)
            self.eps = float(info.eps)
            self.limit = 2.0 ** (info.nmant + 1) if is_integer else float(info.max)
        fed = max(self.limit / _LARGEST_FACTOR, 1) if is_integer else 1
        self.sizes = Magnitudes(graph, wide, fed, self.limit)
        self.readers = users(graph.walk())
        for node in graph.walk():
            (self._check_integers if is_integer else self._check_floats)(node)
        for y in (y.tensor for y in graph.outputs if is_integer and y.tensor.known_dtype == wide):
            if cause := self._overflow(self.sizes[y]):
                self._keep(None, [y], cause)

    def _keep(self, node: Node | None, tensors: list[Tensor], cause: str) -> None:
        """With all that the tensors are computed from, as far as their size comes from there."""
        if node is not None:
            self.origins.setdefault(node.origin, cause)
        while tensors:
            x = tensors.pop()
            if x is None or x.known_dtype != self.wide or x in self.tensors:
                continue
            self.tensors[x] = cause
            tensors += self.sizes.sources[x]
            if x.node is not None and (x.node.op in FOLLOWED or x.node.subgraphs()):
                self.origins.setdefault(x.node.origin, cause)
                tensors += operands(x.node)

    def _overflow(self, size: Magnitude) -> str | None:
        if size.most <= self.limit or size.cause is None or size.of_cause < 2:
            return None
        verb = "does not fit" if size.of_cause > self.limit else "leads to numbers beyond"
        return f"{_named(size.cause, size.of_cause)} {verb} {self.narrow}"

    def _check_integers(self, node: Node) -> None:
        """What is only copied, or ends as an index or as the end of a Slice, does no harm."""
        given = operands(node)
        if not given or given[0].known_dtype != self.wide:
            self._check_cast_integers(node, given)
            return
        leaves = node.op in traits.CASTS and node.output.known_dtype != self.wide
        if node.op in COPYING and not leaves:
            return
        for size in self.sizes.of_operands(node):
            if size.most == math.inf:
                is_harmless = leaves or node.op in ("Add", "Neg", "Range", "Sub")
            else:
                is_harmless = size.of_cause <= self.limit and node.op in ("Add", "Mul", "Sub")
            if not is_harmless and (cause := self._overflow(size)):
                self._keep(node, given, cause)

    def _check_cast_integers(self, node: Node, given: list[Tensor]) -> None:
        """Such as milliseconds that are cast to floats, and then have a date subtracted."""
        if node.op not in _COMPARISONS | {"Add", "Sub"}:
            return
        for x, constant in (given, given[::-1]):
            source = x.behind(traits.MOVES | traits.CASTS)
            if source.known_dtype == self.wide and x.is_float and constant.value is not None:
                most = self._offsets(node, constant).max(initial=0)
                if most > self.limit:
                    cause = f"{_named(constant, most)} does not fit {self.narrow}"
                    self._keep(x.node, [source], cause)

    def _check_floats(self, node: Node) -> None:
        given = [x for x in operands(node) if x.known_dtype == self.wide]
        for x in given:
            stored = x if x.value is not None else x.behind(traits.MOVES)
            if stored.value is None:
                continue
            other = given[-1] if x is given[0] else given[0]
            is_near = stored is x or self.sizes[stored].most * self.eps > _FINEST_STEP
            if (
                node.op in _OFFSETTING
                and is_near
                and (cause := self._swamping(node, stored, other))
            ):
                self._keep(node, given + node.results() * (node.op == "Add"), cause)
            if node.op == "Mod" and x is given[1] and (cause := self._long_period(stored)):
                self._keep(node, list(given), cause)
            if stored is x and (cause := self._out_of_range(node, x)):
                self._keep(node, [x], cause)

    def _long_period(self, period: Tensor) -> str | None:
        """Such as a day in seconds, which shows that what it divides is many times as large."""
        most = self.sizes[period].most
        if most * _MANY_PERIODS * self.eps <= _FINEST_STEP:
            return None
        return f"multiples of {_named(period, most)} are too coarse in {self.narrow}"

    def _offsets(self, node: Node, x: Tensor) -> np.ndarray:
        """The sizes of a constant that is added or compared, with 0 for those that are masks."""
        sizes = np.abs(x.numpy().astype(float))
        is_mask = ~(sizes < _ENDLESS)
        if not _cancels(node, x) or not sizes.all():
            is_mask |= _is_round(sizes)
        is_mask |= any(reader.op in traits.SOFTMAXES for reader in self.readers[node.output])
        return np.where(is_mask, 0, sizes)

    def _swamping(self, node: Node, offset: Tensor, other: Tensor) -> str | None:
        """Numbers near an offset may lie too far apart for the unit in which the rest is read.

        That unit is what the result is divided by, as a standard deviation is, or else 1.
        """
        eps, sizes = self.eps, self._offsets(node, offset)
        unit = self._divisor(node.output)
        if unit is not None and unit.size in (1, sizes.size):
            unit = unit.reshape(sizes.shape if unit.size > 1 else ())
            tolerated = unit * max(math.sqrt(eps), 1e-3)
        else:
            other = _before_offset(other) if _cancels(node, offset) else other
            # Seconds that were just divided into hours are still read in seconds.
            is_rescaled = other.made_by("Div") or other.made_by("Mul")
            least = _LEAST_UNIT if is_rescaled and self.wide == dtypes.FLOAT64 else 1
            scale = 1 if other.value is not None else max(self.sizes[other].most, least)
            tolerated = np.asarray(scale * (_FINEST_STEP if _cancels(node, offset) else 2))
        if not (most := np.where(sizes * eps > tolerated, sizes, 0).max(initial=0)):
            return None
        step = 2.0 ** math.floor(math.log2(most)) * eps
        return f"near {_named(offset, most)}, the numbers of {self.narrow} are {step:.3g} apart"

    def _divisor(self, y: Tensor) -> np.ndarray | None:
        """The sizes of a constant that its only reader divides it by."""
        if len(readers := self.readers[y]) != 1 or readers[0].op not in ("Div", "Mul"):
            return None
        a, b = readers[0].inputs
        constant = a if b is y and readers[0].op == "Mul" else b
        if constant.value is None:
            return None
        sizes = np.abs(constant.value.astype(float))
        with np.errstate(divide="ignore"):
            return sizes if readers[0].op == "Div" else 1 / sizes

    def _out_of_range(self, node: Node, x: Tensor) -> str | None:
        """A factor that overflows or vanishes, or an epsilon that no longer keeps 0 away."""
        after = (reader.op for y in node.results() for reader in self.readers[y])
        guards = node.op in ("Add", "Clip", "Max") and {"Div", "Log", "Reciprocal"} & set(after)
        if node.op not in _FACTORS and not guards:
            return None
        most = self.sizes[x].most
        if 0 < most < float(ml_dtypes.finfo(self.narrow).smallest_subnormal):
            return f"{_named(x, most)} is 0 in {self.narrow}"
        is_mask = most > float(ml_dtypes.finfo(self.wide).max) / 4 or (
            node.op == "Mul" and most < 2.0**128 and _is_round(np.asarray(most))
        )
        if most > self.limit and not guards and not is_mask:
            return f"{_named(x, most)} does not fit {self.narrow}"
        return None


def needing_width(graph: Graph, wide: DType, narrow: DType) -> dict[Tensor, str]:
    """The tensors of a typed graph that must stay `wide`, each with the cause in words."""
    return _Needs(graph, wide, narrow).tensors


class Widths:
    """The same for a model, by the names in its file. Nothing is computed until it is asked for."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._needs = functools.cache(lambda wide, narrow: _Needs(self._graph, wide, narrow))

    @functools.cached_property
    def _graph(self) -> Graph:
        return typed(self._module, lowered=_OPENED)

    def objection(self, origin: str, wide: DType, narrow: DType) -> str | None:
        """Why the node of this origin cannot compute in `narrow`."""
        return self._needs(wide, narrow).origins.get(origin) if _loses(wide, narrow) else None

    def objection_at_end(self, name: str, wide: DType, narrow: DType) -> str | None:
        """Why an input or an output cannot be `narrow`."""
        if not _loses(wide, narrow):
            return None
        return self._needs(wide, narrow).tensors.get(self._graph.by_name()[name])


def _loses(wide: DType, narrow: DType) -> bool:
    return wide.itemsize > 2 and not np.can_cast(wide, narrow)
