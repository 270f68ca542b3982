"""Conditions on fed values, without which a formula would give nonsense and no error."""

from legato.errors import ModelError
from legato.ir import Builder, Tensor, dtypes
from legato.lowerings.registry import lowering

REQUIRE = "legato::Require"


def required(g: Builder, x: Tensor, holds: Tensor, cause: str) -> Tensor:
    """`x`, in a graph that fails unless all of `holds` is true. `cause` says what is wrong then."""
    if holds.value is None:
        return g.op(REQUIRE, x, g.max((~holds).astype(dtypes.INT32)), cause=cause)
    if not holds.value.all():
        raise ModelError(cause)
    return x


def is_fed(x: Tensor) -> bool:
    """Whether it is neither a constant nor made of dimensions."""
    return x.value is None and x.content is None


@lowering(REQUIRE)
def require(g: Builder, x: Tensor, is_broken: Tensor, *, cause: str) -> Tensor:
    """ONNX has no assertion, but an index that is out of range is an error."""
    if is_broken.value is not None:
        return require_now(g, x, is_broken, cause=cause)
    return g.gather(g.unsqueeze(x, 0), is_broken)


def require_now(g: Builder, x: Tensor, is_broken: Tensor, *, cause: str) -> Tensor:
    """For the runtime, which can wait for the value and then name the cause."""
    if is_broken.item():
        raise ModelError(cause)
    return x
