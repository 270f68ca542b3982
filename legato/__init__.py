"""Legalize, differentiate, run and fine-tune ONNX models.

The names below are imported on first use, so that `legato --help` needs neither onnx nor numba.
"""

import importlib
from typing import TYPE_CHECKING, Any

from legato.errors import LegatoError, LegatoWarning

if TYPE_CHECKING:
    from legato.api import Model, Session, load
    from legato.api.conformance import conform
    from legato.api.engines import probe
    from legato.api.generating import generate
    from legato.api.inspection import inspect
    from legato.api.prediction import predict
    from legato.api.training import evaluate, train
    from legato.autodiff.registry import gradient
    from legato.frontends.pytorch import translation_table
    from legato.lowerings.registry import lowering

__version__ = "0.3.0"

_HOMES = {
    "Model": "api",
    "Session": "api",
    "load": "api",
    "conform": "api.conformance",
    "evaluate": "api.training",
    "generate": "api.generating",
    "inspect": "api.inspection",
    "predict": "api.prediction",
    "probe": "api.engines",
    "train": "api.training",
    "gradient": "autodiff.registry",
    "lowering": "lowerings.registry",
    "translation_table": "frontends.pytorch",
}
__all__ = ["LegatoError", "LegatoWarning", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"legato.{_HOMES[name]}"), name)
    if name == "custom_translation_table":  # named for the argument of `torch.onnx.export`
        return __getattr__("translation_table")()
    if name == "backend":
        return importlib.import_module("legato.backend")
    raise AttributeError(f"module 'legato' has no attribute '{name}'")
