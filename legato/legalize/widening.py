"""Computing a node in a wider dtype, where its own has no kernel, with the same result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from legato.ir import Builder, DType, Node, Tensor, dtypes, traits
from legato.ir.signatures import formal_at, signature

Results = Sequence[Tensor | None]

# These only copy elements, or tell whether they are equal.
_MOVING = traits.MOVES | traits.SCATTERS | {"Equal", "NonZero", "OneHot", "Where"}
_DIVIDING = traits.DIVISIONS | {"Abs", "BitShift", "Pow", "Range"}
# Their results depend on the dtype itself, or have one that no type variable tells.
_NEVER = traits.CASTS | traits.CONTROL_FLOW | {
    "Bernoulli", "BitCast", "DequantizeLinear", "EyeLike", "QuantizeLinear", "RandomNormalLike",
    "RandomUniformLike", "Scan",
}  # fmt: skip
_INTEGERS = tuple(map(np.dtype, ("uint8", "int32", "uint32", "int64", "uint64")))


def _wider(node: Node, dtype: DType, through_floats: bool) -> Iterator[DType]:
    """The dtypes in which a node gives the same results as in `dtype`, narrowest first."""
    op, reduction = node.op, node.attrs.get("reduction", "none")
    orders = op in traits.ORDERING or reduction in ("max", "min")
    selects = orders or (op in _MOVING and reduction == "none")
    if dtype in dtypes.HALVES:
        yield dtypes.FLOAT32
    elif dtype not in dtypes.INTEGERS and dtype != dtypes.BOOL:
        return
    elif through_floats:
        if selects and dtype.itemsize < 8:
            yield from (dtypes.FLOAT32, dtypes.FLOAT64)[dtype.itemsize > 2 :]
    elif selects or op in _MOVING | traits.WRAPPING | _DIVIDING:
        holding = [wide for wide in _INTEGERS if wide != dtype and np.can_cast(dtype, wide)]
        yield from holding if selects else (wide for wide in holding if wide.itemsize > 1)
        if dtype == np.uint64 and not orders and op not in _DIVIDING and reduction != "mean":
            yield dtypes.INT64


def recast(
    node: Node, changes: Mapping[DType, DType], cast: Callable[[Tensor, DType], Tensor]
) -> tuple[Node, list[DType | None]]:
    """A twin with inputs of other dtypes, and for each output that changes, its former dtype."""
    formals, results = signature(node.op)
    inputs, former = list(node.inputs), {}
    for index, x in enumerate(inputs):
        formal = formal_at(formals, index)
        if x is not None and x.known_dtype in changes and changes[x.dtype] in formal.allowed:
            inputs[index], former[formal.variable] = cast(x, changes[x.dtype]), x.dtype
    outputs = tuple(None if y is None else Tensor() for y in node.outputs)
    twin = replace(node, inputs=tuple(inputs), attrs=dict(node.attrs), outputs=outputs, proto=None)
    return twin, [former.get(formal_at(results, i).variable) for i in range(len(outputs))]


def widened(
    g: Builder, node: Node, is_legal: Callable[[Node], bool], through_floats: bool = False
) -> Results | None:
    """The node's results from the first wider twin that is legal, if there is one."""
    if node.op in _NEVER or node.is_legacy:
        return None
    given = (x.known_dtype for x in node.inputs if x is not None and x.known_dtype is not None)
    for dtype in dict.fromkeys(given):
        if through_floats and g.in_halves and dtype not in dtypes.FLOATS and dtype.itemsize > 1:
            continue
        for wide in _wider(node, dtype, through_floats):
            trial, _ = recast(node, {dtype: wide}, _placeholder)
            if trial.inputs != node.inputs and is_legal(trial):
                twin, former = recast(node, {dtype: wide}, Tensor.astype)
                return [
                    y if y is None or narrow is None else _narrowed(g, node, y, narrow)
                    for y, narrow in zip(g.add(twin), former)
                ]
    return None


def _placeholder(x: Tensor, dtype: DType) -> Tensor:
    """What a cast would give, without emitting one."""
    cast = Tensor(dtype, x.known_shape)
    cast.value = x.value
    return cast


def _narrowed(g: Builder, node: Node, y: Tensor, dtype: DType) -> Tensor:
    if node.op in traits.EXTREMA and dtype not in dtypes.FLOATS:
        # Over no elements, the result is the end of the wider type's range.
        low, high = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
        y = g.maximum(y, low) if node.op == "ReduceMax" else g.minimum(y, high)
    return y.astype(dtype)
