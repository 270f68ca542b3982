"""The text of an LLVM module, as it is being written.

Writing text directly is several times quicker than building `llvmlite.ir` objects, which LLVM
would be given as text anyway.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from legato.runtime.codegen import cpu


class TypedValue(Protocol):
    """Anything that can be an instruction's operand. It prints as its type and its name."""

    @property
    def type(self) -> str: ...


class Raw(NamedTuple):
    """An operand of a type that the language has no class for."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass
class Function:
    result: str = "void"
    allocations: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)


class Listing:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._declarations: dict[str, str] = {}
        self._definitions: list[str] = []
        self._function = Function()

    def __str__(self) -> str:
        header = f'target triple = "{cpu.TRIPLE}"'
        return "\n".join([header, *self._declarations.values(), *self._definitions])

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._function.body.append(instruction)

    def let(self, instruction: str) -> str:
        """Add an instruction that has a result, and return the result's name."""
        name = self.name()
        self.do(f"{name} = {instruction}")
        return name

    def label(self, block: str) -> None:
        self.do(f"{block}:")

    def allocate(self, type: str, alignment: int) -> str:
        name = self.name()
        self._function.allocations.append(f"{name} = alloca {type}, align {alignment}")
        return name

    def call(self, result: str, callee: str, arguments: Sequence[TypedValue]) -> str:
        instruction = f"call {result} {callee}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def call_external(self, result: str, name: str, *arguments: TypedValue) -> str:
        """Call an intrinsic or a C function, declaring it first."""
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[name] = f"declare {result} @{name}({types})"
        return self.call(result, f"@{name}", arguments)

    @contextmanager
    def define(
        self, name: str, parameters: Sequence[TypedValue], *, internal: bool = False
    ) -> Iterator[Function]:
        """Write to a new function, and then go back to the one that was being written."""
        outer, function = self._function, Function()
        self._function = function
        yield function
        self._function = outer
        linkage = "internal " if internal else ""
        signature = f"{linkage}{function.result} {name}({', '.join(map(str, parameters))})"
        self._definitions += [f"define {signature} {cpu.FUNCTION_ATTRIBUTES} {{"]
        self._definitions += [*function.allocations, *function.body, "}"]
