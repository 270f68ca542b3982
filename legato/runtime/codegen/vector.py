"""Scalars and vectors with operators. Each operation writes its instruction to a listing.

A Python number takes the dtype of the value it meets, and a scalar is repeated to match a vector.
Dtypes are never promoted. Floating point is strict IEEE, except that `fma` may round only once.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from legato.runtime.codegen.listing import Listing

Number: TypeAlias = int | float | np.number | np.bool_
Operand: TypeAlias = "Value | Number"

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)

_TYPES: dict[np.dtype, str] = {
    BOOL: "i1",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    **{np.dtype(f"{kind}{size}"): f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


def llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


def mangled(dtype: np.dtype, lanes: int) -> str:
    """A type as the name of an intrinsic spells it."""
    vector = f"v{lanes}" if lanes > 1 else ""
    return f"{vector}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def _literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(number)).hex()
    if dtype == BOOL:
        return "true" if number else "false"
    if number != int(number):
        raise TypeError(f"{number} is not a value of {dtype}")
    return str(int(number) % (1 << 8 * dtype.itemsize))


def constant(
    code: Listing, number: Number | Sequence[Number], dtype: DTypeLike, lanes: int = 1
) -> Value:
    """A number in every lane, or a sequence of numbers, one for each lane."""
    dtype = np.dtype(dtype)
    if isinstance(number, Sequence):
        if len(number) == 1:
            return constant(code, number[0], dtype)
        elements = ", ".join(f"{_TYPES[dtype]} {_literal(each, dtype)}" for each in number)
        return Value(code, f"<{elements}>", dtype, len(number))
    literal = _literal(number, dtype)
    name = literal if lanes == 1 else f"splat ({_TYPES[dtype]} {literal})"
    return Value(code, name, dtype, lanes)


Operator: TypeAlias = Callable[["Value", Operand], "Value"]


def _arithmetic(signed: str, unsigned: str, floating: str) -> tuple[Operator, Operator]:
    """An operator and its reflection, from its instruction for each kind of dtype."""
    apply = _operator(signed, unsigned, floating)
    return apply, lambda right, left: apply(left, right)


def _comparison(signed: str, unsigned: str, floating: str) -> Operator:
    return _operator(f"icmp {signed}", f"icmp {unsigned}", f"fcmp {floating}", BOOL)


def _operator(
    signed: str, unsigned: str, floating: str, result: np.dtype | None = None
) -> Callable[[Operand, Operand], Value]:
    instructions = {"i": signed, "u": unsigned, "b": unsigned, "f": floating}

    def apply(left: Operand, right: Operand) -> Value:
        a, b = unify(left, right)
        if not (instruction := instructions[a.dtype.kind]):
            raise TypeError(f"{signed or floating} is not defined for {a.dtype}")
        return a._derive(f"{instruction} {a}, {b.name}", result)

    return apply


class Value:
    """A vector of `lanes` elements, or a scalar if `lanes` is 1.

    As in C, `//` and `%` truncate; dividing an integer by 0, or the lowest one by -1, may trap;
    and a shift must be shorter than the dtype.
    """

    __slots__ = ("code", "dtype", "lanes", "name")
    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators

    def __init__(self, code: Listing, name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use `when` or `where`")

    def _derive(self, instruction: str, dtype: np.dtype | None = None, lanes: int = 0) -> Value:
        dtype = self.dtype if dtype is None else dtype
        return Value(self.code, self.code.let(instruction), dtype, lanes or self.lanes)

    def _intrinsic(self, name: str, *others: Value) -> Value:
        intrinsic = f"llvm.{name}.{mangled(self.dtype, self.lanes)}"
        result = self.code.call_external(self.type, intrinsic, self, *others)
        return Value(self.code, result, self.dtype, self.lanes)

    def like(self, other: Operand) -> Value:
        """`other`, with this value's dtype and lanes."""
        if not isinstance(other, Value):
            return constant(self.code, other, self.dtype, self.lanes)
        if other.dtype != self.dtype:
            raise TypeError(f"{other.dtype} does not mix with {self.dtype}")
        return other.splat(self.lanes)

    # Arithmetic

    __add__, __radd__ = _arithmetic("add", "add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "", "fdiv")
    __floordiv__, __rfloordiv__ = _arithmetic("sdiv", "udiv", "")
    __mod__, __rmod__ = _arithmetic("srem", "urem", "")
    __and__, __rand__ = _arithmetic("and", "and", "")
    __or__, __ror__ = _arithmetic("or", "or", "")
    __xor__, __rxor__ = _arithmetic("xor", "xor", "")
    __lshift__, __rlshift__ = _arithmetic("shl", "shl", "")
    __rshift__, __rrshift__ = _arithmetic("ashr", "lshr", "")
    __lt__ = _comparison("slt", "ult", "olt")
    __le__ = _comparison("sle", "ule", "ole")
    __gt__ = _comparison("sgt", "ugt", "ogt")
    __ge__ = _comparison("sge", "uge", "oge")
    __eq__ = _comparison("eq", "eq", "oeq")  # type: ignore[assignment]
    __ne__ = _comparison("ne", "ne", "une")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return self._derive(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return self._intrinsic("fabs")
        return where(self < 0, -self, self)

    def sqrt(self) -> Value:
        return self._intrinsic("sqrt")

    def floor(self) -> Value:
        return self._intrinsic("floor")

    def round(self) -> Value:
        """The nearest whole number, with ties going to the even one."""
        return self._intrinsic("rint")

    def copysign(self, sign: Operand) -> Value:
        a, b = unify(self, sign)
        return a._intrinsic("copysign", b)

    def saturating_add(self, other: Operand) -> Value:
        """Of signed integers."""
        return self._intrinsic("sadd.sat", self.like(other))

    # Conversions

    def astype(self, dtype: DTypeLike) -> Value:
        """Convert as C does. A float that is out of an integer's range gives an arbitrary one."""
        source, target = self.dtype, np.dtype(dtype)
        if source == target:
            return self
        if target == BOOL:
            return self != 0
        if source.kind == "f" and target.kind == "f":
            return self._cast("fpext" if target.itemsize > source.itemsize else "fptrunc", target)
        if source.kind == "f":
            if target == np.uint64:
                whole = self._cast("fptoui", target)
            else:
                whole = self._cast("fptosi", INT32 if np.can_cast(target, INT32) else INT64)
            return whole._derive(f"freeze {whole}").astype(target)
        if target.kind == "f":
            return self._cast("sitofp" if source.kind == "i" else "uitofp", target)
        if source == BOOL or target.itemsize > source.itemsize:
            return self._cast("sext" if source.kind == "i" else "zext", target)
        return self._cast("trunc" if target.itemsize < source.itemsize else "bitcast", target)

    def bitcast(self, dtype: DTypeLike) -> Value:
        """The same bits as another dtype. The lanes change if its size differs."""
        target = np.dtype(dtype)
        return self._cast("bitcast", target, self.lanes * self.dtype.itemsize // target.itemsize)

    def _cast(self, instruction: str, dtype: np.dtype, lanes: int = 0) -> Value:
        type = llvm_type(dtype, lanes or self.lanes)
        return self._derive(f"{instruction} {self} to {type}", dtype, lanes)

    # Lanes

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes do not mix with {lanes}")
        vector = Value(self.code, "poison", self.dtype, lanes).replace(0, self)
        mask = f"<{lanes} x i32> zeroinitializer"
        return vector._derive(f"shufflevector {vector}, {vector.type} poison, {mask}")

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        return self._derive(f"extractelement {self}, i64 {lane}", lanes=1)

    def __iter__(self) -> Iterator[Value]:
        return (self[lane] for lane in range(self.lanes))

    def replace(self, lane: int, scalar: Value) -> Value:
        if self.lanes == 1:
            return scalar
        return self._derive(f"insertelement {self}, {scalar}, i64 {lane}")

    def shuffle(self, picks: Iterable[int], other: Value | None = None) -> Value:
        """Pick two lanes or more by number, from this vector's followed by `other`'s."""
        mask, other = constant(self.code, list(picks), INT32), self if other is None else other
        return self._derive(f"shufflevector {self}, {other}, {mask}", lanes=mask.lanes)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar, pairwise. Their number is 2, 4, 8 and so on."""
        if self.lanes == 2:
            return combine(self[0], self[1])
        half = self.lanes // 2
        low, high = self.shuffle(range(half)), self.shuffle(range(half, self.lanes))
        return combine(low, high).reduce(combine)

    def any(self) -> Value:
        mask = self.astype(BOOL)
        bits = self.code.let(f"bitcast {mask} to i{self.lanes}")
        return self._derive(f"icmp ne i{self.lanes} {bits}, 0", BOOL, 1)

    def all(self) -> Value:
        return ~(~self.astype(BOOL)).any()


def index(code: Listing, number: int | Value) -> Value:
    """An integer of any kind, as an int64."""
    return number.astype(INT64) if isinstance(number, Value) else constant(code, number, INT64)


def unify(*operands: Operand) -> list[Value]:
    """The operands with one dtype and one number of lanes. At least one must be a value."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    return [widest.like(operand) for operand in operands]


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """Choose lane by lane."""
    a, b = unify(yes, no)
    if condition.lanes > 1:
        a, b = a.splat(condition.lanes), b.splat(condition.lanes)
    return a._derive(f"select {condition}, {a}, {b}")


def _extremum(beats: Callable[[Value, Value], Value], left: Operand, right: Operand) -> Value:
    # The choice falls to `b` if either is NaN, as x86's instruction does. So only a NaN in `a`
    # needs more work, and that folds away when `a` is a constant. Were `a` itself chosen, LLVM
    # would merge both choices into one, and could not use that instruction.
    is_constant = not isinstance(right, Value) or not right.name.startswith("%")
    a, b = unify(right, left) if is_constant else unify(left, right)
    best = where(beats(a, b), a, b)
    return where(a != a, np.nan, best) if a.dtype.kind == "f" else best


def maximum(a: Operand, b: Operand) -> Value:
    """The larger operand, or NaN if either is."""
    return _extremum(operator.gt, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller operand, or NaN if either is."""
    return _extremum(operator.lt, a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, in one instruction where the CPU has one."""
    a, b, c = unify(a, b, c)
    return a._intrinsic("fmuladd", b, c) if a.dtype.kind == "f" else a * b + c


def libm(name: str, *operands: Operand) -> Value:
    """Call the C library lane by lane. `name` is that of the float64 function, such as "pow"."""
    values = unify(*operands)
    code, dtype, lanes = values[0].code, values[0].dtype, values[0].lanes
    name += "f" if dtype == np.float32 else ""
    calls = [code.call_external(llvm_type(dtype), name, *lane) for lane in zip(*values)]
    result = Value(code, "poison", dtype, lanes)
    for lane, call in enumerate(calls):
        result = result.replace(lane, Value(code, call, dtype))
    return result
