"""A row as a model with inputs and the true results, in the ways in which files differ."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from legato.autodiff.options import StepOptions
from legato.autodiff.step import StepGraph
from legato.comparing.oracle import Oracle
from legato.engines.process import PASSABLE
from legato.errors import LegatoError
from legato.frontends import files
from legato.ir import Arrays, Module, dtypes, traits
from legato.ir.signatures import formal_at, signature
from legato.legalize.driver import legalized
from legato.legalize.targets.onnxruntime_kernels import NEWEST_OPSET
from legato.legalize.targets.target import BUILT_IN
from legato.table.row import Fed, Row, Within


@dataclasses.dataclass
class Sample:
    row: Row
    is_static: bool  # whether its symbolic sizes are fixed
    stores: bool  # whether its inputs but the first are weights

    @property
    def name(self) -> str:
        return self.row.id

    @cached_property
    def _arrays(self) -> Arrays:
        return self.row.feeds(self.row.sizes[0])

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

        return _with_inputs(row, [operand(f"x{i}", x) for i, x in enumerate(row.inputs)])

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
        return None

    @property
    def can_be_fed(self) -> bool:
        """Whether NumPy has its dtypes, and no tensor is empty."""
        arrays = [*self.feeds.values(), *(self.expected or {}).values()]
        return all(isinstance(x, np.ndarray) and x.dtype in PASSABLE and x.size for x in arrays)

    def backward(self) -> tuple[Module, Arrays]:
        """With its gradient by every float input and weight, and feeds with seeds."""
        results, feeds = self.expected or {}, self.feeds
        wrt = [*self.row.wrt]
        of = [name for name, y in results.items() if y.dtype.kind == "f"]
        if not wrt or not of:
            raise LegatoError("it has no gradient")
        module = StepGraph(self.module, StepOptions(wrt=wrt, of=of)).whole()
        generator = np.random.default_rng(0)
        for name, y in ((name, results[name]) for name in of if results[name].ndim):
            feeds[f"{name}_grad"] = generator.uniform(-1, 1, y.shape).astype(y.dtype)
        return module, feeds


def _with_inputs(row: Row, inputs: list[object]) -> Row:
    twin = copy.copy(row)
    twin.inputs = tuple(inputs)
    twin.fed = {f"x{i}": x for i, x in enumerate(inputs) if isinstance(x, Fed)}
    return twin


def one_way(row: Row) -> Sample:
    dice = random.Random(row.id)
    has_weights = row.op in traits.CONVOLUTIONS | traits.RECURRENT or "Norm" in row.op
    stores = row.op != "Attention" and dice.random() < (0.65 if has_weights else 0.4)
    return Sample(row, dice.random() < 0.4, stores)


def every_way(row: Row) -> Iterator[Sample]:
    if isinstance(row, Within):  # whose bodies name the symbolic sizes
        ways = [(False, False), (True, False)]
    else:
        ways = [(False, False), (True, True), *([(False, True)] if len(row.fed) > 1 else [])]
    return (Sample(row, *way) for way in ways)


def in_dtype(row: Row, dtype: dtypes.DType) -> Row | None:
    """With its first input's type variable bound to another dtype, if ONNX allows it."""
    formals = signature(row.op, row.opset)[0]
    if not formals or dtype not in formals[0].allowed or "x0" not in row.fed:
        return None
    before, inputs = row.fed["x0"].dtype, list(row.inputs)
    for index, x in enumerate(inputs):
        if x is not None and formal_at(formals, index).variable == formals[0].variable:
            if isinstance(x, Fed):
                inputs[index] = dataclasses.replace(x, dtype=dtype)
            else:
                inputs[index] = np.asarray(x, before).astype(dtype)
    twin = _with_inputs(row, inputs)
    twin.id = f"{row.id}-{dtype}"
    return twin
