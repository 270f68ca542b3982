"""Each sample's own gradient: the step for a batch of one, mapped over the batch."""

import copy
import warnings
from dataclasses import replace

from legato.autodiff.mixing import require_apart
from legato.autodiff.options import StepOptions
from legato.autodiff.parts import Part
from legato.autodiff.step import StepGraph
from legato.autodiff.terms import read_terms
from legato.errors import LegatoError, LegatoWarning, UnsupportedError
from legato.ir import Dim, Expr, Graph, Module, Output, Tensor, dims, needed
from legato.lowerings.lowerer import ToPrimitives
from legato.messages import shell_word
from legato.vmap.mapper import Mapper
from legato.vmap.rules import Sampled


class PerSample(StepGraph):
    """The loss and the model's outputs are those of the whole batch.

    They share the mapped forward pass if the graph shows that they are the same.
    """

    def __init__(self, module: Module, options: StepOptions) -> None:
        self._batched, self._count = _with_one_batch_size(module)
        if any(term.name == "contrastive" for term in read_terms(options)):
            raise UnsupportedError("--loss contrastive mixes the samples of a batch")
        super().__init__(self._batched, options)
        self.module = module
        scored = self.g.finish([Output(None, y) for y in self.scored.values()])
        self._is_evident = require_apart(module, scored, self._count, self.forward.drawing)
        self._single = self._for_one_sample()

    def _derivatives(self) -> list[Output]:
        g, single = self.g, self._single
        dxs = single._all_gradients()
        graph = single.g.finish([Output(None, y) for y in (*dxs, *single.scored.values())])
        results = Mapper(g, self._count).whole(graph, self._given(graph))
        self._merged = {
            self.scored[name]: self._without_one(result, one, self.scored[name])
            for (name, one), result in zip(single.scored.items(), results[len(dxs) :])
            if self._is_evident
        }
        return [
            Output(self.names.claim(name + self.options.suffix), self._without_one(dx, one, x))
            for (name, x), one, dx in zip(
                self.variables.items(), single.variables.values(), results
            )
        ]

    def _for_one_sample(self) -> StepGraph:
        module = _resized(self._batched, {self._count: 1})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LegatoWarning)  # they have been given
            options = replace(self.options, wrt=list(self.variables), loss=self.terms)
            return StepGraph(module, options, Part(is_placed=True))

    def _axis(self, x: Tensor) -> int | None:
        return x.shape.index(self._count) if self._count in (x.known_shape or ()) else None

    @property
    def batch_axes(self) -> dict[str, int]:
        """Of the inputs that hold samples. Labels have them first, even where no shape shows it."""
        given = {x.name for x in self.module.graph.inputs}
        axes = {}
        for x in self.g.inputs:
            is_labels = x.name not in given and x.known_shape and x not in self.next
            if (axis := self._axis(x)) is not None or is_labels:
                axes[str(x.name)] = axis or 0
        return axes

    def _given(self, graph: Graph) -> dict[Tensor, Sampled]:
        """The inputs and weights of the step for one sample, from those of the batch."""
        g, axes = self.g, self.batch_axes
        own = {x.name: x for x in (*g.inputs, *g.initializers) if x.name}
        given = {x: Sampled(own[x.name], False) for x in graph.initializers if x.name in own}
        for x in graph.inputs:
            if x.name in axes:
                axis, whole = axes[x.name], own[x.name]
                if whole.default is not None and whole.rank == 1:  # as `ctc`'s one length for all
                    whole = g.expand(whole, [self._count])
                given[x] = Sampled(g.unsqueeze(g.moveaxis(whole, axis, 0), axis + 1), True)
            elif x.name in own:
                given[x] = Sampled(own[x.name], False)
            else:  # its position, so that it gets the whole batch's dropout masks
                given[x] = Sampled(g.arange(self._count), True)
        return given

    def _without_one(self, stack: Tensor, one: Tensor, whole: Tensor) -> Tensor:
        """Where `whole` has the batch, drop the axis of size 1 that each sample has for it."""
        pairs = enumerate(zip(one.shape, whole.shape))
        axis = next((axis for axis, (n, m) in pairs if n == 1 != m), None)
        return stack if axis is None else self.g.squeeze(stack, axis + 1)

    def _graph(self, outputs: list[Output]) -> Graph:
        """With the mapped forward pass first, and in the place of the batch's own."""
        merged = {y: twin for y, twin in self._merged.items() if y.shape[:1] == (self._count,)}
        graph = super()._graph([*outputs, *(Output(None, y) for y in merged.values())])
        first = dict.fromkeys(needed(graph.nodes, merged.values())[0])
        rest = [node for node in graph.nodes if node not in first]
        graph = replace(graph, outputs=outputs, nodes=rest).substituted(merged)
        return replace(graph, nodes=[*first, *graph.nodes]).pruned()


def _with_one_batch_size(module: Module) -> tuple[Module, Expr]:
    """The batch is the first input's first axis.

    So is an axis of that name in another input, and any other first axis that has no name, or that
    the model needs to be as long.
    """
    fed = [x for x in module.graph.inputs if x.default is None and x.known_shape]
    if not fed:
        raise LegatoError("--per-sample needs an input with a batch as its first axis")
    count = fed[0].shape[0]
    if not isinstance(count, Expr):
        remedy = f"free it first by `convert --free {shell_word(f'{fed[0].name}:0')}`"
        raise UnsupportedError(f"--per-sample needs a symbolic batch, not one of {count}; {remedy}")
    namesakes = [[n for n in x.shape if dims.by_name(n) == dims.by_name(count)] for x in fed]
    module = _resized(module, {found[0]: count for found in namesakes if found})
    for size in dict.fromkeys(x.shape[0] for x, found in zip(fed, namesakes) if not found):
        if isinstance(size, Expr) and (_is_unnamed(size) or _must_agree(module, count, size)):
            module = _resized(module, {size: count})
    return module, count


def _is_unnamed(size: Expr) -> bool:
    return size.symbol is not None and size.symbol.kind == "unknown"


def _must_agree(module: Module, a: Expr, b: Expr) -> bool:
    def is_valid(sizes: dict[Dim, Dim]) -> bool:
        try:
            ToPrimitives(module).rebuild(_resized(module, sizes).graph)
        except LegatoError:
            return False
        return True

    return not is_valid({a: 11, b: 13}) and is_valid({a: 13, b: 13}) and is_valid({a: 11, b: 11})


def _resized(module: Module, sizes: dict[Dim, Dim]) -> Module:
    """With other sizes in the shapes of its inputs."""
    inputs = module.graph.inputs
    twins = {x: copy.copy(x) for x in inputs if not sizes.keys().isdisjoint(x.known_shape or ())}
    for x in twins.values():
        x.known_shape = tuple(sizes.get(n, n) for n in x.shape)
    return replace(module, graph=module.graph.substituted(twins))
