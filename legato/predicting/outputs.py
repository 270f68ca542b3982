"""Which of a model's outputs have a value for each sample, and taking those out of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from legato.autodiff.options import Patterns
from legato.autodiff.selection import Named
from legato.data.dataset import fixed_batch
from legato.errors import LegatoError, UnsupportedError
from legato.inputs.feeding import required_inputs
from legato.inputs.tokens import TokenInputs
from legato.ir import Dim, Tensor, dims, dtypes
from legato.messages import listed
from legato.training.programs import Typed

_CACHES = ("present", "past", "key_cache", "value_cache")
# Their label need not be that of their largest score.
_DECIDERS = ("ai.onnx.ml::LinearClassifier", "ai.onnx.ml::SVMClassifier")


@dataclass(frozen=True)
class SampledOutput:
    name: str
    tensor: Tensor
    axis: int | None  # of the samples. A model that takes one at a time needs none
    strings: Sequence[str] = ()  # those that its numbers stand for

    @property
    def shape(self) -> tuple[Dim, ...]:
        """For one sample."""
        return tuple(n for axis, n in enumerate(self.tensor.shape) if axis != self.axis)

    @property
    def long_axes(self) -> list[int]:
        """Those of a sample's axes whose size is not 1."""
        return [axis for axis, n in enumerate(self.shape) if n != 1]

    @property
    def has_free_axes(self) -> bool:
        return not dims.is_static(self.shape)

    def by_sample(self, result: np.ndarray, count: int) -> np.ndarray:
        """With the samples first, and in a type that NumPy can store."""
        if self.tensor.is_float and result.dtype.kind != "f":
            result = result.astype(np.float32)
        if self.strings:
            result = np.array(self.strings)[result]
        if self.axis is None:
            return result[None]
        if result.shape[self.axis] != count:
            found = f"'{self.name}' has the shape {dims.show(result.shape)} for {count} samples"
            raise UnsupportedError(f"{found}; name outputs that have one row for each with --of")
        return np.moveaxis(result, self.axis, 0)

    def without_padding(self, array: np.ndarray, mask: np.ndarray, is_fixed: bool) -> np.ndarray:
        """If it has a value for each token, those come first, and then zeros.

        `is_fixed` says that the model takes one length, so that no axis is known by being free.
        """
        is_long_enough = array.ndim > 1 and array.shape[1] == mask.shape[1]
        if not is_long_enough or (
            isinstance(self.shape[0], int) and not (is_fixed and array.ndim > 2)
        ):
            return array
        packed = np.zeros_like(array)
        packed[np.arange(mask.shape[1]) < mask.sum(1, keepdims=True)] = array[mask]
        return packed


def sampled_outputs(model: Typed, of: Patterns) -> tuple[list[SampledOutput], list[str]]:
    """Those that `--of` names or else the model's own, and the names of those that are left out."""
    inputs = list(required_inputs(model.graph).values())
    named = model.results(of) if listed(of) else _own_outputs(model)
    found = [_sampled(name, y, inputs) for name, y in named.items()]
    left_out = [name for name, output in zip(named, found) if output is None]
    if left_out and (listed(of) or not any(found)):
        cause = f"'{left_out[0]}' has no numbers for each sample"
        raise LegatoError(f"{cause}; name another tensor with --of, or use `legato run`")
    return list(filter(None, found)), left_out


def _own_outputs(model: Typed) -> Named:
    """Without a decoder's cache. scikit-learn's list of dictionaries stands for its array."""
    has_cache = TokenInputs(model.graph).cache is not None
    outputs: Named = {}
    for name, y, _ in model.graph.outputs:
        zipped = y.behind({"Identity"}).made_by("ai.onnx.ml::ZipMap")
        if not (outputs and has_cache and any(word in str(name) for word in _CACHES)):
            outputs[str(name)] = zipped.inputs[0] if zipped else y
    return outputs


def _sampled(name: str, y: Tensor, inputs: list[Tensor]) -> SampledOutput | None:
    node = y.behind({"Identity", "Cast"}).node
    if node and node.op in _DECIDERS and y.known_dtype == np.dtype(object):
        # The runtime has no strings, so the classes are numbered for it.
        attrs, strings = dict(node.attrs), node.attrs.get("classlabels_strings", ())
        attrs |= {"classlabels_strings": None, "classlabels_ints": list(range(len(strings)))}
        output = _sampled(name, y.g.ops(node.op, 2, *node.inputs, **attrs)[0], inputs)
        return output and replace(output, strings=strings)
    if y.known_shape is None or y.known_dtype not in dtypes.ORDINARY:
        return None
    fixed = fixed_batch(inputs)
    batches = [fixed] if fixed else [dims.by_name(x.shape[0]) for x in inputs if x.known_shape]
    axes = [axis for axis, n in enumerate(y.shape) if dims.by_name(n) in batches]
    if fixed == 1:
        return SampledOutput(name, y, axes[0] if axes else None)
    axes += [axis for axis, n in enumerate(y.shape) if not isinstance(n, int)]
    return SampledOutput(name, y, axes[0]) if axes else None
