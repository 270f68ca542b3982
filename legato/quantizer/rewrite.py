"""What a method works on: the float model, the samples, and the layers that it has replaced."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from legato.editing.edits import edited
from legato.ir import Module, Node, Tensor
from legato.legalize.targets.target import Target
from legato.progress import Progress
from legato.quantizer.options import QuantizeOptions
from legato.quantizer.samples import Samples, without_padding
from legato.quantizer.selections import selections
from legato.quantizer.sweep import Sweep, downstream


class Draft:
    """The nodes that will stand for a layer. They read the float model's tensors."""

    def __init__(self, like: Node) -> None:
        self.like = like
        self.nodes: list[Node] = []
        # Tensors of its own, and equal ones of earlier drafts that the file uses instead.
        self.shortcuts: dict[Tensor, Tensor] = {}

    @staticmethod
    def stored(array: np.ndarray | np.generic, name: str | None = None) -> Tensor:
        return Tensor.holding(np.asarray(array, order="C"), name)

    def op(self, op: str, /, *inputs: Any, into: Tensor | None = None, **attrs: Any) -> Tensor:
        """Inputs are tensors or arrays. `into` is the old tensor that the node is to make."""
        operands = (x if x is None or isinstance(x, Tensor) else self.stored(x) for x in inputs)
        results = (Tensor() if into is None else into,)
        node = Node(op, tuple(operands), attrs, results, origin=self.like.origin)  # type: ignore[arg-type]
        self.nodes.append(node)
        return node.output

    def again(self, node: Node, inputs: Sequence[Tensor | None], **changes: Any) -> Tensor:
        """An old node, under its own name, with other inputs."""
        self.nodes.append(replace(node, inputs=tuple(inputs), **changes))  # type: ignore[arg-type]
        return self.nodes[-1].output


class Replacement(NamedTuple):
    """The unit that is blamed for error, and that `--max-error` may leave out."""

    old: Sequence[Node]
    draft: Draft


class Rewrite:
    def __init__(
        self,
        module: Module,
        options: QuantizeOptions,
        target: Target,
        samples: Samples | None,
        kept: Collection[Node],
        progress: Progress,
        bits: int | None = None,
    ) -> None:
        self.module, self.options, self.target = module, options, target
        self.samples, self.progress = samples, progress
        self.bits = bits  # of activations. None if they stay float
        self.notes: list[str] = []  # for the user
        self.replacements: list[Replacement] = []
        self.shared: dict[Hashable, Any] = {}  # the codes of weights that several layers read
        self._closed = set(kept)

    def is_open(self, node: Node) -> bool:
        """Whether it is neither to stay in float, nor replaced already."""
        return node not in self._closed

    def leave(self, nodes: Collection[Node]) -> None:
        """They stay in float, whatever later methods could do."""
        self._closed.update(nodes)

    def sweep(self) -> Sweep:
        """A new one, over the float model."""
        assert self.samples is not None
        return Sweep(self.module, self.samples)

    @cached_property
    def exact(self) -> Sweep:
        return self.sweep()

    @cached_property
    def _rough(self) -> Sweep:
        return self.sweep()

    @cached_property
    def _selected(self) -> set[Tensor]:
        return downstream(self.module.graph.nodes, set(selections(self.module.graph)))

    def rough(self, x: Tensor) -> Sweep:
        """Over the model as it has been quantized so far, unless that picks other rows for x."""
        return self.exact if x in self._selected else self._rough

    def vectors(self, sweep: Sweep, x: Tensor) -> Iterator[np.ndarray]:
        """For each batch, a matrix with a row for each vector along the last axis, less padding."""
        assert self.samples is not None
        for array, mask in zip(sweep.values(x), self.samples.masks):
            yield without_padding(array, mask).reshape(-1, array.shape[-1])

    def rows(self, x: Tensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The `vectors` of the float model, and those of the model so far."""
        return zip(self.vectors(self.exact, x), self.vectors(self.rough(x), x))

    def replace(self, old: Sequence[Node], draft: Draft) -> None:
        """The draft takes the place of the last old node, and makes its results."""
        self.replacements.append(Replacement(old, draft))
        self._closed.update(old)
        if self.samples is not None and old[-1] in self.module.graph.nodes:
            self._rough.replace(old, draft.nodes)

    def result(self) -> Module:
        nodes: dict[Node, Sequence[Node]] = {}
        shortcuts: dict[Tensor, Tensor] = {}
        main, first = self.module.graph.nodes, list[Node]()
        for old, draft in self.replacements:
            # Weights are decoded outside Loop and If, within which onnxruntime cannot find them.
            outside = [] if old[-1] in main else _decoding(draft.nodes)
            inside = [node for node in draft.nodes if node not in outside]
            nodes |= dict.fromkeys(old, ()) | {old[-1]: inside}
            first += outside
            shortcuts |= draft.shortcuts
        nodes[main[0]] = [*first, *nodes.get(main[0], main[:1])]
        return with_nodes(self.module, nodes, shortcuts)


def _decoding(nodes: list[Node]) -> list[Node]:
    """Those that read only stored arrays, or what is computed from them."""
    found: list[Node] = []
    for node in nodes:
        made = {y for earlier in found for y in earlier.results()}
        if all(x in made or (x.node is None and x.is_stored) for x in node.reads()):
            found.append(node)
    return found


def with_nodes(
    module: Module, nodes: Mapping[Node, Sequence[Node]], twins: Mapping[Tensor, Tensor]
) -> Module:
    """With new nodes for old ones, and the arrays that they read, and without what has died."""
    known = {x for graph in module.graph.graphs() for x in graph.tensors()}
    read = dict.fromkeys(x for new in nodes.values() for node in new for x in node.reads())
    stored = [x for x in read if x not in known and x.value is not None]
    module = edited(module, twins, nodes, stored)
    return replace(module, graph=module.graph.pruned())
