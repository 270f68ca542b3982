"""Every figure of docs/performance.md, as Markdown, and its plot. Needs the `bench` extra.

    python benchmarks/all.py [PLOT.png]

It takes about half an hour, and nothing else should run meanwhile.
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import speed
from speed import Comparison

HERE = Path(__file__).parent
SCRIPTS = (
    "serving.py", "steps.py", "single_ops.py", "startup.py", "legalize.py", "gradients.py",
    "transforms.py", "finetune.py",
)  # fmt: skip


def script(name: str) -> None:
    subprocess.run([sys.executable, HERE / name], check=name == "models.py")


def plot(panels: dict[str, Sequence[Comparison]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels)), panels.items()):
        bars = axes.barh([row.label for row in rows], [row.ratio for row in rows], color="#3b7ea1")
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=title, xlabel="Legato's time over the peer's (lower is better)")
        axes.set_xlim(0, max(1.1, *(row.ratio + 0.15 for row in rows)))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    script("models.py")
    panels = {
        "Inference, against onnxruntime": speed.report("infer"),
        "Forward and backward, against PyTorch": speed.report("train"),
    }
    plot(panels, sys.argv[1] if len(sys.argv) > 1 else "performance.png")
    speed.report("mixed")
    speed.report("threads")
    for name in SCRIPTS:
        sys.stdout.flush()
        script(name)
