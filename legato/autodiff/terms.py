"""`--loss [OUTPUT=][WEIGHT*]LOSS`: reading each term."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from legato.autodiff.logits import Activation
from legato.autodiff.losses import LENGTHS, LOSSES, Labels, Loss
from legato.autodiff.options import StepOptions, listed
from legato.autodiff.own_losses import LabelType, Parameters
from legato.errors import LegatoError, UnsupportedError
from legato.ir import Tensor, dims, dtypes
from legato.lowerings.registry import load_rules
from legato.messages import suggestion

Further = Mapping[str, tuple[str, LabelType]]  # by parameter, an input's name and type

_TERM = re.compile(r"(?:(?P<output>.+?)=)?\s*(?:(?P<weight>[-+.\deE]+)\s*\*\s*)?(?P<name>.+)", re.S)


@dataclass(frozen=True)
class Term:
    name: str
    loss: Loss
    of: tuple[str, ...] = ()  # or else those of `--of`
    weight: float = 1
    is_implied: bool = False  # whether training chose it, for want of a `--loss`
    # What `operands.py` settles, having seen the model.
    is_settled: bool = False
    axis: int | None = None
    activation: Activation | None = None  # that is still to be undone
    parameters: Parameters | None = None  # of a user's function
    # What training settles, having seen the data.
    labels_name: str | None = None
    labels_type: LabelType | None = None
    given: Further | None = None

    @property
    def is_own(self) -> bool:
        return self.name not in LOSSES

    @property
    def is_plain(self) -> bool:
        return self.name in ("sum", "mean")

    @property
    def is_open(self) -> bool:
        """Whether only its graph tells how the parts of a batch add up."""
        return self.is_own or self.is_plain

    @property
    def is_trusted(self) -> bool:
        """Whether the user has said how they do."""
        return self.is_plain and not self.is_implied

    def indivisible(self, cause: Exception) -> UnsupportedError:
        remedy = "train on whole batches, with one rank and no --accumulate"
        if self.is_own:
            return UnsupportedError(
                f"--loss {self.name} cannot be taken in parts: {cause}; {remedy}"
            )
        hint = "or say that it is a mean or a sum over the samples, by --loss mean or sum"
        return UnsupportedError(
            f"the model's own loss cannot be taken in parts: {cause}; {remedy}, {hint}"
        )

    @property
    def reads(self) -> Mapping[str, str]:
        """The model's other inputs and outputs that it reads, by parameter."""
        return self.parameters.tensors if self.parameters else {}

    def further(self, y: Tensor) -> Further:
        """Its inputs beside the labels."""
        if self.given is not None or self.parameters is None:
            return self.given or {}
        return {name: (name, kind) for name, kind in self.parameters.further_types(y).items()}

    def lengths_name(self, taken: Container[str]) -> str:
        """A model's own `input_lengths` counts what goes in, and not the frames that come out."""
        name = str(self.labels_name).removesuffix("labels") + LENGTHS
        return f"ctc_{name}" if name in taken else name

    def labels_like(self, y: Tensor) -> LabelType:
        kind, axis = self.loss.labels, self.axis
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
