"""`legato quantize`."""

from pathlib import Path
from typing import Any

import click

from legato.cli import options
from legato.cli.codes import with_scales
from legato.cli.data_flags import text_flags
from legato.cli.output import Result
from legato.quantizer.options import ACTIVATIONS, BLOCK_SIZE, WEIGHTS, QuantizeOptions


@options.command(example="legato quantize model.onnx -o small.onnx --data samples.npz")
@options.model
@options.out()
@click.option(
    "--data", type=options.FILE,
    help="Samples to calibrate on: what `predict` takes. Without them, only weights are quantized.",
)  # fmt: skip
@click.option(
    "--validate", type=options.FILE,
    help="Samples to measure the error on.  [default: an eighth of --data, set aside]",
)  # fmt: skip
@click.option(
    "--weights", type=click.Choice(WEIGHTS), default=QuantizeOptions.weights, show_default=True,
    help="How weights are stored.",
)  # fmt: skip
@click.option(
    "--block-size", type=int, metavar="N",
    help=f"How many int4 weights share a scale.  [default: {BLOCK_SIZE}]",
)  # fmt: skip
@click.option(
    "--activations", type=click.Choice(ACTIVATIONS),
    help="What products read.  [default: with --data, int8, or what the target needs]",
)  # fmt: skip
@options.target(None, f"{QuantizeOptions.target}, or litert for a .tflite file")
@options.dims
@options.pairs("--retype", "retype", "NAME=DTYPE", "An input or an output is codes of this type.")
@options.name_list("--keep", "GLOB,...", "Ops or nodes that stay in float.")
@click.option(
    "--max-error", type=float, metavar="X",
    help="Leave the worst layers in float, until the outputs' relative error is at most X.",
)  # fmt: skip
@click.option(
    "--report", type=options.FILE, metavar="FILE.html",
    help="Write each layer's share of the error, as a plot and a table.",
)  # fmt: skip
@text_flags
def quantize(model: Path, out: Path, **flags: Any) -> Result:
    """Store and compute in fewer bits, and measure what is lost."""
    import legato
    from legato.cli.progress import Display
    from legato.frontends.files import is_litert, require_savable

    if flags["target"] is None:
        flags["target"] = "litert" if is_litert(out) else QuantizeOptions.target
    source = legato.load(model)
    require_savable(out, model)
    with Display() as shown:
        result = source.quantize(**flags, progress=shown)
    file = result.save_with_report(out)
    summary = result.quantization
    assert summary is not None
    data = {"output": out} | (file.as_json() if file else {})
    done = Result(data, f"wrote {out}: {file}" if file else f"wrote {out}")
    done = with_scales(done, result) if flags["retype"] else done
    return Result(summary.as_json() | done.data, f"{summary}\n{done.text}")
