"""Rows for the ops of `ai.onnx.ml`."""

import functools

import numpy as np
from onnx import numpy_helper

from legato.table.row import Fed, Row, floats, ints

ml = functools.partial(Row, domain="ai.onnx.ml", domain_opset=3, float64=False)
X = floats("h", 3)
# These meet the thresholds exactly, and some are missing.
LEVELS = Fed((40, 3), np.dtype(np.float32), lambda rng, s: rng.choice([-1, 0, 1, 2, np.nan], s))
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")


def numbers(count, low=-1.0, high=1.0):
    return np.random.default_rng(count).uniform(low, high, count).tolist()


def trees(kind, targets, modes=("LEQ",) * 6, low=-1.0, high=1.0):
    """Three trees of two tests and three leaves. `targets` gives each leaf's, for each tree."""
    pairs = zip(modes[::2], modes[1::2])
    votes = [(t, leaf, target) for t in range(3) for leaf in (1, 3, 4) for target in targets[t]]
    return {
        "nodes_treeids": [tree for tree in range(3) for _ in range(5)],
        "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
        "nodes_modes": [
            m for a, b in pairs for m in (f"BRANCH_{a}", "LEAF", f"BRANCH_{b}", "LEAF", "LEAF")
        ],
        "nodes_featureids": [0, 0, 1, 0, 0, 1, 0, 2, 0, 0, 2, 0, 0, 0, 0],
        "nodes_values": [0.0, 0.0, 1.0, 0.0, 0.0] * 3,
        "nodes_truenodeids": [1, 0, 3, 0, 0] * 3,
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * 3,
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0],
        f"{kind}_treeids": [tree for tree, _, _ in votes],
        f"{kind}_nodeids": [leaf for _, leaf, _ in votes],
        f"{kind}_ids": [target for _, _, target in votes],
        f"{kind}_weights": numbers(len(votes), low, high),
    }


def machine(classes, **more):
    pairs = classes * (classes - 1) // 2
    return {
        "classlabels_ints": list(range(5, 5 + classes)),
        "vectors_per_class": [2] * classes,
        "support_vectors": numbers(6 * classes),
        "coefficients": numbers(2 * classes * (classes - 1)),
        "rho": numbers(pairs, -0.1, 0.1),
        "kernel_params": [0.5, 0.25, 2.0],
        "outputs": 2,
    } | more


def tensor(values, dtype=np.float32):
    return numpy_helper.from_array(np.array(values, dtype))


EVERY_MODE = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
BINARY = {"classlabels_int64s": [3, 7], "outputs": 2}

ROWS = [
    ml("Scaler", X, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]),
    ml("Scaler", ints("n", 3), offset=[1.0], scale=[0.5], tag="integers"),
    *(ml("Normalizer", X, norm=norm, tag=norm) for norm in ("MAX", "L1", "L2")),
    ml("Binarizer", X, threshold=0.5, smooth=False),
    ml("Imputer", LEVELS, imputed_value_floats=[5.0, 6.0, 7.0], replaced_value_float=np.nan),
    ml("Imputer", ints("n", 3), imputed_value_int64s=[9], replaced_value_int64=1, tag="integers"),
    ml("ArrayFeatureExtractor", X, ints("n", 2)),
    ml("ArrayFeatureExtractor", floats(3), ints("n"), tag="vector"),
    ml("FeatureVectorizer", X, X, inputdimensions=[2, 4]),
    ml("OneHotEncoder", ints("n", "m"), cats_int64s=[2, 0]),
    ml("OneHotEncoder", ints("n"), cats_int64s=[2, 0, 1], zeros=0, tag="strict"),
    ml("LabelEncoder", ints("n", "m"), keys_int64s=[2, 0], values_floats=[0.5, 1.5],
       default_float=9.0),
    ml("LabelEncoder", LEVELS, keys_tensor=tensor([1, np.nan]), domain_opset=4, tag="tensors",
       values_tensor=tensor([4, 5], np.int64), default_tensor=tensor([7], np.int64)),
    ml("LinearRegressor", X, coefficients=numbers(6), intercepts=numbers(2), targets=2),
    ml("LinearRegressor", X, coefficients=numbers(3, -0.05, 0.05), intercepts=[0.8],
       post_transform="PROBIT", tag="probit"),
    *(ml("LinearClassifier", X, coefficients=numbers(9), intercepts=numbers(3), outputs=2,
         classlabels_ints=[4, 2, 9], post_transform=name, tag=name) for name in TRANSFORMS),
    ml("LinearClassifier", X, coefficients=numbers(3), intercepts=[0.1], outputs=2,
       classlabels_ints=[4, 2], tag="one-score"),
    ml("SVMRegressor", X, coefficients=numbers(3), rho=[0.5]),
    ml("SVMRegressor", X, coefficients=numbers(4), rho=[0.1], support_vectors=numbers(12),
       n_supports=4, kernel_type="SIGMOID", kernel_params=[0.5, 0.25, 0.0], tag="kernel"),
    ml("SVMClassifier", X, **machine(3, kernel_type="RBF")),
    ml("SVMClassifier", X, **machine(2, kernel_type="POLY"), tag="binary"),
    ml("SVMClassifier", X, **machine(3, prob_a=[-2.0, -1.0, -3.0], prob_b=numbers(3)),
       tag="probabilities"),
    *(ml("TreeEnsembleRegressor", LEVELS, **trees("target", [[0, 1], [0], [1]], EVERY_MODE),
         n_targets=2, aggregate_function=name, base_values=[0.5, 1.0], tag=name)
      for name in ("SUM", "AVERAGE", "MIN", "MAX")),
    ml("TreeEnsembleClassifier", LEVELS, **trees("class", [[0], [1], [2]], ["LT"] * 6), outputs=2,
       classlabels_int64s=[4, 2, 9], base_values=[0.1, 0.2, 0.3], post_transform="SOFTMAX"),
    ml("TreeEnsembleClassifier", LEVELS, **trees("class", [[0]] * 3, low=0.0, high=0.33), **BINARY,
       tag="probability"),
    ml("TreeEnsembleClassifier", LEVELS, **trees("class", [[0]] * 3), **BINARY, base_values=[0.2],
       post_transform="LOGISTIC", tag="margin"),
    ml("TreeEnsemble", LEVELS, domain_opset=5, n_targets=2, tree_roots=[0, 2],
       nodes_featureids=[0, 1, 2], nodes_splits=tensor([0, 0, 0]),
       nodes_modes=tensor([0, 6, 6], np.uint8), nodes_missing_value_tracks_true=[1, 0, 0],
       membership_values=tensor([-1, 2, np.nan, 1, np.nan]), nodes_truenodeids=[0, 1, 3],
       nodes_trueleafs=[1, 1, 1], nodes_falsenodeids=[1, 2, 4], nodes_falseleafs=[0, 1, 1],
       leaf_targetids=[0, 1, 0, 1, 1], leaf_weights=tensor(numbers(5))),
]  # fmt: skip
