"""Decision trees in tensor ops. Every sample walks down all trees at once, a level at a time.

Nodes are numbered with the leaves first, and a leaf leads to itself. A level looks up each node's
feature and threshold, compares them, and looks up the next node by the outcome.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from legato.errors import ModelError, UnsupportedError
from legato.ir import Builder, Tensor, dims
from legato.ir.dtypes import INT32

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")  # in TreeEnsemble's order
MEMBER = MODES.index("MEMBER")
_DEEPEST = 1000

# Whether a mode's condition holds for a value that is below, at or above the threshold, or NaN.
_BELOW, _AT, _ABOVE, _MISSING = range(4)
_HOLDS = np.array(
    [
        [1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1],
        [0, 0, 0, 0],
    ],
    bool,
)  # fmt: skip


class Votes(NamedTuple):
    """Each entry is a weight that a leaf gives to a target."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass
class Forest:
    """But for `roots`, the arrays have an entry for each branching node."""

    leaves: int
    roots: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    modes: np.ndarray  # positions in `MODES`
    if_true: np.ndarray
    if_false: np.ndarray
    missing_is_true: np.ndarray
    members: list[np.ndarray]  # for each node of that mode, in order

    def levels(self) -> tuple[int, np.ndarray, np.ndarray]:
        """The depth, the leaves that can be reached, and the tree in which each is."""
        count, trees = self.leaves + len(self.features), len(self.roots)
        linked = np.concatenate([self.roots, self.if_true, self.if_false])
        if not trees or linked.min() < 0 or linked.max() >= count:
            raise ModelError("it has no tree, or one that leads to a node which does not exist")
        places = self.roots * trees + np.arange(trees)  # a node and its tree in one number
        ends = []
        for depth in range(_DEEPEST + 1):
            is_leaf = places < self.leaves * trees
            ends.append(places[is_leaf])
            nodes, tree = np.divmod(places[~is_leaf] - self.leaves * trees, trees)
            if not nodes.size:
                return depth, *np.divmod(np.concatenate(ends), trees)
            children = np.stack([self.if_true[nodes], self.if_false[nodes]])
            places = np.unique(children * trees + tree)
        raise UnsupportedError(f"a tree has a cycle, or over {_DEEPEST:,} levels")


def _for_all_nodes(g: Builder, forest: Forest, of_branches: np.ndarray, dtype: np.dtype) -> Tensor:
    return g.const(np.concatenate([np.zeros(forest.leaves), of_branches]), dtype)


def _successors(g: Builder, forest: Forest, outcomes: list[int]) -> Tensor:
    """Flat, with a row for each node and a column for each outcome, and then for membership."""
    holds = _HOLDS[forest.modes]
    holds[:, _MISSING] |= forest.missing_is_true
    holds = holds[:, outcomes]
    if forest.members:
        holds = np.hstack([holds, np.ones_like(holds)])
    of_leaves = np.arange(forest.leaves).repeat(holds.shape[1])
    of_branches = np.where(holds, forest.if_true[:, None], forest.if_false[:, None])
    return g.const(np.concatenate([of_leaves, of_branches.ravel()]), INT32)


def _member_tables(g: Builder, forest: Forest, dtype: np.dtype) -> tuple[Tensor, Tensor]:
    """Each node's row, and the rows of members, padded with NaN. The first row is empty."""
    rows = np.full((1 + len(forest.members), max(1, *map(len, forest.members))), np.nan, dtype)
    for row, members in zip(rows[1:], forest.members):
        row[: len(members)] = members
    is_set = forest.modes == MEMBER
    return _for_all_nodes(g, forest, np.cumsum(is_set) * is_set, INT32), g.const(rows)


def _reached_leaves(g: Builder, forest: Forest, x: Tensor, depth: int) -> Tensor:
    """(samples, trees)."""
    used = forest.features.max(initial=0) + 1
    if forest.features.min(initial=0) < 0 or (depth and dims.at_least(int(used) - 1, x.shape[1])):
        raise ModelError(f"its trees read features that an input of {x.shape[1]} does not have")
    holds = _HOLDS[np.unique(forest.modes)]
    # A comparison is only made if some node treats its side differently from a tie.
    sides = [side for side in (_BELOW, _ABOVE) if (holds[:, side] != holds[:, _AT]).any()]
    outcomes = [_AT, _MISSING, *sides]
    successors = _successors(g, forest, outcomes)
    features = _for_all_nodes(g, forest, forest.features, INT32)
    thresholds = _for_all_nodes(g, forest, forest.thresholds, x.dtype)
    sets = _member_tables(g, forest, x.dtype) if forest.members else None
    missing = g.op("IsNaN", x).astype(INT32)

    nodes = g.expand(g.const(forest.roots, INT32), (x.shape[0], len(forest.roots)))
    for _ in range(depth):
        feature, threshold = g.gather(features, nodes), g.gather(thresholds, nodes)
        value, outcome = (g.op("GatherElements", y, feature, axis=1) for y in (x, missing))
        for side in sides:
            is_beyond = value < threshold if side == _BELOW else value > threshold
            outcome += is_beyond.astype(INT32) * outcomes.index(side)
        if sets:
            members = g.gather(sets[1], g.gather(sets[0], nodes))
            is_member = g.max(g.equal(value[..., None], members).astype(INT32), 2)
            outcome += is_member * len(outcomes)
        nodes = g.gather(successors, nodes * (len(outcomes) * (2 if sets else 1)) + outcome)
    return nodes


def predicted(
    g: Builder, forest: Forest, x: Tensor, votes: Votes, targets: int, aggregate: str
) -> Tensor:
    """(samples, targets), in the dtype of `x`. A target that gets no vote is 0."""
    for values, count in ((votes.leaves, forest.leaves), (votes.targets, targets)):
        if values.min(initial=0) < 0 or values.max(initial=0) >= count:
            raise ModelError("a weight belongs to a leaf or to a target that does not exist")
    depth, leaves, trees = forest.levels()
    reached = _reached_leaves(g, forest, g.stop_gradient(x), depth)
    if aggregate in ("MIN", "MAX"):
        sign = 1 if aggregate == "MAX" else -1
        table = np.full((forest.leaves, targets), -np.inf, x.dtype)
        np.maximum.at(table, (votes.leaves, votes.targets), sign * votes.weights)
        best = g.max(g.gather(g.const(table), reached), 1)
        return g.where(g.equal(best, -np.inf), 0, best * sign)
    if aggregate not in ("SUM", "AVERAGE"):
        raise ModelError(f"there is no aggregate_function '{aggregate}'")
    table = np.zeros((forest.leaves, targets), x.dtype)
    np.add.at(table, (votes.leaves, votes.targets), votes.weights)
    serves = np.zeros((len(forest.roots), targets), bool)
    np.logical_or.at(serves, trees, table[leaves] != 0)
    if targets > 1 and serves.sum(1).max() <= 1:  # as in boosting, a tree has one target
        total = g.gather(g.const(table.sum(1)), reached) @ g.const(serves, x.dtype)
    else:
        total = g.sum(g.gather(g.const(table), reached), 1)
    return total / len(forest.roots) if aggregate == "AVERAGE" else total
