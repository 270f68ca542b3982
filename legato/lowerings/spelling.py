"""Matching the names that users type with the ones that exist."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from legato.errors import LegatoError
from legato.frontends.reader import qualified
from legato.ir import dtypes
from legato.lowerings import registry
from legato.messages import suggestion

_DTYPES: dict[str, dtypes.DType] = {"string": np.dtype(object)}
_DTYPES |= {dtype.name: dtype for dtype in dtypes.ORDINARY}
_DTYPES |= {"half": dtypes.FLOAT16, "float": dtypes.FLOAT32, "double": dtypes.FLOAT64}
_CODES = set(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}
# With those in which weights are only stored, such as int4.
EVERY_DTYPE = {dtype.name: dtype for dtype in map(dtypes.from_onnx, _CODES)} | _DTYPES


def find_dtype(given: Any, among: Mapping[str, dtypes.DType] = _DTYPES) -> dtypes.DType:
    name = np.dtype(given).name if isinstance(given, type) else str(given)
    if name.lower() not in among:
        raise LegatoError(f"there is no dtype '{name}'{suggestion(name, sorted(among))}")
    return among[name.lower()]


def known_ops() -> set[str]:
    defined = {qualified(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    return defined | {op for op in registry.lowered_ops() if not op.startswith("legato::")}


def find_ops(names: Iterable[str], among: Iterable[str]) -> frozenset[str]:
    """The ops that the names mean, in any letter case. A bare name means it in every domain."""
    meanings: dict[str, set[str]] = {}
    for op in sorted(among):
        for spelling in (op, op.rpartition("::")[2]):
            meanings.setdefault(spelling, set()).add(op)
    found: set[str] = set()
    for name in names:
        alike = [spelling for spelling in meanings if spelling.lower() == name.lower()]
        if not alike and "::" not in name:
            raise LegatoError(f"there is no op '{name}'{suggestion(name, meanings)}")
        found.update(*(meanings[s] for s in ([name] if name in alike else alike)))
        found.update(() if alike else [name])
    return frozenset(found)
