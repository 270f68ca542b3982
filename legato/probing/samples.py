"""A row as a model with inputs and the true results, in the ways in which files differ."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from legato.autodiff.options import StepOptions
from legato.autodiff.step import StepGraph
from legato.comparing.oracle import Oracle, on_onnxruntime
from legato.engines.process import PASSABLE
from legato.errors import LegatoError
from legato.frontends import files
from legato.ir import Arrays, Module, traits
from legato.legalize.driver import legalized
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET
from legato.legalize.targets.target import BUILT_IN
from legato.table.row import Fed, Row, Within

_USUAL_OPSETS = (11, 13, 14, 17, 18, 20, 21, 23, NEWEST_OPSET)


@dataclasses.dataclass
class Sample:
    row: Row
    is_static: bool  # whether its symbolic sizes are fixed
    stores: bool  # whether its inputs but the first are weights
    opset: int = NEWEST_OPSET  # the lowest at which it is tried
    is_corner: bool = False  # whether its values were chosen to be hard
    in_halves: bool = False  # whether its values are those that an engine in float16 gets

    @property
    def name(self) -> str:
        return self.row.id

    @property
    def is_variant(self) -> bool:
        return "/" in self.name

    @cached_property
    def _arrays(self) -> Arrays:
        arrays = self.row.feeds(self.row.sizes[0])
        for name, x in arrays.items():
            if self.in_halves and x.dtype.kind == "f" and _fits_halves(x):
                arrays[name] = x.astype(np.float16).astype(x.dtype)
        return arrays

    @cached_property
    def _twin(self) -> Row:
        row, sizes = self.row, self.row.sizes[0]
        stored = list(row.fed)[1:] if self.stores else []
        fixed = set(sizes) if self.is_static else {n for x in stored for n in row.fed[x].shape}

        def operand(name: str, x: object) -> object:
            if not isinstance(x, Fed) or name in stored:
                return self._arrays.get(name, x)
            shape = tuple(sizes.get(n, n) if n in fixed else n for n in x.shape)
            return dataclasses.replace(x, shape=shape)

        return with_inputs(row, [operand(f"x{i}", x) for i, x in enumerate(row.inputs)])

    @property
    def feeds(self) -> Arrays:
        return {name: self._arrays[name] for name in self._twin.fed}

    @cached_property
    def module(self) -> Module:
        return files.load_module(self._twin.model())

    @cached_property
    def expected(self) -> Arrays | None:
        """From the op's formula where it has one, as an engine may share onnxruntime's faults."""
        with contextlib.suppress(LegatoError):
            formula = legalized(self.module, BUILT_IN["primitives"], NEWEST_OPSET)
            return Oracle().run(formula, self.feeds)
        with contextlib.suppress(LegatoError):  # the formula may need a constant where it is fed
            return on_onnxruntime(self.module, self.feeds)
        return None

    @property
    def can_be_fed(self) -> bool:
        """Whether it is valid, NumPy has its dtypes, no tensor is empty, and no float too large."""
        if self.expected is None:
            return False
        arrays = [*self.feeds.values(), *self.expected.values()]
        if not all(isinstance(x, np.ndarray) and x.dtype in PASSABLE and x.size for x in arrays):
            return False
        return not self.in_halves or all(_fits_halves(x) for x in arrays if x.dtype.kind == "f")

    def backward(self, forward: Module) -> tuple[Module, Arrays]:
        """With its gradient by every float input and weight, and feeds with seeds."""
        results, feeds = self.expected or {}, self.feeds
        wrt = [*self.row.wrt]
        of = [name for name, y in results.items() if y.dtype.kind == "f"]
        if not wrt or not of:
            raise LegatoError("it has no gradient")
        module = StepGraph(forward, StepOptions(wrt=wrt, of=of)).whole()
        generator = np.random.default_rng(0)
        for name, y in ((name, results[name]) for name in of if results[name].ndim):
            feeds[f"{name}_grad"] = generator.uniform(-1, 1, y.shape).astype(y.dtype)
        return module, feeds


def _fits_halves(x: np.ndarray) -> bool:
    return bool((abs(x[np.isfinite(x)]) <= np.finfo(np.float16).max).all())


def with_inputs(row: Row, inputs: Iterable[object], variant: str = "") -> Row:
    twin = copy.copy(row)
    twin.inputs, twin.id = tuple(inputs), f"{row.id}/{variant}" if variant else row.id
    twin.fed = {f"x{i}": x for i, x in enumerate(twin.inputs) if isinstance(x, Fed)}
    return twin


def one_way(row: Row) -> Sample:
    """A variant of a row goes the way of the row, so that only one thing differs."""
    dice = random.Random(row.id.partition("/")[0])
    has_weights = row.op in traits.CONVOLUTIONS | traits.RECURRENT
    has_weights |= "Norm" in row.op or "Linear" in row.op
    stores = row.op != "Attention" and dice.random() < (0.65 if has_weights else 0.4)
    return Sample(row, dice.random() < 0.4, stores, dice.choice(_USUAL_OPSETS))


def every_way(row: Row) -> Iterator[Sample]:
    if isinstance(row, Within):  # whose bodies name the symbolic sizes
        ways = [(False, False), (True, False)]
    else:
        ways = [(False, False), (True, True), *([(False, True)] if len(row.fed) > 1 else [])]
    return (Sample(row, *way, one_way(row).opset) for way in ways)
