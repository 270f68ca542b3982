"""What a model's output stands for: one class, several classes, or numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from legato.autodiff.logits import last_activation
from legato.autodiff.losses import LOSSES
from legato.data.companions import CONFIG
from legato.data.reading import Reading
from legato.errors import LegatoError
from legato.ir import Dim, Graph, Tensor, dims, traits
from legato.messages import some
from legato.predicting.options import CLASS, CLASSES, NUMBERS
from legato.predicting.outputs import SampledOutput

_BY_PROBLEM = {"multi_label_classification": CLASSES, "regression": NUMBERS}  # of transformers
_FEATURES = re.compile("embed|feature|hidden|pool|latent|vector|^variable$", re.IGNORECASE)
_CLASS_LISTS = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")
_AROUND_A_NORM = traits.CASTS | {"Add", "Clip", "Expand", "Max"}


@dataclass(frozen=True)
class Meaning:
    output: SampledOutput
    kind: str
    names: list[str] | None  # of the classes
    activation: str | None  # the op that has made probabilities of the scores, if one has
    is_classical: bool  # as of scikit-learn, whose scores are no logits
    own_labels: Sequence[str] = ()  # for each class, what an output called `label` would hold

    @property
    def is_yes_or_no(self) -> bool:
        """Whether one score decides between two classes."""
        return self.kind != NUMBERS and not self.output.long_axes

    @property
    def is_by_token(self) -> bool:
        return self.kind != NUMBERS and len(self.output.long_axes) == 2

    def require_flat(self) -> None:
        """A cell of a table holds a number or a list."""
        if len(self.output.long_axes) > 1 and not self.is_by_token:
            found = f"'{self.output.name}' has {dims.show(self.output.shape)} for each sample"
            remedy = "write an .npz, or name another tensor with --of"
            raise LegatoError(f"{found}, which is too much for a cell; {remedy}")

    def __str__(self) -> str:
        if self.kind == NUMBERS:
            return f"'{self.output.name}' is read as numbers"
        how_many = "any" if self.kind == CLASSES else "one"
        found = f"'{self.output.name}' is read as a choice of {how_many} of"
        names = f": {some(self.names, 8)}" if self.names else ", which have no names"
        return f"{found} {_class_count(self.output)} classes{names}"


def find_meaning(output: SampledOutput, reading: Reading, asked: str | None) -> Meaning:
    y, count = output.tensor, _class_count(output)
    has_head = "head" in reading.preprocessing  # which the model's old labels know nothing of
    classical = None if has_head else _classical_names(reading.graph)
    names = reading.classes or classical
    if not y.is_float:  # the number of a class, perhaps
        return Meaning(output, NUMBERS, None if classical else names, None, False)
    names = names if names and len(names) == count else None
    activation = found.op if (found := last_activation(y)) else None
    rank = len(output.long_axes)
    if asked is not None:
        kind = asked
    elif rank > 2 or (rank == 2 and not names):
        kind = NUMBERS
    elif activation in traits.SOFTMAXES or (classical and names):
        kind = CLASS
    else:
        kind = _recorded_kind(output, reading, names) or _likely_kind(output, names, activation)
    if kind != NUMBERS and rank > 2:
        raise LegatoError(
            f"'{output.name}' has the shape {dims.show(y.shape)}, not that of classes"
        )
    kind = CLASS if kind == CLASSES and not rank else kind
    numbers = range(count) if kind == CLASS and isinstance(count, int) and not has_head else ()
    own = classical if classical and len(classical) == count else list(map(str, numbers))
    return Meaning(output, kind, names, activation, classical is not None, own)


def _class_count(output: SampledOutput) -> Dim:
    return output.shape[output.long_axes[-1]] if output.long_axes else 2


def _recorded_kind(output: SampledOutput, reading: Reading, names: list[str] | None) -> str | None:
    """By what training or Hugging Face's config has recorded of the model's first output."""
    first = next((y.tensor for y in reading.graph.outputs if y.tensor.is_float), None)
    if output.tensor is not first:
        return None
    head = reading.preprocessing.get("head")
    if loss := LOSSES.get(reading.preprocessing.get("loss", "")):
        return CLASS if loss.has_classes else CLASSES if loss.applies == "Sigmoid" else NUMBERS
    if head == "classify" and not names:
        cause = "the model was tuned on rows of labels, and does not say by which loss"
        raise LegatoError(f"{cause}; give --answer {CLASS} or --answer {CLASSES}")
    if head is not None:
        return CLASS if head == "classify" else NUMBERS
    return _BY_PROBLEM.get(str(reading.companions.settings(CONFIG).get("problem_type")))


def _likely_kind(output: SampledOutput, names: list[str] | None, activation: str | None) -> str:
    if activation == "Sigmoid":
        return CLASSES
    is_features = _FEATURES.search(output.name) or _is_features(output.tensor)
    may_score = output.long_axes and isinstance(_class_count(output), int) and not is_features
    return CLASS if names or may_score else NUMBERS


def _is_features(y: Tensor) -> bool:
    """Whether it is scaled to unit length, or comes from a regressor of `ai.onnx.ml`."""
    node = y.behind(traits.CASTS | traits.RESHAPES | {"Identity"}).node
    if node is not None and node.op == "Div":
        node = node.inputs[1].behind(_AROUND_A_NORM).node
    return node is not None and node.op.endswith(("Regressor", "LpNormalization", "ReduceL2"))


def _classical_names(graph: Graph) -> list[str] | None:
    """The classes of a classifier of `ai.onnx.ml`, or those that its last step looks up."""
    for node in reversed(graph.nodes):
        if node.op == "ai.onnx.ml::ArrayFeatureExtractor" and node.inputs[0].stored is not None:
            if not node.inputs[0].is_float:
                return list(map(str, node.inputs[0].stored.ravel()))
        elif listed := next(filter(None, map(node.attrs.get, _CLASS_LISTS)), None):
            return list(map(str, listed))
    return None
