"""The layout pass: what may move, where to cut, and how to rewrite."""

from collections.abc import Callable

from legato.host.memory import collector_paused
from legato.ir import Graph, Node
from legato.layout.aliases import Aliases
from legato.layout.choosing import choose_orders
from legato.layout.movers import movers
from legato.layout.rewriting import Rewriter


@collector_paused()
def with_fewest_transposes(
    graph: Graph, fixed: Callable[[Node], bool] = lambda node: False
) -> Graph:
    """Moves and cancels the Transposes of a typed graph, and permutes its constants.

    Its inputs and outputs keep their layouts. So do the operands and results of any op that this
    package does not know, and of the nodes that are `fixed`.
    """

    def may_move(node: Node) -> bool:
        tensors = [x for x in (*node.inputs, *node.outputs) if x is not None]
        is_typed = all(x.known_dtype is not None and x.known_shape is not None for x in tensors)
        return is_typed and not (node.is_legacy or node.defect or fixed(node))

    graph = graph.pruned()
    aliases = Aliases(graph, may_move)
    found = list(movers(graph, lambda node: may_move(node) and node.outputs[0] not in aliases))
    return Rewriter(aliases, choose_orders(graph, aliases, found)).whole(graph)
