"""What a loss is taken on. `grad`, `train` and `eval` all settle it here."""

from collections.abc import Iterable
from dataclasses import replace

from legato.autodiff.logits import Activation, last_activation
from legato.autodiff.losses import Labels, class_axis
from legato.autodiff.options import StepOptions
from legato.autodiff.own_losses import read_parameters, tried_labels
from legato.autodiff.selection import Named, choose_results
from legato.autodiff.terms import Term
from legato.errors import LegatoError
from legato.ir import Graph, Tensor, needed


def with_parameters(term: Term, graph: Graph, scored: Iterable[str]) -> Term:
    """A user's function, with what its parameters ask of the model."""
    if not term.is_own or term.parameters is not None:
        return term
    parameters = read_parameters(term.loss.formula, graph, set(scored))
    labels = Labels.NONE if parameters.labels is None else term.loss.labels
    return replace(term, parameters=parameters, loss=replace(term.loss, labels=labels))


def settled(
    term: Term, graph: Graph, named: Named, options: StepOptions, watched: Iterable[Tensor] = ()
) -> Term:
    """With its tensor, its class axis and the type of its labels, in a typed graph.

    The loss does not go round any of `watched` on its way to the logits.
    """
    if term.is_settled or term.is_plain:
        return term
    results = choose_results(graph, named, term.of or options.of)
    if len(results) > 1:
        raise LegatoError(f"--loss {term.name} takes one tensor, and --of names {len(results)}")
    ((output, y),) = results.items()
    term = replace(with_parameters(term, graph, results), of=(output,), is_settled=True)
    if term.is_own:
        return _with_label_type(term, y, named)
    activation, axis = last_activation(y) if term.loss.applies else None, options.class_axis
    if axis is None and activation is not None:
        axis = activation.axis
    term = replace(term, axis=class_axis(y, axis) if term.loss.has_classes else None)
    if activation is None or not _undoes(term, activation):
        return term
    logits = logits_for(term, activation)
    bypassed = needed(graph.nodes, [y])[1] - needed(y.g.nodes, [logits])[1]
    if not bypassed.isdisjoint(watched):
        return replace(term, activation=activation.read_from(y))
    if named.get(str(logits.name)) is logits:
        return replace(term, of=(str(logits.name),))
    return replace(term, activation=activation)


def _with_label_type(term: Term, y: Tensor, named: Named) -> Term:
    if term.labels_type is not None or term.loss.labels is Labels.NONE:
        return term
    assert term.parameters is not None
    labels_type, is_read = tried_labels(term.loss.formula, term.parameters, y, named)
    loss = term.loss if is_read else replace(term.loss, labels=Labels.NONE)
    return replace(term, loss=loss, labels_type=labels_type)


def _undoes(term: Term, activation: Activation) -> bool:
    """Sigmoids are no distribution over classes, so a cross entropy takes them as any scores."""
    if term.loss.applies == "Exp":
        return activation.op != "LogSoftmax"
    return activation.op != "Sigmoid" or term.loss.applies == "Sigmoid" or term.name == "dice"


def logits_for(term: Term, activation: Activation) -> Tensor:
    """What the loss's own activation turns into the probabilities."""
    if term.loss.applies == "Exp":
        return activation.logarithms()
    if term.axis is None:
        return activation.for_sigmoid() if activation.second is None else activation.second
    is_mask = term.name == "dice" and term.labels_type is not None
    return activation.for_sigmoid() if is_mask else activation.for_softmax(term.axis)


def operand(term: Term, y: Tensor) -> Tensor:
    """For a settled term. `y` is its tensor, perhaps in a twin of the graph that settled it."""
    if term.activation is None:
        return y
    found = None if term.activation.is_blended else last_activation(y)
    return logits_for(term, found or term.activation.read_from(y))
