"""Constant folding copies a parameter: a tied matrix transposed, or a vector for each sample."""

import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

import numpy as np

from legato.autodiff.weights import exporters, values
from legato.autodiff.weights.exporters import Export
from legato.editing.edits import edited
from legato.ir import Module, Node, Tensor
from legato.ir.graph import fresh_name

_REPEATING = ("embedding", "expand", "repeat", "tile")  # the default exporter's names for results


def retied(module: Module, spared: Container[str] = ()) -> Module:
    """With a node that makes each such copy. It is the module itself if there is none."""
    graph, added = module.graph, []
    makers: dict[Tensor, Node] = {}

    def compute(x: Tensor, op: str, *inputs: Tensor, **attrs: tuple[int, ...]) -> None:
        name = f"{x.name}/{op}"
        makers[x] = Node(op, inputs, attrs, (Tensor(name=x.name),), module.opset, name, name)

    for x, w in transposed_copies(module).items():
        if x.name not in spared:
            compute(x, "Transpose", w, perm=(1, 0))
    taken = set(graph.by_name())
    for x, part in _repetitions(module).items():
        if x.name not in spared and x not in makers:
            w = Tensor.holding(part, fresh_name(f"{x.name}_once", taken))
            w.declared = exporters.noting_sources(Export(module).sources(x))
            added += [w, Tensor.holding(np.array(x.shape, np.int64), fresh_name("shape", taken))]
            compute(x, "Expand", *added[-2:])
    if not makers:
        return module
    kept = [x for x in graph.initializers if x not in makers]
    graph = replace(graph, nodes=[*makers.values(), *graph.nodes], initializers=kept + added)
    return edited(replace(module, graph=graph), {x: node.output for x, node in makers.items()}, {})


def copies(module: Module) -> list[str]:
    """The arrays that `retied` would replace."""
    return [str(x.name) for x in (*transposed_copies(module), *_repetitions(module))]


def _repetitions(module: Module) -> dict[Tensor, np.ndarray]:
    """The arrays in which the default exporter has repeated a parameter, and one repetition."""
    export, found = Export(module), {}
    batches = {(x.known_shape or ())[:1] for x in module.graph.inputs}
    for x in module.graph.initializers:
        if not x.is_float or x.name in export.kinds or export.kind(x) != "PARAMETER":
            continue
        if any(name.startswith(_REPEATING) for name in (str(x.name), *_results_in(x, export))):
            part = x.numpy()
            # Equal elements do not show which axes were repeated. The batch is the usual one.
            of_batch = [axis for axis, n in enumerate(part.shape) if (n,) in batches][:1]
            for axis in of_batch if values.is_uniform(part) else range(x.rank):
                first = part.take([0], axis)
                part = first if (part == first).all() else part
            if part.size < x.size:
                found[x] = part
    return found


def _results_in(x: Tensor, export: Export) -> list[str]:
    return [name for name in exporters.folded_from(x) or () if name not in export.kinds]


def transposed_copies(module: Module) -> dict[Tensor, Tensor]:
    """Each with its original. Irregular matrices are not each other's transposes by chance."""
    export, alike = Export(module), defaultdict(list)
    for x in module.graph.initializers:
        if x.is_float and x.rank == 2 and min(x.static_shape) > 1:
            corners = x.numpy()[0, 0].item(), x.numpy()[-1, -1].item()
            alike[x.size, corners].append(x)
    originals: dict[Tensor, Tensor] = {}
    for group in alike.values():
        group.sort(key=lambda x: exporters.is_generated_name(str(x.name)))
        for w, x in itertools.combinations(group, 2):
            is_free = w not in originals and x not in originals
            named = [names for names in map(export.sources, (w, x)) if names]
            if is_free and named[:1] == named[-1:] and _is_copy(x.numpy(), w.numpy()):
                originals[x] = w
    return originals


def _is_copy(x: np.ndarray, w: np.ndarray) -> bool:
    if not np.array_equal(x[0], w[:, 0]) or np.array_equal(x, w) or not np.array_equal(x, w.T):
        return False
    return not (values.is_mask(w) or values.bars_some(w) or values.is_regular(w))
