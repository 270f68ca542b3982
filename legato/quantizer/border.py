"""`quantize --retype`: inputs and outputs that are codes."""

from collections.abc import Mapping
from dataclasses import replace

from numpy.typing import DTypeLike

from legato.convert.border import require_names
from legato.convert.codes import CODE_DTYPES, border_grids
from legato.convert.driver import Conversion, convert
from legato.errors import LegatoError, UnsupportedError
from legato.ir import DType, Graph, Module
from legato.lowerings.spelling import find_dtype


def wanted_codes(
    source: Graph, given: Mapping[str, DTypeLike], widths: list[int]
) -> dict[str, DType]:
    """It fails before the work, where it can. `widths` are those of the activations."""
    ends = [str(x.name) for x in source.inputs] + [str(y.name) for y in source.outputs]
    require_names(given, ends, "input or output")
    wanted = {name: find_dtype(dtype) for name, dtype in given.items()}
    if wanted and not widths:
        raise LegatoError("--retype needs activations in integers, and so --data")
    for name, dtype in wanted.items():
        if dtype not in CODE_DTYPES or 8 * dtype.itemsize not in widths:
            choices = " or ".join(f"{sign}int{bits}" for bits in widths for sign in ("", "u"))
            raise LegatoError(f"'{name}' can be codes of {choices}, and not of {dtype}")
    return wanted


def with_codes(module: Module, wanted: Mapping[str, DType]) -> Module:
    if not wanted:
        return module
    grids = border_grids(module.graph, wanted)
    for name in (name for name in wanted if name not in grids):
        raise UnsupportedError(
            f"'{name}' cannot be codes, since the result does not round it to "
            f"{8 * wanted[name].itemsize} bits\n  It must be a float32 next to a quantized node. "
            "For a Cast, use `legato convert --retype` before this command"
        )
    result = convert(module, Conversion(retype=wanted, codes=True))[0]
    return replace(result, weight_files=module.weight_files)
