"""The options of `quantize`, with their defaults. Each field is a keyword and a flag."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from numpy.typing import DTypeLike

from legato.errors import LegatoError
from legato.messages import Names, require_choice
from legato.training.options import DataOptions

WEIGHTS = ("int8", "int4")
BLOCK_SIZE, BLOCK_SIZES = 32, (16, 32, 64, 128, 256)  # those that MatMulNBits takes
ACTIVATIONS = ("int8", "int16", "float")
COLLAPSE = 0.5  # a relative error above which the result is refused


@dataclass(frozen=True)
class QuantizeOptions(DataOptions):
    weights: str = "int8"
    block_size: int | None = None
    activations: str | None = None
    target: str | os.PathLike[str] = "onnxruntime"
    dims: Mapping[str, int] | None = None
    keep: Names = None
    max_error: float | None = None
    report: str | os.PathLike[str] | None = None
    retype: Mapping[str, DTypeLike] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("--weights", self.weights, WEIGHTS)
        require_choice("--activations", self.activations, ACTIVATIONS)
        if self.weights == "int4" and self.activations not in (None, "float"):
            raise LegatoError("with --weights int4, activations stay float")
        if self.block_size is not None and self.weights != "int4":
            raise LegatoError("--block-size needs --weights int4")
        if self.block_size not in (None, *BLOCK_SIZES):
            sizes = ", ".join(map(str, BLOCK_SIZES))
            raise LegatoError(f"--block-size must be one of {sizes}, not {self.block_size}")
        if self.max_error is not None and not 0 < self.max_error <= COLLAPSE:
            raise LegatoError(
                f"--max-error must be above 0 and at most {COLLAPSE}, not {self.max_error}"
            )
        if self.report is not None and not os.fspath(self.report).lower().endswith(".html"):
            raise LegatoError(f"--report must end in .html, and '{self.report}' does not")
