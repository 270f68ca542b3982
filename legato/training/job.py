"""A model, its data and its loss, made to fit each other. Training and `eval` both begin here."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from legato.autodiff.losses import Labels
from legato.autodiff.operands import with_parameters
from legato.autodiff.options import StepOptions
from legato.autodiff.terms import Term, read_terms
from legato.data import metadata
from legato.data.arrays import Stream
from legato.data.dataset import LABELS, Batch, Dataset, chunks
from legato.data.opening import Data, Source, column_roles, open_data, title
from legato.data.reading import LabelKind, Reading
from legato.data.version_1 import as_in_version_1
from legato.errors import InputError, LegatoError, about, warn
from legato.inputs.feeding import required_inputs
from legato.inputs.tokens import TokenInputs
from legato.ir import Module, Tensor, needed, schemas
from legato.messages import shell_word, some
from legato.training import heads
from legato.training.objective import Objective, takes_teacher
from legato.training.options import BATCH_SIZE, BATCH_TOKENS, Adaptation, DataOptions
from legato.training.programs import Typed
from legato.training.teacher import Teacher

_MOST_UNSEEN_CLASSES = 100_000  # that a head may have beyond the number of samples
_LABELS_BY_HEAD = {"classify": LabelKind.CLASSES, "regress": LabelKind.NUMBERS}


@dataclass(frozen=True)
class Outset:
    """What a run's samples depend on beside its command. A resumed run has its checkpoint's."""

    preprocessing_version: int = metadata.VERSION
    time: datetime = field(default_factory=datetime.now)


class Job:
    """`model` has its new head, and the metadata that it will be written with."""

    def __init__(
        self,
        module: Module,
        path: Path | None,
        source: Source,
        options: StepOptions,
        how: Adaptation,
        data_options: DataOptions,
        teacher: Module | None,
        threads: int,
        outset: Outset,
    ) -> None:
        self.source, self.teacher_module = module, teacher
        self.options, self.threads, self.outset = options, threads, outset
        is_too_old = how.head and module.opset < schemas.OLDEST_WRITTEN  # for new nodes
        self.model = Typed(heads.at_opset(module, schemas.OLDEST_WRITTEN) if is_too_old else module)
        terms = read_terms(options)
        early = [self._before_head(term, how) for term in terms]
        stored = metadata.stored_preprocessing(module)
        self._head = how.head or (None if options.of else stored.get("head"))
        tokenizer = data_options.tokenizer
        reading = Reading(
            self.model.graph,
            self._needed_inputs(early, how),
            path,
            stored,
            column_roles(data_options.columns),
            None if tokenizer is None else Path(tokenizer),
            data_options.max_length,
            in_pairs=self._is_in_pairs(terms),
            labels=self._label_kind(early, how),
            classes=None if how.head else metadata.stored_classes(module, path),
            normalized=metadata.normalized_inputs(module),
            now=outset.time,
        )
        if outset.preprocessing_version == 1:
            reading = as_in_version_1(reading, module, has_new_head=how.head is not None)
        with about(title(source, "data")):
            self.data = self._open(source, reading)
            first = self.data.first
            self.classes, self.notes = first.classes or reading.classes, list(first.notes)
            width = self._head_width(how.head) if how.head else 0
        if reading.is_version_1 and first.preprocessing:
            self.notes.append("the data is read as by the release that began this run")
        if how.head:
            module, note = heads.with_head(self.model, how, width, options.seed)
            self.model = Typed(module)
            self.notes.append(note)
        self.objective = Objective(
            self.model, options, terms, first, self._head, teacher is not None
        )
        with about(title(source, "data")):
            self._require_fitting_classes()
            self._bind(self.data)
        taught = [goal for goal in self.objective.goals if goal.is_taught]
        start = reading.tokens.first_position
        self.teacher = None if teacher is None else Teacher(teacher, taught, threads, start)

        self.has_new_classes = self.classes != reading.classes
        preprocessing = stored | first.preprocessing
        preprocessing |= {"head": how.head} if how.head else {}
        preprocessing = self._with_loss(preprocessing, how)
        preprocessing["files"] = metadata.files_to_carry(reading)
        settled = {**reading.preprocessing, **preprocessing}
        self._reading = replace(reading, classes=self.classes, preprocessing=settled)
        named = self.classes if how.head else first.classes
        self.model.module = metadata.with_metadata(
            self.model.module, named, preprocessing, is_new_head=how.head is not None
        )

    def _with_loss(self, stored: dict[str, Any], how: Adaptation) -> dict[str, Any]:
        """The loss that labels teach the first output by tells `predict` how to read that."""
        first = next((y.name for y in self.model.graph.outputs if y.tensor.is_float), None)
        for goal in self.objective.goals:
            is_telling = _reads_labels(goal.term) and not (goal.term.is_own or goal.is_taught)
            if is_telling and first in goal.results:
                return stored | {"loss": goal.term.name}
        return {key: value for key, value in stored.items() if key != "loss" or not how.head}

    def _before_head(self, term: Term, how: Adaptation) -> Term:
        """With what a user's function asks of the model as it is now."""
        scored = () if how.head else self.model.results(term.of or self.options.of)
        return with_parameters(term, self.model.graph, scored)

    def _is_in_pairs(self, terms: list[Term]) -> bool:
        if terms or self.teacher_module is not None:
            return any(term.name == "contrastive" for term in terms)
        return self._head == "embed"

    def _label_kind(self, terms: list[Term], how: Adaptation) -> LabelKind:
        """Labels are read if a loss takes them from the data, or they size a new head."""
        if self.teacher_module is not None:
            is_read = any(_reads_labels(term) and not takes_teacher(term) for term in terms)
        else:
            is_read = any(map(_reads_labels, terms)) if terms else self._head != "embed"
        if is_read or how.head in _LABELS_BY_HEAD:
            return _LABELS_BY_HEAD.get(str(self._head), LabelKind.EITHER)
        return LabelKind.NONE

    def _open(self, source: Source, reading: Reading) -> Data:
        data = open_data(source, reading)
        if self._head and data.first.is_padded and reading.tokens.mask is None:
            warn("the model takes no attention mask, so the head pools over the padding too")
        return data

    def _needed_inputs(self, terms: list[Term], how: Adaptation) -> list[Tensor]:
        """Those that the loss depends on, or a batch normalization, which tracks statistics."""
        model, asked = self.model, [term.of or self.options.of for term in terms]
        inputs = list(required_inputs(model.graph).values())
        if how.head and any(asked):
            return inputs
        if how.head:
            ends = [heads.attachment(model, how.features)]
            if (mask := TokenInputs(model.graph).mask) is not None:
                ends.append(mask)
        else:
            ends = [y for of in asked or [self.options.of] for y in model.results(of).values()]
        ends += [model.named[name] for term in terms for name in term.reads.values()]
        ends += [node.output for node in model.graph.nodes if node.op == "BatchNormalization"]
        used = needed(model.graph.nodes, ends)[1]
        return [x for x in inputs if x in used]

    def _head_width(self, head: str) -> int:
        if head == "embed":
            return 0
        labels = self.data.first.require_labels(LABELS)
        if labels.dtype.kind not in "iubf":
            raise InputError(f"'{LABELS}' holds {labels.dtype}, where numbers are needed")
        if head == "regress" or labels.shape[1:] > (1,):
            return labels.shape[-1] if labels.ndim > 1 else 1
        if self.classes is None:
            if labels.dtype.kind == "f":
                raise InputError(f"'{LABELS}' holds {labels.dtype}; classes are whole numbers")
            arrays = (piece.require_labels(LABELS) for piece in self.data.pieces())
            count = 1 + max(int(chunk.max()) for array in arrays for _, chunk in chunks(array))
            if count > max(self.data.count, _MOST_UNSEEN_CLASSES):
                raise InputError(f"'{LABELS}' holds {count - 1}; number the classes from 0")
            self.classes = list(map(str, range(count)))
        if len(self.classes) < 2:
            raise InputError(f"a classifier needs two classes, and all are {some(self.classes)}")
        self.notes.append(f"{len(self.classes)} classes: {some(self.classes, 8)}")
        return len(self.classes)

    def _require_fitting_classes(self) -> None:
        goals = (goal for goal in self.objective.goals if goal.term.labels_name == LABELS)
        goal = next((goal for goal in goals if _reads_labels(goal.term)), None)
        if self.data.first.classes is None or goal is None or goal.term.is_own:
            return
        count = 2 if goal.is_binary else goal.classes
        names = self.data.first.classes
        if count != len(names) or goal.y.rank > 2:
            found = f"its labels name {len(names)} classes ({some(names)})"
            remedy = "--head classify adds a layer that does"
            raise InputError(f"{found}, which do not fit {goal.description}; {remedy}")

    def _bind(self, data: Data) -> None:
        for number, piece in enumerate(data.pieces()):
            with about(f"batch {number}" if isinstance(data, Stream) else None):
                self.objective.bind(piece)
        if isinstance(data, Stream):
            self.objective.bind(data.first)

    def held_out(self, source: Source) -> Data:
        """More data, read as the first was."""
        with about(title(source, "validation data")):
            data = self._open(source, self._reading)
            self._bind(data)
        return data

    def batch(self, data: Dataset, samples: np.ndarray, among: np.ndarray | None = None) -> Batch:
        if not data.is_bound:  # a stream makes each of its batches anew
            self.objective.bind(data)
        batch = data.batch(samples, among)
        if self.teacher is not None:
            with about("the teacher"):
                batch.labels.update(self.teacher.labels(batch))
        return batch

    def batch_size(self, asked: int | None, ranks: int) -> int:
        """Over all ranks."""
        first, fixed = self.data.first, self.data.first.fixed_batch
        if fixed is not None and self.objective.needs_whole_batches:
            raise LegatoError(f"pairs need a free batch size: {self.fixed_batch()}")
        if isinstance(self.data, Stream):
            if asked is not None:
                raise LegatoError("leave out --batch-size: the data comes in batches")
            asked = max(self.data.sizes)
            if fixed is not None and asked != fixed * ranks:
                raise LegatoError(f"the data has batches of {asked}, but {self.fixed_batch()}")
        if fixed is not None:
            if asked not in (None, fixed * ranks):
                raise LegatoError(f"leave out --batch-size: {self.fixed_batch()}")
            return fixed * ranks
        by_token = first.longest is not None and self.objective.goals[0].y.rank == 3
        most = max(1, BATCH_TOKENS // int(first.longest or 1)) if by_token else BATCH_SIZE
        return asked or min(BATCH_SIZE, most)

    def fixed_batch(self) -> str:
        first = self.data.first
        remedy = f"`legato convert --free {shell_word(f'{first.inputs[0].name}:0')}` frees it"
        return f"the model's batch size is fixed at {first.fixed_batch}; {remedy}"


def _reads_labels(term: Term) -> bool:
    return term.loss.labels is not Labels.NONE and term.name != "next-token"
