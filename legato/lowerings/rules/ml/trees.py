"""The tree ensembles of `ai.onnx.ml`: their attributes as a `Forest`, and their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dims
from legato.ir.dtypes import FLOAT32, FLOAT64
from legato.lowerings.registry import in_float32, lowering
from legato.lowerings.rules.ml.features import ML, as_rows
from legato.lowerings.rules.ml.forests import MEMBER, MODES, Forest, Votes, predicted
from legato.lowerings.rules.ml.scores import (
    TRANSFORMS,
    best_label,
    binary_label,
    class_labels,
    transformed,
)

Attributes = dict[str, Any]

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in TreeEnsemble's order
_LEAF = -1
_MODE_NUMBERS = {f"BRANCH_{mode}": i for i, mode in enumerate(MODES[:MEMBER])} | {"LEAF": _LEAF}


def _listed(attrs: Attributes, name: str) -> np.ndarray:
    """A list of floats may also be a tensor, which can hold doubles."""
    spelled = f"{name}_as_tensor" if f"{name}_as_tensor" in attrs else name
    values = np.ravel(attrs.get(spelled, ()))
    return values if values.size else values.astype(np.int64)


def _columns(attrs: Attributes, prefix: str, *names: str) -> list[np.ndarray]:
    """Lists of one length."""
    columns = [_listed(attrs, f"{prefix}_{name}") for name in names]
    for name, column in zip(names, columns):
        what = f"the lengths of {prefix}_{names[0]} and {prefix}_{name}"
        dims.same(len(columns[0]), len(column), what)
    return columns


def _missing_is_true(attrs: Attributes, count: int) -> np.ndarray:
    given = _listed(attrs, "nodes_missing_value_tracks_true")
    dims.same(len(given) or count, count, "the numbers of nodes and of rules for missing values")
    return given.astype(bool) if given.size else np.zeros(count, bool)


def _read_by_ids(attrs: Attributes, kind: str) -> tuple[Forest, Votes]:
    """The older ops name a node by its tree and an id. A tree's first node is its root."""
    names = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
    trees, ids, spelled, features, thresholds, if_true, if_false = _columns(attrs, "nodes", *names)
    distinct, which = np.unique(spelled, return_inverse=True)
    if unknown := set(distinct.tolist()) - _MODE_NUMBERS.keys():
        raise ModelError(f"a node cannot have the mode '{min(unknown)}'")
    modes = np.array([_MODE_NUMBERS[mode] for mode in distinct], np.int64)[which]
    is_branch = modes != _LEAF
    leaves_first = np.argsort(is_branch, kind="stable")
    keys = zip(trees[leaves_first].tolist(), ids[leaves_first].tolist())
    numbers = {key: number for number, key in enumerate(keys)}
    if len(numbers) < len(ids):
        raise ModelError("two nodes of a tree have the same id")

    def numbered(trees: np.ndarray, ids: np.ndarray) -> np.ndarray:
        return np.array([numbers.get(key, -1) for key in zip(trees.tolist(), ids.tolist())], int)

    firsts = np.sort(np.unique(trees, return_index=True)[1])
    forest = Forest(
        leaves=int((~is_branch).sum()),
        roots=numbered(trees[firsts], ids[firsts]),
        features=features[is_branch],
        thresholds=thresholds[is_branch],
        modes=modes[is_branch],
        if_true=numbered(trees[is_branch], if_true[is_branch]),
        if_false=numbered(trees[is_branch], if_false[is_branch]),
        missing_is_true=_missing_is_true(attrs, len(ids))[is_branch],
        members=[],
    )
    *voters, targets, weights = _columns(attrs, kind, "treeids", "nodeids", "ids", "weights")
    leaves = numbered(*voters)
    counts = leaves < forest.leaves  # some exporters give weights to branching nodes too
    return forest, Votes(leaves[counts], targets[counts], weights[counts])


def _features(g: Builder, x: Tensor) -> Tensor:
    return as_rows(g, x if x.dtype == FLOAT64 else x.astype(FLOAT32))


def _with_base(g: Builder, scores: Tensor, base: np.ndarray) -> Tensor:
    if not base.size:
        return scores
    dims.same(base.size, scores.shape[1], "the numbers of base values and of scores")
    return scores + g.const(base, scores.dtype)


def _regressed(g: Builder, scores: Tensor, post_transform: str) -> Tensor:
    """As in onnxruntime, a single target takes no transform but PROBIT."""
    applies = scores.shape[1] != 1 or post_transform == "PROBIT"
    return transformed(g, scores, post_transform) if applies else scores


@lowering("TreeEnsembleRegressor", domain=ML)
def regressor(
    g: Builder,
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attrs: Any,
) -> Tensor:
    forest, votes = _read_by_ids(attrs, "target")
    scores = predicted(g, forest, _features(g, x), votes, n_targets, aggregate_function)
    scores = _with_base(g, scores, _listed(attrs, "base_values"))
    return _regressed(g, scores, post_transform).astype(FLOAT32)


@lowering("TreeEnsembleClassifier", domain=ML)
def classifier(
    g: Builder,
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attrs: Any,
) -> list[Tensor]:
    """A binary model may score one class only: by its probability, or else by a margin."""
    labels = class_labels(classlabels_int64s, classlabels_strings)
    forest, votes = _read_by_ids(attrs, "class")
    rows, base = _features(g, x), _listed(attrs, "base_values")
    if len(labels) != 2 or len(np.unique(votes.targets)) != 1:
        scores = _with_base(g, predicted(g, forest, rows, votes, len(labels), "SUM"), base)
        probabilities = transformed(g, scores, post_transform)
        return [best_label(g, labels, scores), probabilities.astype(FLOAT32)]
    votes = votes._replace(targets=np.zeros_like(votes.targets))
    score = _with_base(g, predicted(g, forest, rows, votes, 1, "SUM"), base[:1])
    is_probability = post_transform != "LOGISTIC" and (votes.weights >= 0).all()
    both = g.concat([1 - score if is_probability else -score, score], 1)
    label = binary_label(g, labels, score > (0.5 if is_probability else 0))
    return [label, transformed(g, both, post_transform).astype(FLOAT32)]


def _choice(choices: Sequence[str], number: int, name: str) -> str:
    if number not in range(len(choices)):
        raise ModelError(f"{name} must be 0 to {len(choices) - 1}, not {number}")
    return choices[number]


def _member_sets(values: np.ndarray, count: int) -> list[np.ndarray]:
    """NaN ends each set."""
    ends = np.flatnonzero(np.isnan(values))
    if len(ends) + 1 < count:
        raise ModelError(f"membership_values does not hold {count} sets")
    return [members[~np.isnan(members)] for members in np.split(values, ends)[:count]]


@lowering("TreeEnsemble", domain=ML)
@in_float32
def ensemble(
    g: Builder,
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attrs: Any,
) -> Tensor:
    """Leaves and branching nodes are numbered apart."""
    sides = ("truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    names = ("featureids", "splits", "modes", *sides)
    features, thresholds, modes, *links = _columns(attrs, "nodes", *names)
    if_true, true_is_leaf, if_false, false_is_leaf = links
    targets, weights = _columns(attrs, "leaf", "targetids", "weights")
    leaves = len(weights)
    _choice(MODES, int(modes.max(initial=0)), "a node's mode")
    forest = Forest(
        leaves=leaves,
        roots=_listed(attrs, "tree_roots") + leaves,
        features=features,
        thresholds=thresholds,
        modes=modes,
        if_true=np.where(true_is_leaf, if_true, if_true + leaves),
        if_false=np.where(false_is_leaf, if_false, if_false + leaves),
        missing_is_true=_missing_is_true(attrs, len(modes)),
        members=_member_sets(_listed(attrs, "membership_values"), int((modes == MEMBER).sum())),
    )
    votes = Votes(np.arange(leaves), targets, weights)
    aggregate = _choice(_AGGREGATES, aggregate_function, "aggregate_function")
    scores = predicted(g, forest, as_rows(g, x), votes, n_targets, aggregate)
    return _regressed(g, scores, _choice(TRANSFORMS, post_transform, "post_transform"))
