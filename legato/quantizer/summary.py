"""What quantizing has saved and what it has lost."""

from dataclasses import dataclass, field
from typing import Any

from legato.columns import table
from legato.messages import file_size, some
from legato.quantizer.blame import LayerError

_SHOWN, _EXPLAINED = 5, 0.8  # the most layers that are printed, and the share that is enough


@dataclass
class Quantization:
    bytes_before: int  # of the stored arrays
    bytes_after: int
    quantized: int  # the number of layers
    calibrated_on: int  # the number of samples
    measured_on: int = 0
    errors: dict[str, float] = field(default_factory=dict)  # relative, by output
    layers: list[LayerError] = field(default_factory=list)  # in the order of the graph
    kept: list[str] = field(default_factory=list)  # the layers that `max_error` left in float
    time_ratio: float | None = None  # over the float model's, on onnxruntime
    notes: list[str] = field(default_factory=list)

    @property
    def error(self) -> float | None:
        """Of the worst output. None if there were no samples."""
        return max(self.errors.values(), default=None)

    def worst_layers(self) -> list[LayerError]:
        """The few that cause most of the error."""
        worst: list[LayerError] = []
        for layer in sorted(self.layers, key=lambda layer: -layer.share)[:_SHOWN]:
            if layer.share and sum(each.share for each in worst) < _EXPLAINED:
                worst.append(layer)
        return worst

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"error": self.error, "layers": [x._asdict() for x in self.layers]}

    def headlines(self) -> list[str]:
        sizes = f"{file_size(self.bytes_before)} -> {file_size(self.bytes_after)}"
        lines = [f"weights: {sizes}; layers quantized: {self.quantized}"]
        if self.calibrated_on:
            lines.append(f"samples: {self.calibrated_on:,} to calibrate on")
        if self.errors:
            worst = sorted(self.errors.items(), key=lambda item: -item[1])
            errors = some([f"{error:.3g} in '{name}'" for name, error in worst])
            lines.append(f"relative error: {errors}; samples measured: {self.measured_on:,}")
        if self.kept:
            lines.append(f"left in float for --max-error: {some(self.kept, 8)}")
        if self.time_ratio is not None:
            verdict = "" if self.time_ratio < 0.95 else "; it is smaller, but not faster"
            lines.append(
                f"time on onnxruntime here: {self.time_ratio:.2f} of the float model's{verdict}"
            )
        return lines + self.notes

    def __str__(self) -> str:
        rows = [(x.label, x.op, f"{x.error:.3g}", f"{x.share:.0%}") for x in self.worst_layers()]
        layers = [table(("layer", "op", "error alone", "share"), rows)] if rows else []
        return "\n".join(self.headlines() + layers)
