"""A product of two matrices, and its bias."""

from legato.convert.fuse.arithmetic import FLOAT
from legato.convert.fuse.fuser import Fuser, fusion
from legato.ir import Tensor
from legato.ir.match import Match, var

_MATRIX = FLOAT.where(lambda x: len(x.known_shape or ()) == 2)


@fusion((_MATRIX @ _MATRIX).named("product") + var("bias"), absorbs="product")
def gemm(g: Fuser, found: Match) -> Tensor | None:
    product, bias = found.node("product"), found["bias"]
    sizes = zip(bias.shape[::-1], product.output.shape[::-1])
    if bias.rank > 2 or any(n not in (1, m) for n, m in sizes):  # Gemm broadcasts only the bias
        return None
    y = g.op("Gemm", *product.inputs, bias)
    if y.node is not None:
        y.node.name = y.node.name or product.name
    return y
