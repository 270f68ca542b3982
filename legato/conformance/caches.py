"""`--check` of a fixed cache: at several fills, it is held to the source's growing one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from legato.comparing.runners import Runner
from legato.conformance.changes import judged_outputs
from legato.conformance.compare import Comparison
from legato.conformance.report import Report
from legato.convert.cache.ends import DecoderEnds
from legato.errors import InputError
from legato.inputs.generate import describe, generate_inputs
from legato.inputs.tokens import GROUPED_ATTENTION, count_positions
from legato.ir import Arrays, Module, dims

_STALE = 3  # what lies in a cache behind its tokens, which must change nothing


@dataclass
class FixedCache:
    """A written model, which is run on its source's inputs."""

    written: Module
    source: Module
    rename: Mapping[str, str]
    runner: Runner

    def __post_init__(self) -> None:
        self.ends = DecoderEnds.of(self.source.graph)
        self._old_names = {new: old for old, new in self.rename.items()}
        self._inputs = {self._old_name(x.name): x for x in self.written.graph.inputs}
        self._first, cache = next(iter(self.ends.caches.items()))
        self._axis = cache.axis
        self.capacity = int(self._inputs[self._first].shape[cache.axis])

    def _old_name(self, name: str | None) -> str:
        return self._old_names.get(str(name), str(name))

    def generated(self) -> Iterator[Arrays]:
        """For the source: with no past, with one token, half full, and with the most that fits."""
        given, drawn = self.source.graph.by_name(), generate_inputs(self.written, self._sizes())
        full = {name: drawn[str(x.name)] for name, x in self._inputs.items() if x.name in drawn}
        full = {name: x.astype(given[name].dtype) for name, x in full.items() if name in given}
        ends, (batch, new) = self.ends, full[self.ends.new].shape[:2]
        room = self.capacity - new
        for past in sorted({0, min(1, room), room // 2, room}):
            mask = np.ones((batch, past + new), int)
            made = {ends.mask: mask, ends.positions: count_positions(mask, new)}
            feeds = {name: made[name].astype(x.dtype) for name, x in full.items() if name in made}
            feeds |= {name: full[name].take(range(past), c.axis) for name, c in ends.caches.items()}
            if ends.switch is not None:
                feeds[ends.switch] = np.full_like(full[ends.switch], past > 0)
            yield full | feeds

    def _sizes(self) -> dict[str, int]:
        """Of the open axes: those that the source had fixed, and new tokens that fit the cache."""
        sizes, old = {}, self.source.graph.by_name()
        batch, new = map(dims.by_name, self._inputs[self.ends.new].shape[:2])
        is_grouped = any(node.op == GROUPED_ATTENTION for node in self.source.graph.walk())
        if name := dims.name_of(new):
            # After a past, onnxruntime's grouped attention takes several tokens of only one sample.
            sizes[name] = 1 if is_grouped and batch != 1 else min(3, self.capacity)
        for name, x in self._inputs.items():
            before = old[name].known_shape or () if name in old else ()
            for dim, size in zip(x.known_shape or (), before):
                if isinstance(size, int) and (symbol := dims.name_of(dims.by_name(dim))):
                    sizes[symbol] = size
        return sizes

    def past(self, feeds: Arrays) -> int:
        return feeds[self._first].shape[self._axis]

    def run(self, feeds: Arrays) -> Arrays:
        """The outputs by their old names, with their padding."""
        batch, new = feeds[self.ends.new].shape[:2]
        if (total := self.past(feeds) + new) > self.capacity:
            raise InputError(f"the inputs have {total} tokens, and the cache holds {self.capacity}")
        padded, axes = dict(feeds), self.ends.growing_axes()
        for name in self._inputs.keys() - self.source.graph.by_name().keys():  # a mask was added
            padded[name], axes[name] = np.ones((batch, total), int), 1
        for name, axis in axes.items():
            amounts = np.zeros((padded[name].ndim, 2), int)
            amounts[axis, 1] = self.capacity - padded[name].shape[axis]
            filler = _STALE if name in self.ends.caches else 0
            padded[name] = np.pad(padded[name], amounts, constant_values=filler)
        inputs = ((name, x) for name, x in self._inputs.items() if name in padded)
        typed = {str(x.name): padded[name].astype(x.dtype) for name, x in inputs}
        return {self._old_name(k): y for k, y in self.runner.run(self.written, typed).items()}


def check_cache(comparison: Comparison, fixed: FixedCache) -> Report:
    """The comparison is of the source with itself. The fixed model's results take one side."""
    report, given = comparison.report, comparison.given
    for arrays in fixed.generated() if given is None else [given]:
        case = comparison.case(arrays)
        feeds = case.theirs.feeds
        expected, padded = case.expected(), fixed.run(feeds)
        got = {name: _without_padding(padded[name], y) for name, y in expected.items()}
        new = describe({fixed.ends.new: feeds[fixed.ends.new]})
        title = f"{new} after {fixed.past(feeds)} of {fixed.capacity} tokens"
        title = f"{'generated' if given is None else 'given'} {title}"
        comparison.coverage.see(case.theirs, expected)
        report.trials.append(judged_outputs(case.at_own_precision(), title, got, expected))
        comparison.describe_runs(case)
        if not report:
            return report
    report.unchecked += comparison.coverage.unchecked(given is not None)
    return report


def _without_padding(y: np.ndarray, like: np.ndarray) -> np.ndarray:
    return y[tuple(map(slice, like.shape))] if y.ndim == like.ndim > 0 else y
