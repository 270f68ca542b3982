"""Which tensors are differentiated, and by which."""

import fnmatch

from legato.autodiff.aliases import find_aliases
from legato.autodiff.options import Patterns, StepOptions, listed
from legato.autodiff.weights.inventory import Inventory, by_reason
from legato.errors import LegatoError
from legato.ir import Graph, Tensor
from legato.messages import suggestion

Named = dict[str, Tensor]


def choose_results(graph: Graph, named: Named, patterns: Patterns) -> Named:
    if listed(patterns):
        return matching("--of", named, patterns, {})
    for name, tensor, _ in graph.outputs:
        if tensor.is_float:
            return {str(name): tensor}
    for _, tensor, _ in graph.outputs:  # scikit-learn's exporter gives a list of dictionaries
        zipped = tensor.behind({"Identity"}).made_by("ai.onnx.ml::ZipMap")
        if zipped and zipped.inputs[0].name in named:
            return {str(zipped.inputs[0].name): zipped.inputs[0]}
    if unknown := next((y for y in graph.outputs if y.tensor.known_dtype is None), None):
        raise LegatoError(f"the type of the output '{unknown.name}' is not known{_why(graph)}")
    raise LegatoError("no output is floating-point; name a tensor with --of")


def choose_variables(graph: Graph, named: Named, stored: Inventory, options: StepOptions) -> Named:
    """What `--wrt` and `--freeze` leave."""
    aliases = find_aliases(graph, stored.weights) if options.wrt or options.freeze else {}
    if listed(options.wrt):
        chosen = matching("--wrt", named, options.wrt, aliases, bool(options.optimizer))
    elif not (chosen := stored.weights):
        listing = f" (frozen: {by_reason(stored.frozen)})" if stored.frozen else ""
        raise LegatoError(
            f"no trainable weight reaches the result{listing}; name a tensor with --wrt"
        )
    frozen = matching("--freeze", named, options.freeze, aliases)
    chosen = {name: x for name, x in chosen.items() if name not in frozen}
    if not chosen:
        raise LegatoError("--freeze leaves nothing to differentiate by")
    stored.require_whole(name for name in chosen if name not in listed(options.wrt))
    return chosen


def _why(graph: Graph) -> str:
    failed = next((node for node in graph.nodes if node.output.known_dtype is None), None)
    return f" from {failed.label} on; give {failed.op} a lowering with --rules" if failed else ""


def matching(
    flag: str,
    named: Named,
    patterns: Patterns,
    aliases: dict[str, set[str]],
    prefers_weights: bool = False,
) -> Named:
    """`aliases` has the other names of each weight.

    With `prefers_weights`, a glob that matches some weights matches no other tensor.
    """
    floats = [name for name, x in named.items() if x.is_float or name in aliases]
    chosen: Named = {}
    for pattern in listed(patterns):
        if pattern in named and pattern not in floats:
            kind = named[pattern].known_dtype or "of no known type"
            raise LegatoError(f"{flag} '{pattern}' is {kind}, and so has no gradient")
        names = [pattern]
        if pattern not in named:
            names = [n for n in floats if answers_to(pattern, {n, *aliases.get(n, ())})]
            names = [n for n in names if prefers_weights and n in aliases] or names
        if not names:
            hint = suggestion(pattern, floats)
            raise LegatoError(f"{flag} '{pattern}' matches no floating-point tensor{hint}")
        chosen |= {name: named[name] for name in names}
    return chosen


def answers_to(pattern: str, names: set[str]) -> bool:
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names)
