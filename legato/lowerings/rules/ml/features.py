"""The ops of `ai.onnx.ml` that prepare numeric features. The last axis holds the features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims, dtypes
from legato.ir.dtypes import FLOAT32, INT64
from legato.lowerings.registry import lowering
from legato.lowerings.rules.guards import required

ML = "ai.onnx.ml"


def as_rows(g: Builder, x: Tensor) -> Tensor:
    """A vector is one sample."""
    return g.unsqueeze(x, 0) if len(x.shape_of_rank(1, 2)) == 1 else x


def _per_feature(g: Builder, values: Sequence[float], x: Tensor, name: str) -> Tensor:
    if len(values) == 1:
        return g.const(values[0], x.dtype)
    dims.same(len(values), x.shape[-1] if x.rank else 1, f"the numbers of {name} and of features")
    return g.const(values, x.dtype)


def _matches(g: Builder, x: Tensor, values: np.ndarray) -> Tensor:
    """Equal, where NaN equals NaN."""
    is_nan = values != values
    same = g.equal(x, values)
    return same | (g.op("IsNaN", x) & g.const(is_nan)) if is_nan.any() else same


@lowering("Scaler", domain=ML)
def scaler(
    g: Builder, x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Tensor:
    x = x if x.dtype == dtypes.FLOAT64 else x.astype(FLOAT32)
    centered = x - _per_feature(g, offset, x, "offsets")
    return (centered * _per_feature(g, scale, x, "scales")).astype(FLOAT32)


@lowering("Normalizer", domain=ML)
def normalizer(g: Builder, x: Tensor, *, norm: str = "MAX") -> Tensor:
    """As in onnxruntime, MAX is the largest value, and not the largest magnitude."""
    reductions = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
    if norm not in reductions:
        raise ModelError(f"norm must be MAX, L1 or L2, not '{norm}'")
    x.shape_of_rank(1, 2)
    x = x.astype(FLOAT32)
    size = g.op(reductions[norm], x, g.const([x.rank - 1]))
    return x / g.where(g.equal(size, 0), 1, size)


@lowering("Binarizer", domain=ML)
def binarizer(g: Builder, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return ((x if x.is_float else x.astype(dtypes.FLOAT64)) > threshold).astype(x.dtype)


@lowering("Imputer", domain=ML)
def imputer(
    g: Builder,
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    imputed = imputed_value_floats if x.is_float else imputed_value_int64s
    replaced = np.array(replaced_value_float if x.is_float else replaced_value_int64, x.dtype)
    return g.where(_matches(g, x, replaced), _per_feature(g, imputed, x, "imputed values"), x)


@lowering("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(g: Builder, x: Tensor, indices: Tensor) -> Tensor:
    rows = g.unsqueeze(x, 0) if x.rank == 1 else x
    return g.gather(rows, indices.reshape(indices.size), -1)


@lowering("FeatureVectorizer", domain=ML)
def feature_vectorizer(g: Builder, *inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut or padded with zeros to its number of features."""
    dims.same(len(inputs), len(inputdimensions), "the numbers of inputs and of their dimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions):
        rows = g.op("Flatten", x.astype(FLOAT32), axis=1 if x.rank > 1 else 0)
        parts.append(g.pad(rows, [0], [width - rows.shape[1]]))
    return g.concat(parts, 1)


@lowering("OneHotEncoder", domain=ML)
def one_hot_encoder(g: Builder, x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    hot = g.equal(g.unsqueeze(x.astype(INT64), -1), g.const(cats_int64s, INT64)).astype(FLOAT32)
    if zeros:
        return hot
    return required(g, hot, g.sum(hot, -1) > 0, "a value is in none of its categories")


_LISTS: dict[str, np.dtype] = {"floats": FLOAT32, "int64s": INT64, "strings": np.dtype(object)}
_DEFAULTS = {"f": ("float", -0.0), "i": ("int64", -1), "O": ("string", "_Unused")}


def _listed(role: str, attrs: dict[str, Any]) -> np.ndarray:
    if f"{role}_tensor" in attrs:
        return attrs[f"{role}_tensor"].ravel()
    for suffix, dtype in _LISTS.items():
        if f"{role}_{suffix}" in attrs:
            return np.array(attrs[f"{role}_{suffix}"], dtype)
    raise UnsupportedError(f"it has no numeric {role}")


@lowering("LabelEncoder", domain=ML)
def label_encoder(g: Builder, x: Tensor, **attrs: Any) -> Tensor:
    keys, values = _listed("keys", attrs), _listed("values", attrs)
    if keys.dtype == object:
        raise UnsupportedError("its keys are strings, and not numbers")
    dims.same(keys.size, values.size, "the numbers of keys and of values")
    name, usual = _DEFAULTS[values.dtype.kind]
    default = np.array(attrs.get("default_tensor", attrs.get(f"default_{name}", usual)))
    table = np.concatenate([default.astype(values.dtype).ravel(), values])
    firsts = np.unique(keys, return_index=True)[1]  # of equal keys, as in onnxruntime
    hits = _matches(g, g.unsqueeze(x, -1), keys[firsts].astype(x.dtype)).astype(dtypes.INT32)
    return g.gather(g.const(table), g.sum(hits * g.const(firsts + 1, dtypes.INT32), -1))
