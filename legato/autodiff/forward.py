"""The forward pass to differentiate: typed, and with functions inlined."""

from collections.abc import Iterable
from dataclasses import replace

from legato.autodiff.options import SUFFIX
from legato.autodiff.parts import WHOLE, Part
from legato.autodiff.registry import has_user_gradient
from legato.autodiff.signature import Names
from legato.ir import Graph, Module, Node, Output, Tensor
from legato.lowerings.domains import require_domain
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import has_user_lowering


class Forward(Lowerer):
    """It keeps every named tensor, since any may be asked for."""

    verbatim = True

    def __init__(self, module: Module, names: Names | None = None, part: Part = WHOLE) -> None:
        super().__init__(module)
        self.names, self.part = names or Names((), SUFFIX), part
        self.named: dict[str, Tensor] = {}
        self.twins: dict[Tensor, Tensor] = {}  # of all tensors of the module's main graph
        self.next: dict[Tensor, Tensor] = {}  # the state inputs, and their values after this step
        self.drawing: set[str] = set()  # the origins of the nodes that draw dropout masks
        self.normalizing: set[str] = set()  # and of the batch normalizations that were switched
        self._hoisted: set[Tensor] = set()

    def replay_node(self, old: Node, mapping: dict[Tensor, Tensor]) -> None:
        if old.op != "Constant" or old.output not in self._hoisted:
            super().replay_node(old, mapping)

    def keeps_lists(self) -> bool:
        return False

    def refuses(self, node: Node) -> str | None:
        require_domain(self.module, node, "gradient", has_user_gradient)
        has_rule = has_user_lowering(node.op) or has_user_gradient(node.op)
        is_call = self.module.function(node) is not None and not has_rule
        if node.op == "SequenceMap":
            return "its results have types only once it is unrolled"
        return "it calls a function" if is_call or node.op_type == "ATen" else None

    def build(self) -> Graph:
        source = self.module.graph
        mapping = self.twins = self.adopt_inputs(source)
        self.part.declare(self, self.names)
        inner = source.inner_weights()
        for name, x in inner.items():  # the main graph takes them over
            if x.node is None:
                mapping[x] = self.initializer(name, x.numpy())
            else:
                self.replay_node(x.node, mapping)
                mapping[x].name = name
        self._hoisted = set(inner.values())
        self.replay(source, mapping)
        state = {x.name for x in self.next}
        named = source.by_name() | inner
        self.named = {name: mapping[x] for name, x in named.items() if name not in state}
        return self.graph_with(())

    def graph_with(self, later: Iterable[Tensor]) -> Graph:
        """The graph that was built, with tensors that have been emitted since."""
        source, twins = self.module.graph, self.twins
        tensors = (*twins.values(), *self.next.values(), *later)
        kept = self.finish([Output(None, x) for x in tensors], source)
        return replace(kept, outputs=[y._replace(tensor=twins[y.tensor]) for y in source.outputs])
