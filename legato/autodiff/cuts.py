"""Where a gradient stops, so that none is zero or partial without a word."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from legato.autodiff.selection import Named
from legato.autodiff.weights.record import WeightsRecord
from legato.errors import LegatoError, UnsupportedError, warn
from legato.ir import Node, Tensor, dtypes, needed, traits
from legato.messages import some

SECOND_ORDER = "second_order"  # in the origin of a gradient's nodes that are exact only so far
_FLAT = traits.ROUNDINGS | {"Sign", "Hardmax", "org.pytorch.aten::trunc"}


def report_cuts(
    nodes: Sequence[Node], of: Named, wrt: Named, unreached: Iterable[str], record: WeightsRecord
) -> None:
    """`unreached` are the names in `wrt` to which the backward pass brought nothing."""
    path, used = needed(nodes, of.values())
    varying, stops, passed = set(wrt.values()), list[Node](), list[Node]()
    for node in path:
        if node.op not in traits.SIZES_ONLY and not varying.isdisjoint(node.reads()):
            carried = _carried(node, used, varying)
            varying.update(carried)
            (passed if carried else stops).append(node)
    roundings = [node for node in stops if node.results()[0].known_dtype != dtypes.BOOL]
    _require_none(roundings, record.rounded, "the quantized op '{}' into plain rounding")
    _require_none(stops + passed, record.overridden, "'{}', for which a rule gave the gradient")
    _require_low_order(path)
    # A comparison or a rounding has a slope of zero by convention, so only integers cut a path.
    if cuts := [node for node in stops if any(map(_is_number, used.intersection(node.outputs)))]:
        warn(f"no gradient passes the integer or quantized {some(list(map(_title, cuts)))}")

    passing = [node for node in path if node not in stops and node.op not in traits.SIZES_ONLY]
    _, smooth = needed(passing, of.values())
    unreached = {*unreached, *(name for name, x in wrt.items() if x not in smooth)}
    if zero := [name for name in wrt if name in unreached]:
        sources = {wrt[name] for name in zero}
        behind = (n for n in stops if not sources.isdisjoint(needed(passing, n.reads())[1]))
        stop = next(behind, None)
        cause = "cannot influence the result" + (f" smoothly, past {_title(stop)}" if stop else "")
        names = some([f"'{name}'" for name in zero])
        warn(f"{names} {cause}, so {'its' if len(zero) == 1 else 'their'} gradient is zero")


def _require_none(nodes: Iterable[Node], origins: Iterable[str], what: str) -> None:
    """A file names each node that a rewrite has made after its origin, a slash and more."""
    origins = set(origins)
    for node in nodes if origins else ():
        for origin in origins.intersection(accumulate(node.origin.split("/"), "{}/{}".format)):
            remedy = "differentiate or train the model from before, and legalize the result"
            raise LegatoError(f"a rewrite has lowered {what.format(origin)}; {remedy}")


def _require_low_order(nodes: Iterable[Node]) -> None:
    for node in nodes:
        product, is_second, _ = node.origin.partition(f"/grad/{SECOND_ORDER}/grad")
        if is_second:
            found = f"the product '{product}' has no third derivative that is exact at zeros"
            raise UnsupportedError(f"{found}; write it with Mul or CumProd")


def _carried(node: Node, used: set[Tensor], varying: set[Tensor]) -> list[Tensor]:
    """The results through which a gradient comes back."""
    if node.op == "QuantizeLinear":  # straight through, if a DequantizeLinear follows
        return node.results()
    quantized = any(x in varying and _is_number(x) for x in node.reads())
    if quantized and node.op != "DequantizeLinear":
        return []
    if node.op in _FLAT or node.op == "DynamicQuantizeLinear":
        return []
    return [y for y in node.results() if y in used and (y.is_float or y.known_dtype is None)]


def _is_number(x: Tensor) -> bool:
    """Whether it holds integers, or floats too coarse to differentiate."""
    return x.known_dtype is not None and not x.is_float and x.dtype != dtypes.BOOL


def _title(node: Node) -> str:
    return f"{node.label} ({node.op_type})"
