"""Names that are equal, in any process, only for graphs and arrays that are."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from legato.ir import Dim, Expr, Graph, Tensor
from legato.ir.dims import Symbol
from legato.ir.inference import SMALL
from legato.runtime.source import Source
from legato.runtime.weights import Made, Workshop, release


class ArrayNames:
    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._names: dict[int, str] = {}
        self.arrays: dict[str, np.ndarray] = {}  # the large ones of the model itself
        self._recipes: dict[int, Made] = {}
        self._is_model = True

    def of(self, source: Source) -> str:
        self._is_model = source.hold is None
        self._recipes = self.recipes()
        describer = _Describer(self)
        for x, value in source.constants.items():
            describer.add(describer.number(x), self.of_array(value))
        describer.add(source.decisive, sorted(source.updates.items()))
        describer.add_graph(source.graph)
        self._recipes = {}
        return describer.digest.hexdigest()

    def recipes(self) -> dict[int, Made]:
        """By the identity of what they made."""
        made = self._workshop.values()
        return {id(x.value): x for x in made if not any(arg is x.value for arg in x.args)}

    def known(self, array: np.ndarray) -> str | None:
        return self._names.get(id(array))

    def of_array(self, array: np.ndarray) -> str:
        if name := self.known(array):
            return name
        digest = xxhash.xxh3_128(repr((array.dtype.name, array.shape, array.strides)).encode())
        if recipe := self._recipes.get(id(array)):
            args = [self.of_array(x) if isinstance(x, np.ndarray) else x for x in recipe.args]
            digest.update(repr((recipe.function.__qualname__, args)).encode())
        elif array.dtype == object:
            digest.update(repr(array.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))  # type: ignore[arg-type]
            release(array)
        if self._is_model and array.size > SMALL:
            self.arrays.setdefault(digest.hexdigest(), array)
            if self.arrays[digest.hexdigest()] is array:
                self._names[id(array)] = digest.hexdigest()
        return digest.hexdigest()


class _Describer:
    """Tensors and symbols are numbered as they appear."""

    def __init__(self, names: ArrayNames) -> None:
        self.digest, self._names = xxhash.xxh3_128(), names
        self._numbers: dict[Any, int] = {None: -1}

    def add(self, *facts: object) -> None:
        self.digest.update(ascii(facts).encode())

    def number(self, thing: Tensor | Symbol | None) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def add_graph(self, graph: Graph) -> None:
        for x in graph.inputs:
            self.add(self.number(x), x.known_dtype, self._dims(x.known_shape), self._content(x))
        for x in graph.initializers:
            self.add(self.number(x), self._names.of_array(x.numpy()))
        for node in graph.nodes:
            tensors = [*map(self.number, node.inputs), "->", *map(self.number, node.outputs)]
            overload = node.proto.overload if node.proto else ""
            self.add(node.op, overload, node.opset, node.defect, node.origin, tensors)
            for y in node.results() if not node.inputs and not node.attrs else ():
                self.add(y.known_dtype, y.known_shape, self._content(y))
            for name, value in node.attrs.items():
                self.add(name, *self._attribute(value))
        self.add("outputs", [self.number(output.tensor) for output in graph.outputs])

    def _attribute(self, value: Any) -> Iterator[object]:
        if isinstance(value, Graph):
            self.add_graph(value)
        elif isinstance(value, tuple):
            yield [list(self._attribute(each)) for each in value]
        else:
            yield self._names.of_array(value) if isinstance(value, np.ndarray) else value

    def _content(self, x: Tensor) -> object:
        return None if x.content is None else self._dims(x.dims())

    def _dims(self, sizes: tuple[Dim, ...] | None) -> object:
        return sizes and [self._terms(n) if isinstance(n, Expr) else n for n in sizes]

    def _terms(self, size: Expr) -> object:
        return [
            (factor, [self.number(x) if x.is_atom else (x.kind, self._dims(x.args)) for x in term])
            for term, factor in size.terms.items()
        ]
