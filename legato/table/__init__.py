"""The sample table: each family has `ROWS`, which the tests check and `probe` tries on engines."""

import importlib
import pkgutil

ROWS = [
    row
    for module in pkgutil.iter_modules(__path__)
    for row in getattr(importlib.import_module(f"{__name__}.{module.name}"), "ROWS", [])
]
