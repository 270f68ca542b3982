"""Works out a plan's numbers from a run's sizes, natively, in a few microseconds."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from legato.ir import dims
from legato.runtime.codegen import Kernel, Pointer, Value, kernel, maximum, minimum, where
from legato.runtime.execute.threads import callable_at
from legato.runtime.sizes import Guards, Size
from legato.runtime.sizes.arithmetic import fold

_LARGEST = 2.0**62  # a result beyond it is taken for an overflow
_INSTRUCTION_WORDS = 4  # its kind, and the registers of its result and its two operands
_KINDS = ("+", "*", "//", "max", "min", ">=", "==", "!=")  # the last three are conditions


class _Header(IntEnum):
    """The first words of a program. Its registers follow, and then its instructions."""

    PASSED = 0
    START = 1
    STOP = 2


FIRST_NUMBER = len(_Header)  # the register of the run's first number


class Assembler:
    """Gives each size a register. The first hold the run's numbers."""

    def __init__(self, guards: Guards) -> None:
        self._words = [0] * (len(_Header) + len(guards.atoms))
        self._known: dict[Size, int] = {x: i for i, x in enumerate(guards.atoms, FIRST_NUMBER)}
        self._instructions: dict[tuple[str, int, int], int] = {}

    def register(self, size: Size) -> int:
        return fold(size, self._known, self._new, self._apply)

    def require(self, size: Size, relation: str) -> None:
        constant = dims.terms(size).get((), 0)
        self._apply(relation, self.register(size - constant), self.register(-constant))

    def _new(self, value: int) -> int:
        self._words.append(value)
        return len(self._words) - 1

    def _apply(self, kind: str, left: int, right: int) -> int:
        if (kind, left, right) not in self._instructions:
            self._instructions[kind, left, right] = self._new(0)
        return self._instructions[kind, left, right]

    def finish(self) -> "SizeProgram":
        code = [
            word
            for (kind, left, right), result in self._instructions.items()
            for word in (_KINDS.index(kind), result, left, right)
        ]
        words = np.array(self._words + code, np.int64)
        words[_Header.START], words[_Header.STOP] = len(self._words), len(words)
        return SizeProgram(words)


class SizeProgram:
    def __init__(self, words: np.ndarray) -> None:
        self.words, self.address = words, words.ctypes.data
        self._run = callable_at(kernel(_evaluate).address)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return SizeProgram, (self.words,)

    @classmethod
    def checking(cls, guards: Guards) -> "SizeProgram":
        assembler = Assembler(guards)
        for condition in guards.conditions:
            assembler.require(*condition)
        return assembler.finish()

    def __call__(self, numbers: Sequence[int] | np.ndarray) -> bool:
        """Fill the registers. False if a condition fails, or a number is out of range."""
        self.words[FIRST_NUMBER : FIRST_NUMBER + len(numbers)] = numbers
        self._run(self.address, self.address)
        return bool(self.words[_Header.PASSED])


def _evaluate(k: Kernel) -> None:
    _fill(k, k.args)


def passes(k: Kernel, words: Pointer) -> Value:
    """For other kernels: run the program with these words, which hold the numbers."""
    k.function(_fill)(k, words)
    return words[_Header.PASSED] != 0


def _fill(k: Kernel, words: Pointer) -> None:
    words[_Header.PASSED] = 0
    for at in k.range(words[_Header.START], words[_Header.STOP], _INSTRUCTION_WORDS):
        kind, result, left, right = (words[at + field] for field in range(_INSTRUCTION_WORDS))
        a, b = words[left], words[right]
        x, y = a.astype(np.float64), b.astype(np.float64)
        outcomes = {  # the result, and whether it is valid
            "+": (a + b, abs(x + y) < _LARGEST),
            "*": (a * b, abs(x * y) < _LARGEST),
            "max": (maximum(a, b), None),
            "min": (minimum(a, b), None),
            ">=": (a, a >= b),
            "==": (a, a == b),
            "!=": (a, a != b),
            "//": (a, b > 0),
        }
        for name, (value, is_valid) in outcomes.items():
            with k.when(kind == _KINDS.index(name)):
                if is_valid is not None:
                    with k.when(~is_valid):
                        k.leave()
                words[result] = where(a % b < 0, a // b - 1, a // b) if name == "//" else value
    words[_Header.PASSED] = 1
