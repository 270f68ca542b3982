"""What the arrays that go into a model or come out of it hold."""

from typing import Any

import numpy as np

from legato.ir import Arrays


def signature(arrays: Arrays) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in arrays.items()]


def value_range(array: np.ndarray) -> dict[str, Any]:
    if array.dtype == object:
        return {"min": None, "max": None, "nan": 0}
    numbers = array[~np.isnan(array)]
    low, high = (numbers.min().item(), numbers.max().item()) if numbers.size else (None, None)
    return {"min": low, "max": high, "nan": array.size - numbers.size}
