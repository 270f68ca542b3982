"""What a run has done so far."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from legato.errors import LegatoError
from legato.frontends.atomic import atomic_write, require_writable
from legato.training.dry_run import DryRun


@dataclass(frozen=True)
class Epoch:
    epoch: int  # counted from 1
    steps: int  # since the start of the run
    loss: float  # the mean over its steps, each weighted by its samples or tokens
    validation_loss: float | None = None
    validation_accuracy: float | None = None


@dataclass
class History:
    objective: str
    losses: list[float] = field(default_factory=list)  # of each step, before its update
    epochs: list[Epoch] = field(default_factory=list)
    # What each loss of the present epoch is the mean over, such as samples or tokens.
    counts: list[float] = field(default_factory=list, compare=False, repr=False)
    plan: DryRun | None = field(default=None, compare=False, repr=False)

    def to_json(self) -> dict[str, Any]:
        epochs = list(map(dataclasses.asdict, self.epochs))
        return {"objective": self.objective, "losses": list(self.losses), "epochs": epochs}

    def end_epoch(self, validation_loss: float | None, accuracy: float | None) -> None:
        losses = self.losses[-len(self.counts) :]
        loss = float(np.average(losses, weights=self.counts if any(self.counts) else None))
        self.epochs.append(Epoch(len(self.epochs) + 1, self.steps, loss, validation_loss, accuracy))
        self.counts.clear()

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def best(self) -> Epoch | None:
        """The first epoch with the lowest validation loss."""
        scored = [e for e in self.epochs if e.validation_loss is not None]
        scored = [e for e in scored if not math.isnan(e.validation_loss or 0)]
        return min(scored, key=lambda epoch: epoch.validation_loss or 0, default=None)

    def plot(self, path: Path | str) -> None:
        """Draw the curves. The format follows the extension."""
        path = Path(path)
        figure = blank_figure(path)
        ends = [e.steps for e in self.epochs]
        accuracies = [e.validation_accuracy for e in self.epochs]
        panels = figure.subplots(1, 1 if None in accuracies else 2, squeeze=False)[0]
        panels[0].plot(range(1, len(self.losses) + 1), self.losses, alpha=0.35, label="each step")
        panels[0].plot(ends, [e.loss for e in self.epochs], ".-", color="C0", label="epoch mean")
        if None not in (held_out := [e.validation_loss for e in self.epochs]):
            panels[0].plot(ends, held_out, ".-", color="C1", label="validation")
        panels[0].set(xlabel="step", ylabel="loss")
        panels[0].legend()
        for panel in panels[1:]:
            panel.plot(ends, accuracies, ".-", color="C1")
            panel.set(xlabel="step", ylabel="validation accuracy")
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def blank_figure(path: Path) -> Any:
    """An empty figure. It raises if matplotlib is missing, or cannot write to `path`."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise LegatoError("a plot needs matplotlib: pip install matplotlib") from None
    figure = Figure((9, 3.6), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise LegatoError(f"cannot plot to {path}; end its name in .png, .svg or .pdf")
    require_writable(path)
    return figure
