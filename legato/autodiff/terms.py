"""`--loss [OUTPUT=][WEIGHT*]LOSS`: reading each term, and adding them up in a graph."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from legato.autodiff.losses import LOSSES, Classes, Labels, Loss, class_axis
from legato.autodiff.options import StepOptions, listed
from legato.autodiff.selection import Named
from legato.autodiff.signature import Names
from legato.errors import LegatoError
from legato.ir import Builder, Dim, Tensor, dims, dtypes
from legato.lowerings.registry import about_rule, load_rules
from legato.messages import suggestion

LabelType = tuple[dtypes.DType, Sequence[Dim]]

_TERM = re.compile(r"(?:(?P<output>.+?)=)?\s*(?:(?P<weight>[-+.\deE]+)\s*\*\s*)?(?P<name>.+)", re.S)
_SINGLE = ((), (1,))  # the shapes of one number


@dataclass(frozen=True)
class Term:
    name: str
    loss: Loss
    of: tuple[str, ...] = ()  # or else those of `--of`
    weight: float = 1
    # What training settles, having seen the data.
    axis: int | None = None
    labels_name: str | None = None
    labels_type: LabelType | None = None

    @property
    def is_own(self) -> bool:
        return self.name not in LOSSES

    def labels_like(self, y: Tensor, axis: int | None) -> LabelType:
        kind = self.loss.labels
        if self.labels_type is not None:
            return self.labels_type
        if kind is Labels.SEQUENCES:
            return dtypes.INT64, (*y.shape[:1], dims.named("label_count"))
        if kind is Labels.CLASSES and axis is not None:
            is_mask = self.name == "dice" and y.shape[axis] == 1
            return (y.dtype, y.shape) if is_mask else (dtypes.INT64, dims.replaced(y.shape, axis))
        return y.dtype, y.shape

    def fingerprint(self) -> str:
        """Its weight and name, and a hash of a user's function, which may change between runs."""
        try:
            source = inspect.getsource(self.loss.formula) if self.is_own else ""
        except (OSError, TypeError):
            source = ""
        code = f"#{hashlib.sha256(source.encode()).hexdigest()[:8]}" if source else ""
        return ("" if self.weight == 1 else f"{self.weight}*") + self.name + code


def read_terms(options: StepOptions) -> list[Term]:
    given: Any = options.loss
    return list(map(read_term, filter(None, given if isinstance(given, list | tuple) else [given])))


def read_term(given: str | Callable[..., Tensor] | Term) -> Term:
    if isinstance(given, Term):
        return given
    if callable(given):
        return Term(f"{getattr(given, '__name__', 'function')}()", Loss(given, Labels.VALUES))
    if not isinstance(given, str) or not (parts := _TERM.fullmatch(given)):
        raise LegatoError(f"--loss takes [OUTPUT=][WEIGHT*]LOSS or a function, not {given!r}")
    try:
        weight = float(parts["weight"] or 1)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise LegatoError(f"--loss '{given}': the weight must be a finite number")
    return Term(parts["name"], _find(parts["name"]), tuple(listed(parts["output"])), weight)


def _find(name: str) -> Loss:
    if name in LOSSES:
        return LOSSES[name]
    file, _, function = name.rpartition(":")
    if not file.lower().endswith(".py"):
        choices = f"{', '.join(LOSSES)}, or FILE.py:FUNCTION"
        raise LegatoError(f"there is no --loss '{name}'; choose from {choices}")
    if not Path(file).is_file():
        raise LegatoError(f"--loss {name}: there is no file {file}")
    found = {k: v for k, v in load_rules(Path(file)).items() if callable(v)}
    if function not in found:
        raise LegatoError(f"{file} has no function '{function}'{suggestion(function, found)}")
    return Loss(found[function], Labels.VALUES)


def require_heeded(terms: Sequence[Term], options: StepOptions) -> None:
    """Refuse a flag that none of the losses would read."""
    given = {
        "--class-axis": options.class_axis is not None,
        "--class-weights": options.class_weights is not None,
        "--label-smoothing": bool(options.label_smoothing),
    }
    for flag in filter(given.get, given):
        heeding = [
            name
            for name, loss in LOSSES.items()
            if flag in loss.flags or (flag == "--class-axis" and loss.has_classes)
        ]
        if not any(term.name in heeding for term in terms):
            raise LegatoError(f"{flag} is only for --loss {', '.join(heeding)}")


class Terms:
    """Emits terms. Their labels become inputs of the graph, which terms of one output share."""

    def __init__(self, g: Builder, options: StepOptions, names: Names) -> None:
        self.g, self.options, self.names = g, options, names
        self.labels: dict[str, Tensor] = {}

    def total(self, terms: Sequence[Term], operands: Sequence[Named], in_parts: bool) -> Tensor:
        """A scalar, in float32 for halves.

        With `in_parts`, the graph sees a part of a batch, and the input `share_<i>` is that part's
        weight in the mean of term `i`.
        """
        values = []
        for index, (term, results) in enumerate(zip(terms, operands)):
            if term.labels_name is None:
                output = f"{next(iter(results))}_" if len(terms) > 1 else ""
                term = replace(term, labels_name=f"{output}labels")
            value = self.value(term, results)
            if in_parts:
                share = self.g.input(self.names.claim(f"share_{index}"), dtypes.FLOAT64, ())
                value *= share.astype(value.dtype)
            values.append(value if term.weight == 1 else value * term.weight)
        return _added(values)

    def value(self, term: Term, results: Named) -> Tensor:
        """Without the term's weight."""
        g, loss = self.g, term.loss
        if term.name in ("sum", "mean"):
            return _added([loss.formula(g, _widened(y), None) for y in results.values()])
        if len(results) > 1:
            raise LegatoError(f"--loss {term.name} takes one tensor, and --of names {len(results)}")
        (y,) = results.values()
        classes = [self._classes(term, y)] if loss.has_classes else []
        labels = None
        if loss.labels is not Labels.NONE:
            labels = self._labels(term, y, classes[0].axis if classes else None)
        with about_rule(loss.formula):
            value = loss.formula(g, _widened(y), labels, *classes)
        if not isinstance(value, Tensor) or not value.is_float or value.known_shape not in _SINGLE:
            raise LegatoError(f"--loss {term.name} must return a float scalar, not {value!r}")
        return value.reshape()

    def _classes(self, term: Term, y: Tensor) -> Classes:
        axis = class_axis(y, self.options.class_axis if term.axis is None else term.axis)
        weights, count = self.options.class_weights, y.shape[axis]
        if weights is None or "--class-weights" not in term.loss.flags:
            return Classes(axis, None, self.options.label_smoothing)
        if isinstance(count, int) and count != len(weights):
            raise LegatoError(f"--class-weights has {len(weights)} numbers, for {count} classes")
        return Classes(axis, tuple(weights), self.options.label_smoothing)

    def _labels(self, term: Term, y: Tensor, axis: int | None) -> Tensor:
        name, (dtype, shape) = str(term.labels_name), term.labels_like(y, axis)
        if name not in self.labels:
            self.labels[name] = self.g.input(self.names.claim(name), dtype, shape)
        labels = self.labels[name]
        takes_any = term.is_own or term.name == "dice"
        if not takes_any and (labels.is_float, labels.rank) != (dtype in dtypes.FLOATS, len(shape)):
            raise LegatoError(f"--loss {term.name} needs other '{name}' than the loss before it")
        return labels.astype(_widened(y).dtype) if labels.is_float else labels


def _added(values: Sequence[Tensor]) -> Tensor:
    first, *others = values
    return sum((other.astype(first.dtype) for other in others), first)


def _widened(x: Tensor) -> Tensor:
    return x.astype(dtypes.accumulator(x.dtype))
