"""A value in a graph: what is known of it, and the operators that extend the graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import onnx

from legato.errors import ModelError, UnsupportedError
from legato.ir import dims, dtypes
from legato.ir.dims import Dim, Shape
from legato.ir.dtypes import DType

if TYPE_CHECKING:
    from legato.ir.builder import Builder
    from legato.ir.graph import Node


class UnknownType(UnsupportedError):
    """A rule needs a rank or an element type that could not be inferred."""


class UnknownValue(UnsupportedError):
    """A rule needs the value of a tensor that is only known at run time."""

    def __init__(self, tensor: Tensor) -> None:
        operand = f"'{tensor.name}'" if tensor.name else "an operand"
        super().__init__(f"it needs {operand} to be a constant")
        self.tensor = tensor


def _binary(op: str, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        return self.g.binary(op, *((other, self) if swapped else (self, other)))

    return apply


def _reduction(name: str) -> Callable[..., Tensor]:
    def reduce(self: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
        return getattr(self.g, name)(self, axis, keepdims)

    return reduce


def _position(op: str) -> Callable[..., Tensor]:
    def find(self: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
        x = self.ravel() if axis is None else self
        return self.g.op(op, x, axis=axis or 0, keepdims=int(keepdims))

    return find


def _unpacked(given: tuple[Any, ...]) -> Sequence[Any]:
    """NumPy takes sizes and axes one by one, or as one sequence."""
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given


class Tensor:
    """`==` is identity; `Builder.equal` compares elements. Literals take the tensor's dtype."""

    __slots__ = (
        "content", "declared", "default", "g", "known_dtype", "known_shape", "name", "node",
        "pinned", "value",
    )  # fmt: skip
    __array_ufunc__ = None  # so that `array * tensor` comes here

    g: Builder

    def __init__(
        self,
        dtype: DType | None = None,
        shape: Sequence[Dim] | None = None,
        name: str | None = None,
    ) -> None:
        self.name = name
        self.known_dtype = dtype
        self.known_shape = None if shape is None else tuple(shape)
        self.node: Node | None = None
        self.value: np.ndarray | None = None
        # The value is known but must stay computed, because it comes from a weight.
        self.pinned = False
        # A small integer tensor whose elements are dimensions, as an array of objects.
        self.content: np.ndarray | None = None
        # The initializer of a graph input, which a caller may override.
        self.default: np.ndarray | None = None
        # What the file said of it. Only graph inputs are believed: other entries may be stale.
        self.declared: onnx.ValueInfoProto | None = None

    @classmethod
    def holding(cls, value: np.ndarray, name: str | None = None) -> Tensor:
        tensor = cls(value.dtype, value.shape, name)
        tensor.value = value
        return tensor

    def learn(self, other: Tensor) -> None:
        """Take over what is known of an equal tensor."""
        self.known_dtype, self.known_shape = other.known_dtype, other.known_shape
        self.value, self.pinned, self.content = other.value, other.pinned, other.content

    @property
    def stored(self) -> np.ndarray | None:
        """The array that the file holds for it: an initializer, an input's default or a Constant.

        Unlike `value`, it needs no typed graph, and it is None for a folded result.
        """
        if self.node is None:
            return self.value if self.default is None else self.default
        return self.node.attrs.get("value") if self.node.op == "Constant" else None

    @property
    def is_stored(self) -> bool:
        """Whether the file holds it, and no caller can feed another in its place."""
        return self.default is None and self.stored is not None

    @property
    def dtype(self) -> DType:
        if self.known_dtype is None:
            raise UnknownType(f"'{self.name or 'an operand'}' is not a tensor of a known type")
        return self.known_dtype

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise UnknownType(f"the rank of '{self.name or 'an operand'}' is not known")
        return self.known_shape

    @property
    def static_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    def shape_of_rank(self, *ranks: int) -> Shape:
        """Its shape, for an op that takes only these ranks."""
        if self.rank not in ranks:
            name, wanted = self.name or "an operand", " or ".join(map(str, ranks))
            raise ModelError(f"'{name}' must have rank {wanted}, not {self.rank}")
        return self.shape

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.known_dtype in dtypes.FLOATS

    @property
    def is_static(self) -> bool:
        shape = self.known_shape
        return self.known_dtype is not None and shape is not None and dims.is_static(shape)

    @property
    def is_constant(self) -> bool:
        """Whether the value may be put in the tensor's place."""
        return self.value is not None and not self.pinned

    @property
    def is_known(self) -> bool:
        """Whether its elements are constants or dimensions."""
        return self.value is not None or self.content is not None

    def made_by(self, op: str) -> Node | None:
        return self.node if self.node and self.node.op == op and not self.node.is_legacy else None

    def behind(self, ops: Container[str]) -> Tensor:
        """The tensor that it comes from, back through the first inputs of any such ops."""
        x = self
        while x.node is not None and x.node.op in ops and x.node.input(0) is not None:
            x = x.node.inputs[0]
        return x

    def numpy(self) -> np.ndarray:
        if self.value is None:
            raise UnknownValue(self)
        return self.value

    def ints(self) -> tuple[int, ...]:
        """The elements of a constant, such as a list of axes."""
        return tuple(int(element) for element in self.numpy().ravel())

    def item(self) -> Any:
        if self.numpy().size != 1:
            raise ModelError(f"'{self.name or 'an operand'}' must hold one number, not {self.size}")
        return self.numpy().item()

    def dims(self) -> Shape:
        """The elements of a constant or of a tensor that is computed from shapes."""
        return self.ints() if self.content is None else tuple(self.content.ravel())

    def astype(self, dtype: Any) -> Tensor:
        if self.known_dtype is not None and self.known_dtype == dtype:
            return self
        return self.g.op("Cast", self, to=dtypes.to_onnx(dtype))

    def reshape(self, *shape: Any) -> Tensor:
        return self.g.reshape(self, _unpacked(shape))

    def ravel(self) -> Tensor:
        return self.reshape(self.size)

    def squeeze(self, axis: int | Sequence[int] | None = None) -> Tensor:
        ones = [i for i, n in enumerate(self.shape) if n == 1]
        return self.g.squeeze(self, ones if axis is None else axis)

    def transpose(self, *perm: Any) -> Tensor:
        axes = _unpacked(perm) or range(self.rank)[::-1]
        return self.g.op("Transpose", self, perm=tuple(axis % len(axes) for axis in axes))

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        bounds = (None if x is None else self.g.tensor(x, self.dtype) for x in (min, max))
        return self.g.op("Clip", self, *bounds)

    def var(self, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        centered = self - self.mean(axis, keepdims=True)
        squares = (centered * centered).sum(axis, keepdims)
        return squares / (self.size // squares.size - ddof)

    def std(self, axis: Any = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        return self.g.sqrt(self.var(axis, keepdims, ddof))

    def cumsum(self, axis: int | None = None) -> Tensor:
        return self.g.cumsum(self.ravel(), 0) if axis is None else self.g.cumsum(self, axis)

    flatten, T, ndim = ravel, property(transpose), rank
    argmax, argmin = map(_position, ("ArgMax", "ArgMin"))

    @property
    def mT(self) -> Tensor:
        """The last two axes swapped."""
        return self.transpose(*range(self.rank - 2), -1, -2)

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    # As in ONNX, `/` of integers rounds toward zero, and `%` takes the divisor's sign.
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __mod__, __pow__, __matmul__ = _binary("Mod"), _binary("Pow"), _binary("MatMul")
    __rpow__, __rmatmul__ = _binary("Pow", swapped=True), _binary("MatMul", swapped=True)
    __lt__, __gt__ = _binary("Less"), _binary("Less", swapped=True)
    __le__, __ge__ = _binary("LessOrEqual"), _binary("LessOrEqual", swapped=True)
    __and__, __or__ = _binary("And"), _binary("Or")
    sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))

    def __getitem__(self, key: Any) -> Tensor:
        return self.g.subscripted(self, key)

    __iter__ = None  # or Python would count through `__getitem__` for ever

    def __neg__(self) -> Tensor:
        return self.g.op("Neg", self)

    def __invert__(self) -> Tensor:
        return self.g.op("Not", self)

    def __abs__(self) -> Tensor:
        return self.g.op("Abs", self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor has no truth value; compare it with None, or use Builder.where")

    def __repr__(self) -> str:
        shape = "(?)" if self.known_shape is None else dims.show(self.known_shape)
        return f"<{self.name or 'tensor'}: {self.known_dtype}{shape}>"
