"""The model that `Model.grad` differentiates. It computes what the user's does."""

from dataclasses import replace

from legato.autodiff.forward import Forward
from legato.autodiff.options import StepOptions, listed
from legato.autodiff.selection import Named, choose_results, choose_variables
from legato.autodiff.terms import read_terms
from legato.autodiff.weights.inventory import Inventory
from legato.editing import lora
from legato.editing.restoring.separating import separated
from legato.editing.restoring.ties import retied
from legato.errors import LegatoError
from legato.ir import Module, Node
from legato.quantized.formats import FORMATS, QUANTIZERS, ROUNDING
from legato.quantized.operands import quantized_operands
from legato.training.options import Adaptation


def prepared(
    module: Module, options: StepOptions, rank: int | None, alpha: float | None
) -> tuple[Module, StepOptions]:
    """With an array for each weight, LoRA's branches, and a way through integer arithmetic."""
    how = Adaptation(lora=rank, lora_alpha=alpha)  # which checks them
    module = separated(module)
    if how.lora:
        module, options = _adapted(module, options, how)
    else:
        module = retied(module, [*listed(options.wrt), *listed(options.freeze)])
    if any(map(_computes_on_codes, module.graph.walk())):
        from legato.training.quantized import with_copies

        if not listed(options.wrt):  # the twin spells out what some scales are for
            options = replace(options, wrt=list(_chosen(module, options)), freeze=None)
        module = with_copies(module, (), options.seed)[0]
    return module, options


def _chosen(module: Module, options: StepOptions, with_quantized: bool = False) -> Named:
    forward = Forward(module)
    graph, named = forward.build(), forward.named
    asked = [term.of or options.of for term in read_terms(options)] or [options.of]
    results = [y for patterns in asked for y in choose_results(graph, named, patterns).values()]
    stored = Inventory(module, graph, named, results)
    if with_quantized:
        stored.add_quantized()
    return choose_variables(graph, named, stored, options)


def _adapted(module: Module, options: StepOptions, how: Adaptation) -> tuple[Module, StepOptions]:
    if options.optimizer is None:
        raise LegatoError("--lora needs an --optimizer, whose step keeps the updates as its state")
    chosen = _chosen(module, options, with_quantized=True)
    adapters = lora.adapters_for(module, chosen, how.lora or 0, how.lora_alpha, options.seed)
    wrt = [str(x.name) for adapter in adapters for x in (adapter.a, adapter.b)]
    return lora.with_branches_and_alpha(module, adapters), replace(options, wrt=wrt, freeze=None)


def _computes_on_codes(node: Node) -> bool:
    """Whether it quantizes activations by other means than a pair, which has a gradient rule."""
    if node.op not in FORMATS:
        return False
    if node.op_type.startswith("DynamicQuantize"):
        return True
    makers = [q.codes.node for q in quantized_operands(node) if q.codes.stored is None]
    is_pair = node.op in ROUNDING and all(m is None or m.op in QUANTIZERS for m in makers)
    return any(makers) and not is_pair
