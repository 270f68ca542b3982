"""What stock onnxruntime runs on the CPU: a table of its kernels, and their limits."""

import tomllib
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any

from legato.ir import Node, dtypes
from legato.legalize.opsets.differences import has_short_mask
from legato.legalize.signatures import operand_dtypes, signature

Limits = dict[str, Callable[[Node], bool]]  # what a kernel cannot do, and how to tell

NEWEST_OPSET = 28
# It has no kernel for them. It cannot run SwiGLU's body, and Bernoulli's draws 1 with 1 - p.
_BROKEN_FUNCTIONS = ("Bernoulli", "SwiGLU")


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads((resources.files(__package__) / "onnxruntime.toml").read_text("utf-8"))


@cache
def _gaps(op: str, opset: int) -> dict[str, list[str]] | None:
    """The dtypes that each type variable lacks, or None if there is no kernel at all."""
    if op == "Swish" and opset > 24:  # it has no kernel, and finds the function only at that opset
        return None
    versions = [gaps for since, gaps in _table()["gaps"].get(op, {}).items() if int(since) <= opset]
    gaps = versions[-1] if versions else {}
    return None if gaps is False else {name: text.split() for name, text in gaps.items()}


def has_bfloat16(op: str, opset: int) -> bool:
    inputs, gaps = signature(op, opset)[0], _gaps(op, opset)
    if not inputs or gaps is None or dtypes.BFLOAT16 not in inputs[0].allowed:
        return False
    return "bfloat16" not in gaps.get(inputs[0].variable, ())


def lacks_dtype(node: Node, opset: int) -> str | None:
    gaps = _gaps(node.op, opset) or {}
    for formal, dtype in operand_dtypes(node, opset):
        if dtype.name in gaps.get(formal.variable, ()):
            return f"onnxruntime has no {node.op} in {dtype}"
    reduces = node.op.startswith("Scatter") and node.attrs.get("reduction", "none") != "none"
    if reduces and node.inputs[0].known_dtype in dtypes.HALVES:  # registered, but fails when run
        return f"onnxruntime has no {node.op} that reduces {node.inputs[0].dtype}"
    if node.op in ("GRU", "LSTM") and node.inputs[0].known_dtype == dtypes.FLOAT64:  # likewise
        return f"onnxruntime has no {node.op} in float64"
    if node.op in ("ReduceMax", "ReduceMin") and node.inputs[0].known_dtype == dtypes.BOOL:
        x = node.inputs[0]
        if not x.is_static or not x.size:
            return f"onnxruntime has no {node.op} of bools that may be empty"
    return None


def refuses(node: Node, opset: int) -> str | None:
    """Why onnxruntime would not run a node that is spelled in `opset`."""
    if node.domain == "com.microsoft.nchwc":  # its optimizer wrote them for the CPU that it ran on
        return None
    if node.domain:
        is_listed = node.op_type in _table()["domains"].get(node.domain, "").split()
        given = {x.known_dtype for x in node.inputs if x is not None}
        is_exotic = node.domain == "com.microsoft" and given & {dtypes.BFLOAT16, dtypes.FLOAT64}
        return None if is_listed and not is_exotic else f"onnxruntime has no such {node.op}"
    if _gaps(node.op, opset) is None or node.op in _BROKEN_FUNCTIONS:
        return f"onnxruntime has no {node.op} at opset {opset}"
    for what, applies in _LIMITS.get(node.op, {}).items():
        if applies(node):
            return f"onnxruntime has no {node.op} with {what}"
    return lacks_dtype(node, opset)


def crashes_optimizer(node: Node) -> bool:
    """Whether it is a MatMul of unequal ranks behind a Transpose of the first axis and a Cast.

    onnxruntime dies trying to fuse the three, and in float16 it puts the Cast there itself.
    """
    if node.op != "MatMul":
        return False
    low, high = sorted(len(x.known_shape or ()) for x in node.inputs)
    for x in node.inputs if 1 < low < high else ():
        cast = x.made_by("Cast")
        transpose = (cast.inputs[0] if cast else x).made_by("Transpose")
        if transpose and (cast or x.known_dtype == dtypes.FLOAT16):
            order = transpose.attrs.get("perm", ())
            if len(order) > 2 and order[0] == 1 and 0 in order[-2:]:
                return True
    return False


def _is(name: str, *values: Any) -> Callable[[Node], bool]:
    return lambda node: node.attrs.get(name) in values


def _rank_above(highest: int) -> Callable[[Node], bool]:
    return lambda node: len(node.inputs[0].known_shape or ()) > highest


def _pads_itself_and_dilates(node: Node) -> bool:
    same = node.attrs.get("auto_pad", "").startswith("SAME")
    return same and max(node.attrs.get("dilations") or [1]) > 1


def _pads_beyond_kernel(node: Node) -> bool:
    pads, kernel = node.attrs.get("pads", ()), node.attrs["kernel_shape"]
    return any(pad >= taps for pad, taps in zip(pads, kernel * 2))


def _has_many_zero_points(node: Node) -> bool:
    zero = node.input(3)
    return zero is not None and zero.known_shape not in ((), (1,), None)


def _mixes_floats(node: Node) -> bool:
    return len({x.dtype for x in node.inputs if x is not None and x.is_float}) > 1


def _mixes_signs(node: Node) -> bool:
    x, w, y = (node.inputs[index].known_dtype for index in (0, 3, 7))
    return x != y or (x == "int8" and w != "int8")


def _has_uneven_ellipses(node: Node) -> bool:
    terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
    operands = ((term, x) for term, x in zip(terms, node.inputs) if x.known_shape is not None)
    return len({x.rank - len(term) for term, x in operands if "..." in term}) > 1


def _spreads_mask(attention: Node) -> bool:
    queries, mask = attention.inputs[0], attention.input(3)
    if mask is None or mask.known_shape is None or not queries.known_shape:
        return False
    keys = (attention.inputs[1].known_shape or (1, 1))[-2]
    pairs = zip(mask.shape[-2:], (queries.shape[-2], keys))
    return mask.rank < 2 or any(given == 1 and wanted != 1 for given, wanted in pairs)


def _shares_angles(rotary: Node) -> bool:
    x, by_sample = rotary.inputs[0], rotary.inputs[1 if rotary.input(3) is None else 3]
    return (by_sample.known_shape or ())[:1] == (1,) and (x.known_shape or (1,))[0] != 1


def _odd_one_hot(node: Node) -> bool:
    names = " ".join(str(x.known_dtype) for x in node.inputs)
    return names not in (
        "int64 int64 int64", "float32 int64 int64", "int64 int64 float32", "int64 int32 float32",
        "int64 float32 int64", "int32 float32 int32", "int32 float32 float32",
        "float32 float32 float32", "int64 float32 float32", "int64 float32 int32",
        "int64 int64 object", "float32 int64 object",
    )  # fmt: skip


_SAME: Limits = {"dilations and auto_pad": _pads_itself_and_dilates}
_POOL: Limits = _SAME | {
    "pads as large as its kernel": _pads_beyond_kernel,
    "4 axes": _rank_above(5),
}
_MIXED: Limits = {"operands of different types": _mixes_floats}
_QUANTIZED: Limits = {"this mix of int8 and uint8": _mixes_signs}
_CAUSAL = _is("is_causal", 1)
_RECURRENT: Limits = {"the batch first": _is("layout", 1)}
_LIMITS: dict[str, Limits] = {
    "Attention": {
        **_MIXED,
        "a mask that is shorter than the keys": has_short_mask,
        "a mask that is broadcast over queries or keys": _spreads_mask,
        "causal scores as an output": lambda node: len(node.outputs) > 3 and _CAUSAL(node),
    },
    "AveragePool": _POOL,
    "BatchNormalization": _MIXED,
    "CausalConvWithState": {"weights of unknown size": lambda node: not node.inputs[1].is_static},
    "Conv": _SAME,
    "ConvInteger": _SAME | {"a zero point for each channel": _has_many_zero_points},
    "Einsum": {"ellipses of different lengths": _has_uneven_ellipses},
    "GridSample": _MIXED,
    "GRU": _RECURRENT,
    "LpPool": _POOL,
    "LRN": {
        "an even size": lambda node: node.attrs["size"] % 2 == 0,
        "other than 2 spatial axes": lambda node: len(node.inputs[0].known_shape or "NCHW") != 4,
    },
    "LSTM": _RECURRENT,
    "MaxPool": _POOL,
    "MaxUnpool": {"4 axes": _rank_above(5)},
    "OneHot": {"these three dtypes": _odd_one_hot},
    "QLinearConv": _SAME | _QUANTIZED,
    "QLinearMatMul": _QUANTIZED,
    "RMSNormalization": _MIXED,
    "RNN": _RECURRENT,
    "RotaryEmbedding": {"angles that the samples share": _shares_angles},
}
