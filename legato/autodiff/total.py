"""Emitting the terms of a loss, and adding them up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from legato.autodiff.division import Division, Indivisible
from legato.autodiff.losses import LENGTHS, Classes, Labels
from legato.autodiff.operands import operand
from legato.autodiff.options import StepOptions
from legato.autodiff.own_losses import LabelType, called
from legato.autodiff.parts import Part
from legato.autodiff.selection import Named, choose_results
from legato.autodiff.signature import Names
from legato.autodiff.terms import Term
from legato.errors import LegatoError
from legato.ir import Builder, Graph, Tensor, computed_from_inputs, dims, dtypes
from legato.lowerings.registry import about_rule


class Operands(NamedTuple):
    """What a term reads of the model."""

    scored: list[Tensor]
    others: Named  # by the parameter of a user's function

    @classmethod
    def of(
        cls, term: Term, graph: Graph, named: Named, options: StepOptions, part: Part
    ) -> "Operands":
        """They are emitted into the builder of `graph`."""
        sampled = computed_from_inputs(graph) if part.fixed else ()

        def real(x: Tensor, source: Tensor) -> Tensor:
            return part.without_filling(x) if source in sampled else x

        results = choose_results(graph, named, term.of or options.of).values()
        others = {key: real(named[name], named[name]) for key, name in term.reads.items()}
        return cls([real(operand(term, y), y) for y in results], others)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.scored, *self.others.values()]

    def mapped(self, twins: dict[Tensor, Tensor]) -> "Operands":
        return Operands(
            [twins[y] for y in self.scored], {k: twins[x] for k, x in self.others.items()}
        )


class Terms:
    """Emits settled terms. Their labels become inputs, which terms of one output share."""

    def __init__(self, g: Builder, options: StepOptions, names: Names) -> None:
        self.g, self.options, self.names = g, options, names
        self.inputs: dict[str, Tensor] = {}

    def total(
        self, terms: Sequence[Term], operands: Sequence[Operands], division: Division | None
    ) -> Tensor:
        """A scalar, in float32 for halves. With a `division`, it is a part's share of that."""
        values = []
        for index, (term, each) in enumerate(zip(terms, operands)):
            value = self.value(term, each)
            if division is not None:
                share = self.g.input(self.names.claim(f"share_{index}"), dtypes.FLOAT64, ())
                value = _shared(term, value, each, division, share)
            values.append(value if term.weight == 1 else value * term.weight)
        return _added(values)

    def value(self, term: Term, operands: Operands) -> Tensor:
        """Without the term's weight."""
        g, loss = self.g, term.loss
        if term.is_plain:
            return _added([loss.formula(g, _widened(y), None) for y in operands.scored])
        (y,) = operands.scored
        labels = self._labels(term, y)
        further = {key: self._input(name, kind, y) for key, (name, kind) in term.further(y).items()}
        if term.parameters is not None:
            others = {key: _widened(x) for key, x in operands.others.items()}
            return called(loss.formula, term.parameters, _widened(y), labels, others | further)
        if term.name == "ctc" and term.given is None:
            further[LENGTHS] = self._optional_lengths(term)
        classes = [self._classes(term, y)] if loss.has_classes else []
        with about_rule(loss.formula):
            return loss.formula(g, _widened(y), labels, *classes, **further).reshape()

    def _classes(self, term: Term, y: Tensor) -> Classes:
        assert term.axis is not None
        weights, count = self.options.class_weights, y.shape[term.axis]
        if weights is None or "--class-weights" not in term.loss.flags:
            return Classes(term.axis, None, self.options.label_smoothing)
        if isinstance(count, int) and count != len(weights):
            raise LegatoError(f"--class-weights has {len(weights)} numbers, for {count} classes")
        return Classes(term.axis, tuple(weights), self.options.label_smoothing)

    def _labels(self, term: Term, y: Tensor) -> Tensor | None:
        dtype, shape = kind = term.labels_like(y)
        if term.loss.labels is Labels.NONE:  # a function may still ask for their type
            return term.labels_type and self.g.full((*y.shape[:1], *shape[1:]), 0, dtype)
        labels = self._input(str(term.labels_name), kind, y)
        takes_any = term.is_own or term.name == "dice"
        if not takes_any and (labels.is_float, labels.rank) != (dtype in dtypes.FLOATS, len(shape)):
            found = f"other '{term.labels_name}' than the loss before it"
            raise LegatoError(f"--loss {term.name} needs {found}")
        return labels

    def _input(self, name: str, kind: LabelType, y: Tensor) -> Tensor:
        dtype, shape = kind
        if name not in self.inputs:
            shape = (y.shape[0], *shape[1:]) if y.rank and shape else shape
            self.inputs[name] = self.g.input(self.names.claim(name), dtype, shape)
        x = self.inputs[name]
        return x.astype(_widened(y).dtype) if x.is_float else x

    def _optional_lengths(self, term: Term) -> Tensor:
        """Unless it is fed, one length beyond all frames serves every sample."""
        name = term.lengths_name(self.names.taken - {*self.names.given.values()})
        if name not in self.inputs:
            shape = (dims.named(f"{name}_count"),)
            self.inputs[name] = self.g.input(self.names.claim(name), dtypes.INT64, shape)
            self.inputs[name].default = np.array([np.iinfo(np.int32).max], np.int64)
        return self.inputs[name]


def _shared(
    term: Term, value: Tensor, operands: Operands, division: Division, share: Tensor
) -> Tensor:
    """Where the graph does not show more, `--loss sum` and `mean` are taken at their word."""
    try:
        if term.is_open:
            value = division.divided(value, operands.tensors, share)
    except Indivisible as error:
        if not term.is_trusted:
            raise term.indivisible(error) from None
        if term.name == "sum":
            return value
    return value * share.astype(value.dtype)


def _added(values: Sequence[Tensor]) -> Tensor:
    first, *others = values
    return sum((other.astype(first.dtype) for other in others), first)


def _widened(x: Tensor) -> Tensor:
    return x.astype(dtypes.accumulator(x.dtype)) if x.is_float else x
