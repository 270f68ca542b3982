"""The loss of a job: its default, the check of its labels, and the weight of each batch."""

from dataclasses import dataclass, replace

import numpy as np

from legato.autodiff.logits import last_activation
from legato.autodiff.losses import BLANK, IGNORED, LENGTHS, Labels
from legato.autodiff.operands import operand, settled, with_parameters
from legato.autodiff.options import StepOptions
from legato.autodiff.own_losses import Declared, LabelType
from legato.autodiff.selection import Named
from legato.autodiff.terms import Further, Term, read_term, require_heeded
from legato.data.dataset import LABELS, Dataset, chunks
from legato.errors import InputError
from legato.ir import Arrays, Dim, Tensor, dims, dtypes
from legato.training.programs import Typed

_BY_HEAD = {"regress": "mse", "embed": "contrastive"}


@dataclass(frozen=True)
class Goal:
    """A term of the loss, with its tensor, its class axis and its labels settled."""

    term: Term
    results: Named  # the model's tensors that it depends on
    y: Tensor  # what the loss is taken on
    description: str
    is_taught: bool = False  # whether its labels come from the teacher
    class_weights: np.ndarray | None = None

    @property
    def classes(self) -> Dim | None:
        return None if self.term.axis is None else self.y.shape[self.term.axis]

    @property
    def is_binary(self) -> bool:
        """Whether one score a sample decides between two classes."""
        return self.term.name == "bce-logits" and self.y.shape[1:] in ((), (1,))

    @property
    def labels(self) -> Tensor | None:
        """A tensor with the name and the type of its labels."""
        if self.term.loss.labels is Labels.NONE:
            return None
        dtype, shape = self.term.labels_like(self.y)
        dtype = dtypes.accumulator(dtype) if self.is_taught else dtype
        return Tensor(dtype, shape, self.term.labels_name)

    @property
    def further(self) -> dict[str, Tensor]:
        """Likewise for its other inputs, by parameter."""
        given = self.term.further(self.y).items()
        return {key: Tensor(dtype, shape, name) for key, (name, (dtype, shape)) in given}

    def count(self, given: Arrays, samples: int) -> float:
        """The denominator of its mean over a batch, up to a constant factor."""
        term, labels = self.term, given.get(str(self.term.labels_name))
        if labels is None or term.is_open or term.name in ("dice", "ctc"):
            return samples
        if term.name == "kl":
            return int(np.count_nonzero(labels.sum(term.axis) > 0))
        if labels.dtype.kind != "i":
            return labels.size // (1 if term.axis is None else labels.shape[term.axis])
        counted = labels[:, 1:] if term.name == "next-token" else labels
        counted = counted[counted != IGNORED]
        return counted.size if self.class_weights is None else self.class_weights[counted].sum()

    def check(self, data: Dataset) -> None:
        name = str(self.term.labels_name)
        if self.term.is_own or name not in data.labels or self.labels is None:
            return
        for start, chunk in chunks(data.labels[name]):
            bad, allowed = self._out_of_range(chunk, self.labels.is_float)
            if bad.any():
                place = tuple(np.argwhere(bad)[0])
                found = f"'{name}' holds {chunk[place]} at {data.place(start + place[0])}"
                raise InputError(f"{found}, which is out of range: {allowed}")
            if self.term.name == "ctc":
                self._require_room(chunk, start, data)

    def _require_room(self, symbols: np.ndarray, start: int, data: Dataset) -> None:
        """CTC needs a frame for each symbol, and one for a blank between two equal ones."""
        frames = data.size_of(self.y.shape[2 if self.term.axis == 1 else 1])
        is_symbol = symbols > BLANK
        repeats = (symbols[:, 1:] == symbols[:, :-1]) & is_symbol[:, 1:]
        needs = is_symbol.sum(1) + repeats.sum(1)
        room = np.full(len(needs), np.iinfo(np.int64).max if frames is None else frames)
        if (lengths := self.further.get(LENGTHS)) is not None:
            given = data.labels[str(lengths.name)][start : start + len(needs)]
            if (bad := (given < 1) | (given > room)).any():
                place = data.place(start + int(bad.argmax()))
                found = f"'{lengths.name}' holds {given[bad][0]} at {place}"
                raise InputError(f"{found}; it counts frames of the output, 1 to {frames or 'all'}")
            room = given
        if (needs > room).any():
            first = int((needs > room).argmax())
            found = f"the labels at {data.place(start + first)} need {needs[first]}"
            raise InputError(f"{found} frames, and there are {room[first]}")

    def _out_of_range(self, labels: np.ndarray, is_float: bool) -> tuple[np.ndarray, str]:
        if self.term.loss.labels is Labels.VALUES:
            return ~np.isfinite(labels), "it must be finite"
        if is_float:
            return ~((labels >= 0) & (labels <= 1)), "probabilities lie between 0 and 1"
        classes = self.classes if isinstance(self.classes, int) else np.inf
        is_ignored = labels.astype(np.int64) == IGNORED
        if self.term.name == "ctc":
            is_late = np.logical_or.accumulate(is_ignored, 1) & ~is_ignored
            bad = (labels >= classes) | ((labels <= BLANK) & ~is_ignored) | is_late
            return bad, f"symbols run from 1 to {classes - 1}, and {IGNORED} pads at the end"
        bad = (labels >= classes) | ((labels < 0) & ~is_ignored)
        return bad, f"classes run from 0 to {classes - 1}, and {IGNORED} is ignored"


class Objective:
    def __init__(
        self,
        model: Typed,
        options: StepOptions,
        terms: list[Term],
        data: Dataset,
        head: str | None,
        has_teacher: bool,
    ) -> None:
        self._model, self._options, self._data = model, options, data
        self._has_teacher = has_teacher
        terms = [with_parameters(t, model.graph, model.results(t.of or options.of)) for t in terms]
        if has_teacher and not any(map(takes_teacher, terms)):
            terms = [*terms, read_term("mse" if head in _BY_HEAD else "kl")]
        terms = terms or [replace(read_term(self._default_loss(head)), is_implied=True)]
        require_heeded(terms, options)
        outputs = [model.results(term.of or options.of) for term in terms]
        labelled = {
            next(iter(results))
            for term, results in zip(terms, outputs)
            if term.loss.labels is not Labels.NONE and not (has_teacher and takes_teacher(term))
        }
        # Among several terms, labels that are missing are reported by their output's name.
        has_plain = len(terms) == 1 or LABELS in data.labels or data.has_tokens
        may_be_plain = has_plain and len(labelled) == 1
        self.goals = [self._goal(t, results, may_be_plain) for t, results in zip(terms, outputs)]
        self.description = " + ".join(
            ("" if goal.term.weight == 1 else f"{goal.term.weight:g} * ") + goal.description
            for goal in self.goals
        )
        self.results = {name: y for goal in self.goals for name, y in goal.results.items()}
        self.needs_whole_batches = any(term.name == "contrastive" for term in terms)

    def _default_loss(self, head: str | None) -> str:
        (y, *others), data = self._model.results(self._options.of).values(), self._data
        if others or not y.rank:
            return "mean"
        if head in _BY_HEAD:
            return _BY_HEAD[head]
        if data.longest is not None and LABELS not in data.labels and y.rank == 3 and not head:
            return "next-token"
        last, labels = last_activation(y), data.require_labels(LABELS)
        is_whole = labels.dtype.kind in "iub"
        if last is not None and (is_whole or not last.is_blended):
            is_chance = last.op == "Softmax" and y.shape[1:] in ((), (1,))  # of one class
            if last.op == "Sigmoid" or last.second is not None or is_chance:
                return "bce-logits"
        if is_whole and not (head and labels.shape[1:] > (1,)):
            return "cross-entropy"
        if head:
            return "soft-cross-entropy" if np.allclose(labels[:256].sum(-1), 1) else "bce-logits"
        is_distribution = last is not None and last.axis is not None and not last.is_blended
        return "soft-cross-entropy" if is_distribution else "mse"

    def _goal(self, term: Term, results: Named, may_be_plain: bool) -> Goal:
        """Its labels are `<output>_labels`, or with `may_be_plain` else those called `labels`."""
        (output, y), model = next(iter(results.items())), self._model
        if term.is_plain:
            is_own = len(results) == 1 and not y.rank and term.is_implied
            what = f"the {term.name} of {', '.join(results)}"
            return Goal(term, results, y, f"the model's own '{output}'" if is_own else what)
        is_taught = self._has_teacher and takes_teacher(term)
        if is_taught:
            term = replace(term, labels_name=f"{output}_teacher_{term.name}")
            term = replace(term, labels_type=(y.dtype, y.shape)) if term.is_own else term
        else:
            own = f"{output}_labels"
            is_plain = may_be_plain and own not in self._data.labels
            term = self._typed_by_data(replace(term, labels_name=LABELS if is_plain else own), y)
        term = replace(term, given=self._further(term, y))
        term = settled(term, model.graph, model.named, self._options)
        (name,), axis = term.of, term.axis
        y = operand(term, model.named[name])
        if axis is not None and (y.shape[axis] == 1 or y.rank == 1) and term.name != "dice":
            remedy = "use --loss bce-logits for yes or no, or --loss mse for a quantity"
            raise InputError(f"'{name}' has one score a sample, too few for {term.name}; {remedy}")
        where = f"the logits behind '{output}'" if term.activation else f"'{output}'"
        where = where if name == output else f"the logits '{name}', behind '{output}'"
        where += ", against the teacher" if is_taught else ""
        weights = self._options.class_weights if "--class-weights" in term.loss.flags else None
        weighing = None if weights is None else np.array(weights, np.float64)
        read = {each: model.named[each] for each in (name, *term.reads.values())}
        results = {n: x for n, x in read.items() if n == name or x not in model.graph.inputs}
        return Goal(term, results, y, f"{term.name} on {where}", is_taught, weighing)

    def _typed_by_data(self, term: Term, y: Tensor) -> Term:
        """Gives a user's function, and dice with masks, the type of labels that the data has."""
        labels = self._data.labels.get(str(term.labels_name))
        if term.name == "dice" and labels is not None and labels.ndim == y.rank:
            return replace(term, labels_type=(dtypes.accumulator(y.dtype), y.shape))
        if term.parameters is None or term.parameters.labels is None:
            return term
        if labels is None:
            return replace(term, loss=replace(term.loss, labels=Labels.NONE))
        declared, (dtype, shape) = (
            term.parameters.labels,
            _type_of(labels, term.parameters.labels, y),
        )
        is_like = labels.ndim == y.rank and all(
            n == m for n, m in zip(labels.shape[1:], y.shape[1:]) if isinstance(m, int)
        )
        is_column = y.shape[1:] == (1,) and labels.ndim == 1  # which would broadcast to a square
        if declared.shape is None and (is_like or is_column):
            dtype = dtypes.accumulator(y.dtype) if declared.dtype is None else dtype
            shape = y.shape
        return replace(term, labels_type=(dtype, shape))

    def _further(self, term: Term, y: Tensor) -> Further:
        """The arrays of the data that a term takes beside its labels."""
        if term.parameters is not None:
            return {
                name: (name, _type_of(self._data.require_labels(name), declared, y))
                for name, declared in term.parameters.further.items()
            }
        name = term.lengths_name(self._model.named)
        if term.name == "ctc" and name in self._data.labels:
            return {LENGTHS: (name, (dtypes.INT64, y.shape[:1]))}
        return {}

    def bind(self, data: Dataset) -> None:
        """Check the data's labels, and have its batches bring them."""
        for goal in self.goals:
            if (labels := goal.labels) is not None and not goal.is_taught:
                padding = IGNORED if goal.term.name == "next-token" else None
                try:
                    data.expect(str(labels.name), labels, padding)
                except InputError as error:
                    error.args = (f"{error} (the loss is {goal.description})",)
                    raise
            for x in goal.further.values():
                data.expect(str(x.name), x)
            if not goal.is_taught:
                goal.check(data)
        data.is_bound = True

    def counts(self, labels: Arrays, samples: int) -> np.ndarray:
        return np.array([goal.count(labels, samples) for goal in self.goals], np.float64)


def takes_teacher(term: Term) -> bool:
    return term.loss.labels in (Labels.PROBABILITIES, Labels.VALUES)


def _type_of(array: np.ndarray, declared: Declared, y: Tensor) -> LabelType:
    """As a user's function gets an array, unless its parameter says otherwise."""
    sizes = [dims.unknown() for _ in array.shape[1:]] if declared.shape is None else declared.shape
    dtype = dtypes.accumulator(y.dtype) if array.dtype.kind == "f" else dtypes.INT64
    return dtype if declared.dtype is None else declared.dtype, (
        *(y.shape[:1] or [dims.unknown()]),
        *sizes,
    )
