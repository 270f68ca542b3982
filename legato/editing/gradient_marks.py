"""The nodes that train otherwise than the arithmetic which a rewrite has put in their place."""

from legato.autodiff.registry import has_user_gradient
from legato.ir import Module, Node, computed_from_inputs, dtypes
from legato.ir.builder import STOP_GRADIENT
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import has_user_lowering
from legato.quantized.formats import FORMATS


def rounded(source: Module, result: Module) -> list[str]:
    """The origins of the quantized ops that are now plain rounding, or casts of codes."""
    quantized = {node.origin for node in source.graph.walk() if node.op in FORMATS}
    nodes = (node for node in result.graph.walk() if node.origin in quantized)
    return list(dict.fromkeys(node.origin for node in nodes if _rounds(node)))


def _rounds(node: Node) -> bool:
    ends = (node.inputs[0], node.output) if node.op == "Cast" else ()
    return node.op == "Round" or any(x.known_dtype not in {*dtypes.FLOATS, None} for x in ends)


def batch_normalized(source: Module, result: Module) -> list[str]:
    """The origins of the norms in training mode that now take the batch's statistics for good."""
    norms = (node for node in source.graph.walk() if node.op == "BatchNormalization")
    origins = {n.origin for n in norms if n.attrs.get("training_mode", len(n.results()) > 1)}
    if not origins:
        return []
    computed = computed_from_inputs(result.graph)
    nodes = (node for node in result.graph.walk() if node.origin in origins)
    # Only with the batch's statistics do two tensors meet that both depend on the data.
    return sorted({node.origin for node in nodes if len(computed.intersection(node.inputs)) > 1})


def overridden(source: Module, result: Module) -> list[str]:
    """The origins of the nodes that are gone, and whose gradient a user's rule had a say in."""
    kept = {(node.origin, node.op) for node in result.graph.walk()}
    gone = [node for node in source.graph.walk() if (node.origin, node.op) not in kept]
    origins = {node.origin for node in gone if has_user_gradient(node.op)}
    if lowered := {node.origin for node in gone if has_user_lowering(node.op)}:
        nodes = _UsersLowerer(source).rebuild(source.graph).walk()
        origins |= lowered & {node.origin for node in nodes if node.op == STOP_GRADIENT}
    return sorted(origins & {origin for origin, _ in kept})


class _UsersLowerer(Lowerer):
    verbatim = True

    def refuses(self, node: Node) -> str | None:
        return "it has a rule" if has_user_lowering(node.op) else None
