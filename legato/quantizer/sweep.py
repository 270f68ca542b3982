"""Running a graph over all samples a few nodes at a time, so that memory holds one layer's worth.

The values at the front, between the nodes that have run and those that have not, wait on disk.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from legato.ir import Graph, Module, Node, Output, Tensor, dims, dtypes
from legato.quantizer.samples import Samples
from legato.quantizer.spool import Spool
from legato.runtime.program import Program


class Sweep:
    """Ask for tensors in the graph's order: what lies behind the front is computed anew."""

    def __init__(self, module: Module, samples: Samples) -> None:
        self._module, self._batches = module, len(samples)
        self._nodes = list(module.graph.nodes)
        fed = (x for x in module.graph.inputs if x.name in samples.inputs)
        self._inputs = {x: samples.inputs[str(x.name)] for x in fed}
        self._held = dict(self._inputs)

    def values(self, x: Tensor) -> Spool:
        """In each batch."""
        if x not in self._held:
            self._advance(x)
        return self._held[x]

    def replace(self, old: Sequence[Node], new: Sequence[Node]) -> None:
        """The new nodes take the place of the last old one, and make its results."""
        place = self._nodes.index(old[-1])
        before = [node for node in self._nodes[:place] if node not in old]
        after = [*new, *self._nodes[place + 1 :]]
        self._nodes = before + after
        stale = downstream(after, {y for node in old for y in node.results()})
        self._held = {x: spool for x, spool in self._held.items() if x not in stale}

    def _advance(self, wanted: Tensor) -> None:
        nodes, read = _upstream(self._nodes, [wanted], self._held)
        varying = downstream(nodes, set(self._held))
        made = [y for node in nodes for y in node.results() if y not in self._held]
        storable = [y for y in made if y in varying and y.known_dtype in dtypes.ORDINARY]
        ends = [y.tensor for y in self._module.graph.outputs]
        later = _upstream(self._nodes, ends, {*self._held, *storable})[1]
        results = {y: Spool() for y in (wanted, *storable) if y in later or y is wanted}
        fed = {x: self._held[x] for x in read if x in self._held}
        program = self._program(nodes, read, fed, list(results))
        for batch in range(self._batches):
            feeds = {f"x{i}": spool[batch] for i, spool in enumerate(fed.values())}
            for spool, array in zip(results.values(), program.run(feeds)):
                spool.append(array)
        front = {x: spool for x, spool in self._held.items() if x in later}
        self._held = self._inputs | front | results

    def _program(
        self,
        nodes: list[Node],
        read: Collection[Tensor],
        fed: dict[Tensor, Spool],
        results: list[Tensor],
    ) -> Program:
        inputs = {x: input_for(f"x{i}", spool) for i, (x, spool) in enumerate(fed.items())}
        stored = {
            x: Tensor.holding(x.stored, x.name)
            for x in read
            if x not in fed and x.node is None and x.stored is not None
        }
        outputs = [Output(f"y{i}", y) for i, y in enumerate(results)]
        graph = Graph(list(inputs), outputs, nodes, list(stored)).substituted(inputs | stored)
        return Program(replace(self._module, graph=graph))


def input_for(name: str, spool: Spool) -> Tensor:
    """With a symbol for each size that differs between batches."""
    if len(set(map(len, spool.shapes))) > 1:
        return Tensor(spool.dtype, None, name)
    shape = [sizes[0] if len(set(sizes)) == 1 else dims.unknown() for sizes in zip(*spool.shapes)]
    return Tensor(spool.dtype, shape, name)


def _upstream(
    nodes: list[Node], results: Sequence[Tensor], given: Collection[Tensor]
) -> tuple[list[Node], dict[Tensor, None]]:
    """The nodes that compute results from given tensors, and all that they read, in order."""
    read, live = dict.fromkeys(results), []
    for node in reversed(nodes):
        if any(y in read and y not in given for y in node.outputs):
            live.append(node)
            read |= dict.fromkeys(node.reads())
    return live[::-1], read


def downstream(nodes: list[Node], sources: set[Tensor]) -> set[Tensor]:
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.reads()):
            reached.update(node.results())
    return reached
