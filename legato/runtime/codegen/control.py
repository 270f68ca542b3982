"""Statements: constants, variables, loops, branches and calls."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from legato.runtime.codegen import cpu
from legato.runtime.codegen.listing import Listing, Raw
from legato.runtime.codegen.memory import Pointer, Variable
from legato.runtime.codegen.vector import (
    BOOL,
    INT32,
    INT64,
    Number,
    Operand,
    Value,
    constant,
    index,
    maximum,
    minimum,
)

Body = TypeVar("Body", bound=Callable[..., Value | None])


class Writer:
    """Writes statements. A value made inside a loop or a branch can leave it only in a variable."""

    def __init__(self, code: Listing) -> None:
        self.code = code
        self._condition: Value | None = None
        self._functions: dict[Hashable, tuple[str, Value | None]] = {}

    # Values

    def constant(
        self, number: Number | Sequence[Number], dtype: DTypeLike = INT64, lanes: int = 1
    ) -> Value:
        """A number in every lane, or a sequence of numbers, one for each lane."""
        return constant(self.code, number, dtype, lanes)

    def iota(self, lanes: int, dtype: DTypeLike = INT64) -> Value:
        return self.constant(range(lanes), dtype)

    def first(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes. `count` may be negative, or more than `lanes`."""
        clamped = maximum(minimum(count, lanes), 0)
        return self.iota(lanes, INT32) < clamped.astype(INT32)

    def variable(self, initial: Operand, dtype: DTypeLike = INT64, lanes: int = 1) -> Variable:
        """A variable of `initial`'s type or, for a Python number, of the one that is given."""
        if not isinstance(initial, Value):
            initial = self.constant(initial, dtype, lanes)
        return Variable(initial)

    def sums(self, rows: int, vectors: int, dtype: DTypeLike) -> list[list[Variable]]:
        """A block of registers, all zero."""
        lanes = cpu.lanes(dtype)
        return [[self.variable(0, dtype, lanes) for _ in range(vectors)] for _ in range(rows)]

    def array(self, dtype: DTypeLike, size: int) -> Pointer:
        """Uninitialized space on the stack."""
        type = f"[{size * np.dtype(dtype).itemsize} x i8]"
        return Pointer(self.code, self.code.allocate(type, cpu.CACHE_LINE), dtype)

    # Control flow

    def range(
        self, start: int | Value, stop: int | Value | None = None, step: int | Value = 1
    ) -> Iterator[Value]:
        """A loop, used like Python's `range`. A step that is not a Python int must be positive.

        The body of the `for` runs once, to write the loop, so it must not `break`.
        """
        if stop is None:
            start, stop = 0, start
        end, counter = index(self.code, stop), Variable(index(self.code, start))
        is_falling = isinstance(step, int) and step < 0
        with self.loop(lambda: counter.value > end if is_falling else counter.value < end):
            current = counter.value
            yield current
            advance = self.code.let(f"add nsw {current}, {index(self.code, step).name}")
            counter.value = Value(self.code, advance, INT64)

    @contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        body, after = self.code.name("loop"), self.code.name("after")
        self._branch(condition(), body, after)
        self.code.label(body)
        yield
        self._branch(condition(), body, after)
        self.code.label(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.code.name("then"), self.code.name("after")
        self._branch(condition, body, after)
        self.code.label(body)
        yield
        self.code.do(f"br label %{after}")
        self.code.label(after)
        self._condition = condition

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The `else` of the `when` that has just ended."""
        assert self._condition is not None, "`otherwise` must follow `when`"
        with self.when(~self._condition):
            yield

    def masks(self, count: Value, lanes: int) -> Iterator[Value | None]:
        """Write the body of the `for` with a mask of the first `count` lanes.

        Masks are slow without AVX-512, so there it is also written with None, for all lanes.
        """
        if cpu.vector_bytes() == 64:
            yield self.first(count, lanes)
            return
        with self.when(count >= lanes):
            yield None
        with self.otherwise():
            yield self.first(count, lanes)

    def leave(self) -> None:
        """Return early from the kernel, or from a function that has no result."""
        self.code.do("ret void")
        self.code.label(self.code.name("unreachable"))

    def _branch(self, condition: Value, yes: str, no: str) -> None:
        self.code.do(f"br {condition.astype(BOOL)}, label %{yes}, label %{no}")

    # Calls

    def function(self, body: Body) -> Body:
        """Make `body` a function of its own, which is called instead of being written in place.

        Values and pointers among its arguments, in records too, are passed at run time, and it may
        use no others. Anything else is a constant; the function is written once for each set.
        """

        @functools.wraps(body)
        def call(*arguments: Any) -> Value | None:
            key = (body, *map(_signature, leaves(arguments)))
            if key not in self._functions:
                self._functions[key] = self._define(body, arguments)
            name, result = self._functions[key]
            passed = [each for each in leaves(arguments) if isinstance(each, Value | Pointer)]
            returned = self.code.call("void" if result is None else result.type, name, passed)
            if result is None:
                return None
            return Value(self.code, returned, result.dtype, result.lanes)

        return cast(Body, call)

    def _define(self, body: Body, arguments: Sequence[Any]) -> tuple[str, Value | None]:
        name = self.code.name(f"@{body.__name__.strip('<_>')}.")
        inner = [self._parameter(argument) for argument in arguments]
        parameters = [each for each in leaves(inner) if isinstance(each, Value | Pointer)]
        with self.code.define(name, parameters, internal=True) as function:
            result = body(*inner)
            function.result = "void" if result is None else result.type
            self.code.do("ret void" if result is None else f"ret {result}")
        return name, result

    def _parameter(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return Value(self.code, self.code.name(), argument.dtype, argument.lanes)
        if isinstance(argument, Pointer):
            return Pointer(self.code, self.code.name(), argument.dtype)
        return argument._make(map(self._parameter, argument)) if _is_record(argument) else argument

    def call(self, address: Value, *arguments: Value | Pointer) -> None:
        """Call the C function at `address`."""
        self.code.call("void", Pointer.at(address, np.uint8).name, arguments)

    def evaluate(self, address: Value) -> Value:
        """Call the C function at `address`, which takes nothing and returns an int64."""
        name = self.code.call("i64", Pointer.at(address, np.uint8).name, ())
        return Value(self.code, name, INT64)

    def pause(self) -> None:
        """Tell the CPU that this thread is only waiting."""
        if cpu.IS_X86:
            self.code.call_external("void", "llvm.x86.sse2.pause")
        elif cpu.IS_ARM:
            self.code.call_external("void", "llvm.aarch64.hint", Raw("i32", "1"))


def _is_record(argument: Any) -> bool:
    return hasattr(argument, "_fields")


def leaves(arguments: Sequence[Any], stop: type | tuple[type, ...] = ()) -> Iterator[Any]:
    """With the fields of each NamedTuple in its place, unless its type is one to `stop` at."""
    for each in arguments:
        yield from leaves(each, stop) if _is_record(each) and not isinstance(each, stop) else [each]


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, Value | Pointer):
        return argument.type, argument.dtype
    return repr(argument)
