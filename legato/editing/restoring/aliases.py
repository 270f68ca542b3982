"""PyTorch's older exporter stores equal arrays once, and gives the others by Identity nodes.

One that has a parameter's name is a parameter of its own. But the exporter also makes a nameless
copy of a parameter for each use that transposes it, and those copies are one weight.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from legato.autodiff.weights import exporters, values
from legato.editing.edits import edited
from legato.ir import Module, Node, Tensor, dtypes, users


class _Use(NamedTuple):
    """The layer that reads a nameless array."""

    path: list[str]  # of its module
    bias: Tensor | None


def without_aliases(module: Module) -> Module:
    readers = users(module.graph.walk())
    own: dict[Tensor, Tensor] = {}  # the alias that becomes an array
    nodes: dict[Node, list[Node]] = {}
    for x, aliases in _aliases(module).items():
        array, distinct = np.asarray(x.stored), [x]
        for alias in aliases:
            y = alias.output
            tied = (first for first in distinct if _are_tied(array, first, y, readers))
            if (first := next(tied, None)) is None:
                distinct.append(y)
                own[y], nodes[alias] = Tensor.holding(array.view(), y.name), []
            elif first is not x:
                nodes[alias] = [replace(alias, inputs=(first,))]
    return edited(module, own, nodes, list(own.values())) if own else module


def _aliases(module: Module) -> dict[Tensor, list[Node]]:
    """The Identity nodes of each stored array of floats whose results are named like arrays."""
    found, ends = defaultdict(list), {y.tensor for y in module.graph.outputs}
    is_traced = exporters.Export(module).is_traced
    for node in module.graph.nodes:
        if node.op != "Identity" or node.output in ends:
            continue
        x, name = node.inputs[0], str(node.output.name)
        if x.node is None and x.stored is not None and x.stored.dtype in dtypes.FLOATS:
            is_attribute = is_traced and "/" not in name and not name.isdecimal()
            if is_attribute or exporters.is_module_path(name) or _is_nameless(node.output):
                found[x].append(node)
    return found


def _is_nameless(x: Tensor) -> bool:
    return str(x.name).startswith("onnx::")


def _are_tied(array: np.ndarray, a: Tensor, b: Tensor, readers: dict[Tensor, list[Node]]) -> bool:
    """Whether two names of one array are uses of one parameter, and not copies of a layer."""
    if not _is_nameless(a) or not _is_nameless(b):
        return False
    first, second = _use(a, readers), _use(b, readers)
    if first.bias is not None and second.bias is not None:
        biases = [np.asarray(x.behind({"Identity"}).stored) for x in (first.bias, second.bias)]
        if first.bias is second.bias:
            return True
        if not values.is_uniform(array) and not np.array_equal(biases[0], biases[1]):
            return True  # copies of a layer would have equal biases too
        if not values.is_uniform(biases[0]):
            return False
    elif _is_called_again(first.path, second.path) or _is_called_again(second.path, first.path):
        return True
    return not values.is_uniform(array) and _layer_name(first) != _layer_name(second)


def _layer_name(use: _Use) -> str:
    """What its copies would be called too, within their modules. A number in a list is no name."""
    name = ".".join(use.path).rpartition(".")[2]
    return "" if name.isdecimal() else name


def _use(x: Tensor, readers: dict[Tensor, list[Node]]) -> _Use:
    layer = next((node for node in readers[x] if node.op != "Identity"), None)
    if layer is None:
        return _Use([], None)
    adders = [node for node in readers[layer.output] if node.op == "Add"]
    added = (y for node in (layer, *adders) for y in node.inputs if y is not None and y is not x)
    named = (y for y in added if not _is_nameless(y) and y.behind({"Identity"}).node is None)
    bias = next((y for y in named if y.behind({"Identity"}).stored is not None), None)
    return _Use((layer.name or "").split("/")[1:-1], bias)


def _is_called_again(first: list[str], later: list[str]) -> bool:
    """The exporter calls a module `fc` at first, and then `fc_1`."""
    same = (re.fullmatch(rf"{re.escape(a)}(_\d+)?", b) for a, b in zip(first, later))
    return len(first) == len(later) and all(same)
