"""The kernels that stock onnxruntime registers for the CPU, by op, opset and dtype."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from legato.ir import Node, dtypes, traits
from legato.ir.signatures import operand_dtypes, signature

NEWEST_OPSET = 28
# It has no kernel for them. It cannot run SwiGLU's body, and Bernoulli's draws 1 with 1 - p.
_BROKEN_FUNCTIONS = ("Bernoulli", "SwiGLU")


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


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
    if node.op in traits.EXTREMA and node.inputs[0].known_dtype == dtypes.BOOL:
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
    if node.op == "OneHot" and _odd_one_hot(node):  # its kernels are registered by triple
        return "onnxruntime has no OneHot with these three dtypes"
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


def _odd_one_hot(node: Node) -> bool:
    names = " ".join(str(x.known_dtype) for x in node.inputs)
    return names not in (
        "int64 int64 int64", "float32 int64 int64", "int64 int64 float32", "int64 int32 float32",
        "int64 float32 int64", "int32 float32 int32", "int32 float32 float32",
        "float32 float32 float32", "int64 float32 float32", "int64 float32 int32",
        "int64 int64 object", "float32 int64 object",
    )  # fmt: skip
