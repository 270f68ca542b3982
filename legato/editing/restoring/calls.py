"""PyTorch's default exporter stores equal arrays once, and drops a bias of zeros.

On each node it notes the call that the node came from, which names the parameters that were meant.
"""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from legato.autodiff.weights import exporters, values
from legato.autodiff.weights.exporters import Export
from legato.editing.edits import edited
from legato.ir import Module, Node, Tensor, traits, users
from legato.ir.graph import fresh_name

_LITERAL = ""  # in place of a parameter's name, for a constant of the exporter's own
_ARITHMETIC = re.compile(r"aten\.(add|div|mul|sub)\.")
_PARTS = ("weight", "bias", "running_mean", "running_var")  # in the order of a layer's inputs


def as_called(module: Module) -> Module:
    if not (export := Export(module)).kinds:
        return module
    calls = _Calls(module, export)
    calls.separate()
    calls.add_biases()
    if not calls.added:
        return module
    nodes = {node: [replace(node, inputs=tuple(inputs))] for node, inputs in calls.inputs.items()}
    return edited(module, {}, nodes, calls.added)


class _Calls:
    def __init__(self, module: Module, export: Export) -> None:
        self.graph, self.export = module.graph, export
        self.added: list[Tensor] = []
        self.inputs: dict[Node, list[Tensor]] = {}  # of the nodes that change
        self._absent = export.absent(module.graph)
        self._readers = users(module.graph.walk())
        self._taken = {name for each in module.graph.graphs() for name in each.by_name()}

    def separate(self) -> None:
        for x in (x for x in self.graph.initializers if x.is_float):
            reads = defaultdict(list)
            for node in self._readers[x]:
                for index in (i for i, read in enumerate(node.inputs) if read is x):
                    reads[self._meant(x, node, index)].append((node, index))
            keeper = None if None in reads else next(iter(reads), None)
            for meant, places in reads.items():
                if meant is not None and meant != keeper:
                    twin = self._copy(x, meant, places[0][0])
                    for node, index in places:
                        self.inputs.setdefault(node, list(node.inputs))[index] = twin

    def add_biases(self) -> None:
        biases: dict[str, Tensor] = {}
        for node in self.graph.walk():
            has_place = node.op in traits.CONVOLUTIONS | {"Gemm"} and len(node.inputs) == 2
            if not has_place or (w := node.inputs[1].stored) is None:
                continue
            for name in self._passed(node):
                if name in self._absent and _part_named(name) == "bias" and name not in self._taken:
                    if name not in biases:
                        biases[name] = Tensor.holding(np.zeros(_width(node, w), w.dtype), name)
                    self.inputs.setdefault(node, list(node.inputs))[2:] = [biases[name]]
        self.added += biases.values()

    def _copy(self, x: Tensor, meant: str, reader: Node) -> Tensor:
        """It takes the parameter's name, unless its elements were moved or computed."""
        is_fused = reader.op in traits.PRODUCTS and "batch_norm" in exporters.callee(reader)
        is_plain = x.name in self.export.kinds or (x.rank == 1 and values.is_uniform(x.numpy()))
        is_named = is_plain and not is_fused and meant in self._passed(reader)
        twin = Tensor.holding(
            x.numpy().view(), fresh_name(meant if is_named else str(x.name), self._taken)
        )
        twin.declared = exporters.noting_sources([meant] if meant else [])
        self.added.append(twin)
        return twin

    def _passed(self, node: Node) -> list[str]:
        """The parameters and buffers among the arguments of the node's call."""
        targets = self.export.targets
        return [targets[name] for name in exporters.arguments_of(node) if name in targets]

    def _meant(self, x: Tensor, node: Node, index: int) -> str | None:
        """What a node reads in the guise of `x`, or None if it is `x` that was meant."""
        own, passed = self.export.sources(x), self._passed(node)
        if node.op == "InstanceNormalization" and "group_norm" in exporters.callee(node):
            return _LITERAL if own else None
        if _ARITHMETIC.search(exporters.callee(node)) and len(passed) == 1:
            return passed[0] if passed[0] in self._absent else None
        if not own and x.size == 1:
            return None
        fitting = [name for name in passed if _part_named(name) == _part_read(node, index)]
        if len(fitting) == 1 and fitting[0] in self._absent:
            return fitting[0]
        if not own or set(own) & set(passed) or x.name in exporters.arguments_of(node):
            return None
        return self._namesake(own, passed) or self._meant_in_module(x, own, node)

    def _namesake(self, own: list[str], names: list[str]) -> str | None:
        """The absent one that is called the same in another module."""
        absent = (name for name in names if name in self._absent)
        return next((name for name in absent if _leaf(name) == _leaf(own[0])), None)

    def _meant_in_module(self, x: Tensor, own: list[str], node: Node) -> str | None:
        """The call was passed something computed, so only the node's module is left to go by."""
        is_uniform, arguments = values.is_uniform(x.numpy()), exporters.arguments_of(node)
        if is_uniform and arguments and self._taken.issuperset(arguments):
            return _LITERAL  # nothing that it was passed has been folded
        scopes = map(exporters.module_of, [node, *self._readers[node.output]])
        path = next((scope for scope in scopes if scope is not None), None)
        if path is None or any(_parent(name) == path for name in own):
            return None
        if namesake := self._namesake(own, [n for n in self._absent if _parent(n) == path]):
            return namesake
        is_related = any(_is_within(name, path) or _is_within(path, _parent(name)) for name in own)
        return _LITERAL if is_uniform and not is_related else None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _is_within(name: str, path: str) -> bool:
    return not path or name.startswith(f"{path}.")


def _part_named(name: str) -> str:
    leaf = _leaf(name)
    if leaf in _PARTS:
        return leaf
    return "bias" if re.search(r"bias|beta|^b\d*$", leaf) else "weight"


def _part_read(node: Node, index: int) -> str:
    if node.op == "Add":
        return "bias"
    is_layer = node.op in traits.PRODUCTS or node.op.endswith("Normalization")
    return _PARTS[index - 1] if is_layer and index else "weight"


def _width(layer: Node, w: np.ndarray) -> int:
    if layer.op == "Conv" or layer.attrs.get("transB"):
        return w.shape[0]
    return w.shape[1] * layer.attrs.get("group", 1)
