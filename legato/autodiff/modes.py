"""Forward mode and Jacobians. Both are made of the backward pass, which is linear in its seeds.

Differentiating it by those seeds gives the tangents. Mapping either direction over the rows of an
identity matrix gives the Jacobian.
"""

import itertools
from collections.abc import Sequence

from legato.autodiff.driver import pull_back
from legato.autodiff.options import SUFFIX, StepOptions
from legato.autodiff.per_sample import PerSample
from legato.autodiff.selection import Named
from legato.autodiff.step import StepGraph
from legato.autodiff.switches import folded_norms
from legato.errors import UnsupportedError, warn
from legato.host.memory import memory_limit
from legato.ir import Dim, Graph, Module, Output, Tensor, dims, needed
from legato.vmap.mapper import vmap

_USUAL_SIZE = 2  # of a symbolic axis, as far as choosing a direction goes


def step_for(module: Module, options: StepOptions) -> StepGraph:
    modes = {"reverse": StepGraph, "forward": ForwardMode, "jacobian": Jacobian}
    step = (PerSample if options.per_sample else modes[options.mode])(module, options)
    is_switched = step.forward.drawing or step.forward.normalizing
    folded = folded_norms(module) if options.training else None
    if folded and not options.freeze_statistics:
        warn(f"{folded}; to keep them, export with optimize=False, or do_constant_folding=False")
    if options.training and not is_switched and not folded:
        cause = "exporters fold batch normalization and remove dropout, unless told otherwise"
        warn(f"--training finds nothing to switch: {cause}")
    return step


def tangent_suffix(options: StepOptions) -> str:
    return "_tangent" if options.suffix == SUFFIX else options.suffix


class _Linearized(StepGraph):
    """Its backward pass starts from placeholders, and is emitted again for any real seeds."""

    def _seeds(self, results: Named) -> list[tuple[Tensor, Tensor]]:
        g, self.results = self.g, results
        self._placeholders = [g.watch(g.zeros_like(y)) for y in results.values()]
        self._start = len(g.nodes)
        return list(zip(results.values(), self._placeholders))

    def _linear(self) -> Graph:
        gradients = self._all_gradients()
        nodes = needed(self.g.nodes[self._start :], gradients)[0]
        return Graph(self._placeholders, [Output(None, dx) for dx in gradients], nodes)

    def _backward(self, linear: Graph, seeds: Sequence[Tensor]) -> list[Tensor]:
        return self.g.replay(linear, dict(zip(linear.inputs, seeds)))

    def _forward(self, linear: Graph, tangents: Sequence[Tensor]) -> list[Tensor]:
        g = self.g
        g.varying.clear()  # now only the seeds vary
        zeros = list(map(g.zeros_like, self.results.values()))
        return pull_back(g, lambda *seeds: self._backward(linear, seeds), zeros, tangents)


class ForwardMode(_Linearized):
    def _derivatives(self) -> list[Output]:
        g, claim = self.g, self.names.claim
        suffix = tangent_suffix(self.options)
        for name in self.results.keys() & self.variables.keys():
            raise UnsupportedError(f"'{name}' is in both --of and --wrt, so its tangent is given")
        given = [
            g.input(claim(name + suffix), x.dtype, x.shape) for name, x in self.variables.items()
        ]
        tangents = self._forward(self._linear(), given)
        return [Output(claim(name + suffix), dy) for name, dy in zip(self.results, tangents)]


class Jacobian(_Linearized):
    def _derivatives(self) -> list[Output]:
        g, linear = self.g, self._linear()
        ys, xs = list(self.results.values()), list(self.variables.values())
        self._require_room(ys, xs)
        rows, columns = (dims.at_size(sum(x.size for x in each), _USUAL_SIZE) for each in (ys, xs))
        is_forward = columns < rows
        near, direction = (xs, self._forward) if is_forward else (ys, self._backward)
        with g.on_behalf_of("jacobian"):
            starts = list(itertools.accumulate((x.size for x in near), initial=0))
            basis = [self._identity(x, start, starts[-1]) for x, start in zip(near, starts)]
            stacks = vmap(g, lambda *rows: direction(linear, rows), basis)
            outputs = []
            for (i, (y_name, y)), (j, (x_name, x)) in itertools.product(
                enumerate(self.results.items()), enumerate(self.variables.items())
            ):
                if is_forward:
                    block = g.moveaxis(g.narrow(stacks[i], 0, starts[j], x.size), 0, -1)
                else:
                    block = g.narrow(stacks[j], 0, starts[i], y.size)
                block = block.reshape(*y.shape, *x.shape).astype(x.dtype)
                outputs.append(Output(self.names.claim(f"{y_name}_wrt_{x_name}"), block))
        return outputs

    def _identity(self, x: Tensor, start: Dim, count: Dim) -> Tensor:
        """The columns of an identity matrix that belong to `x`, each row in its shape."""
        g = self.g
        ones = g.equal(g.iota((count, 1), 0), g.arange(x.size) + start)
        return ones.astype(x.dtype).reshape(count, *x.shape)

    @staticmethod
    def _require_room(ys: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        rows, columns = (dims.at_size(sum(x.size for x in each), 1) for each in (ys, xs))
        size = rows * columns * max(x.dtype.itemsize for x in xs)
        if size > memory_limit():
            raise UnsupportedError(
                f"the Jacobian would have at least {rows:,} by {columns:,} elements, or "
                f"{size / 2**30:,.1f} GiB, which is more than the memory; narrow --of or --wrt, or "
                "take one direction at a time by --mode forward or reverse"
            )
