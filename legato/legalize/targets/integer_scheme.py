"""How a target computes in integers: the `[quantization]` table of its file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from legato.errors import LegatoError
from legato.ir import DType, traits
from legato.legalize.targets import keys
from legato.legalize.targets.keys import FileKey, key
from legato.messages import require_choice, suggestion

_CODES = ("int8", "uint8", "int16", "uint16")


def _one_of(*choices: str) -> Any:
    def read(given: str) -> str:
        require_choice("setting", given, choices)
        return given

    return key(choices[0], str, read)


def _read_codes(names: list[str]) -> frozenset[DType]:
    for name in names:
        require_choice("dtype", name, _CODES)
    return frozenset(map(np.dtype, names))


def _read_activations(names: list[str]) -> frozenset[DType]:
    found = _read_codes(names)
    if not found or len({dtype.itemsize for dtype in found}) < len(found):
        raise LegatoError("it must name one dtype of 8 bits, one of 16, or one of each")
    return found


def _read_ranges(given: dict[str, Any]) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for name, ends in given.items():
        are_numbers = isinstance(ends, list) and all(type(end) in (int, float) for end in ends)
        if not are_numbers or len(ends) != 2 or not -np.inf < ends[0] <= 0 < ends[1] < np.inf:
            raise LegatoError(f"'{name}' must be a range that holds 0, such as [-1, 1]")
        ranges |= dict.fromkeys(keys.read_allowed([name]), (ends[0], ends[1]))
    return ranges


@dataclass(frozen=True)
class IntegerScheme:
    """The defaults are what onnxruntime runs in integers on a CPU."""

    nodes: str = _one_of("products", "all")  # those that get Q/DQ pairs
    activations: frozenset[DType] = key(_read_codes(["uint8", "uint16"]), list, _read_activations)
    symmetric: frozenset[DType] = key(frozenset(), list, _read_codes)  # with a zero point of 0
    by_channel: frozenset[str] = key(traits.PRODUCTS | traits.RECURRENT, list, keys.read_allowed)
    bias: str = _one_of("int32", "float")
    same_scale: frozenset[str] = key(frozenset(), list, keys.read_allowed)
    fixed_ranges: Mapping[str, tuple[float, float]] = key({}, dict, _read_ranges, by_op=False)
    saturates: bool = key(True, bool)  # whether two products of bytes are added in 16 bits
    float_sums: bool = key(True, bool)  # whether a MatMul of codes may give floats
    falls_back: bool = key(False, bool)  # from "all" to "products", where that errs too much
    wide_products: bool = key(True, bool)  # whether both operands of a MatMul may have 16 bits

    @property
    def covers_all(self) -> bool:
        return self.nodes == "all"

    @property
    def widths(self) -> dict[int, DType]:
        """The dtypes of activations by their bits, the narrowest first."""
        return dict(sorted((8 * dtype.itemsize, dtype) for dtype in self.activations))


def read_settings(given: dict[str, Any]) -> dict[str, Any]:
    known = {each.name: each.metadata[FileKey] for each in fields(IntegerScheme)}
    for name in given:
        if name not in known:
            raise LegatoError(f"there is no key '{name}'{suggestion(name, known)}")
    return {name: known[name].parsed(name, value) for name, value in given.items()}
