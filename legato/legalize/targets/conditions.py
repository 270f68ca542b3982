"""Conditions on a node, and their spelling in a target file. docs/targets.md lists them.

Each kind is named for what it is about, and its value is its spelling.
"""

import re
from enum import StrEnum
from typing import NamedTuple


class OfOperand(StrEnum):
    DTYPE = "dtype="
    FLOAT = "float"
    INTEGER = "integer"
    RANK = "rank="
    RANK_ABOVE = "rank>"
    RANK_BELOW = "rank<"
    STATIC = "static"
    SYMBOLIC = "symbolic"
    SYMBOLIC_CHANNELS = "symbolic-channels"
    SYMBOLIC_LAST = "symbolic-last"
    SINGLE = "single"
    EMPTY = "empty"
    SQUARE = "square"
    BROADCAST = "broadcast"
    GIVEN = "given"
    ABSENT = "absent"
    CONSTANT = "constant"
    COMPUTED = "computed"
    FROM = "from="
    DERIVED = "derived"
    FED = "fed"
    INTRICATE = "intricate"
    NEGATIVE = "negative"
    NONZERO = "nonzero"
    EXTREME = "extreme"


class OfAttribute(StrEnum):
    EQUAL = "="
    ABOVE = ">"
    BELOW = "<"
    SET = ":set"
    ABSENT = ":absent"
    UNEVEN = ":uneven"
    ASYMMETRIC = ":asymmetric"
    FIRST = ":first"
    INNER = ":inner"
    LAST = ":last"


class OfNode(StrEnum):
    INPUTS_ABOVE = "inputs>"
    OUTPUTS_ABOVE = "outputs>"
    SINCE = "since="  # the opset that brought this version of its op
    ANY_SYMBOLIC = "any-symbolic"
    ALL_CONSTANT = "all-constant"
    REPEATED_INPUT = "repeated-input"
    MIXED_FLOATS = "mixed-floats"
    PECULIARITY = ""  # of one op, which the condition's value names


class Condition(NamedTuple):
    kind: OfOperand | OfAttribute | OfNode
    subject: str = ""  # an attribute, or an operand other than the first input
    value: int | str = ""

    def __str__(self) -> str:
        dot = "." if self.subject and isinstance(self.kind, OfOperand) else ""
        return f"{self.subject}{dot}{self.kind}{self.value}"


Form = frozenset[Condition]  # all of which hold

_PARTS = re.compile(r"(?:(\w+)\.)?([\w-]+)(:\w+$|[<=>](?=.)|$)(.*)")
_KINDS = {str(kind): kind for kind in (*OfOperand, *OfNode)}
_COUNTS = {OfOperand.RANK, OfNode.SINCE, *(kind for kind in _KINDS if kind.endswith(("<", ">")))}
_RELATIONS = {str(kind): kind for kind in OfAttribute}


def literal(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def parse_condition(text: str) -> Condition:
    """Text that spells no other condition is taken for the name of a peculiarity."""
    if parts := _PARTS.fullmatch(text):
        operand, word, relation, rest = parts.groups("")
        kind, value = _KINDS.get(word + relation), literal(rest)
        if kind in _COUNTS and not isinstance(value, int):
            kind = None
        if kind == OfOperand.DTYPE and isinstance(value, int) and not operand:
            kind = None  # it is an attribute, such as EyeLike's
        if isinstance(kind, OfOperand) or (kind and not operand):
            return Condition(kind, operand, value)
        if relation in _RELATIONS and not operand:
            return Condition(_RELATIONS[relation], word, value)
    return Condition(OfNode.PECULIARITY, value=text)


def parse_form(text: str) -> Form:
    return frozenset(map(parse_condition, text.split()))


def spelled(form: Form) -> str:
    return " ".join(sorted(map(str, form)))
