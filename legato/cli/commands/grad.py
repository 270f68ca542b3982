"""`legato grad`."""

from pathlib import Path
from typing import Any

import click

from legato.autodiff.options import MODES, StepOptions
from legato.cli import options
from legato.cli.check import check_flag, checked
from legato.cli.output import Result
from legato.cli.step_flags import step_flags
from legato.messages import some


@options.command(
    example="legato grad model.onnx -o step.onnx --loss cross-entropy --optimizer adamw"
)
@options.model
@options.out()
@step_flags(optimizer=None)
@click.option("--lora", type=int, metavar="RANK", help="Train low-rank updates of linear layers.")
@click.option("--lora-alpha", type=float, metavar="X", help="[default: the rank]")
@click.option("--training", is_flag=True, help="Put dropout and batch norm in training mode.")
@click.option(
    "--mode", type=click.Choice(MODES), default="reverse", show_default=True,
    help="Gradients, tangents, or whole Jacobians.",
)  # fmt: skip
@click.option("--per-sample", is_flag=True, help="With a --loss: each sample's own gradient.")
@click.option("--suffix", default="_grad", show_default=True, help="Ends the gradients' names.")
@options.target("onnx")
@options.opset
@options.dims
@check_flag
def grad(
    model: Path,
    out: Path,
    target: str,
    opset: int | None,
    dims: dict[str, int],
    check: bool,
    lora: int | None,
    lora_alpha: float | None,
    **flags: Any,
) -> Result:
    """Write the backward graph, or a whole training step."""
    import legato
    from legato.autodiff.weights.inventory import by_reason
    from legato.frontends.files import require_savable

    asked, source = StepOptions(**flags), legato.load(model)
    require_savable(out, model)
    source = source.convert(dims=dims) if dims else source
    written, step = source.grad_with_step(asked, target, opset, lora, lora_alpha)
    file = written.save_with_report(out)

    before, after = source.module.graph, written.module.graph
    data: dict[str, Any] = {
        "output": out,
        "wrt": list(step.variables),
        "frozen": step.frozen,
        "of": step.of,
        "new_inputs": [x.name for x in after.inputs[len(before.inputs) :]],
        "new_outputs": [y.name for y in after.outputs[len(before.outputs) :]],
        "nodes": len(after.nodes),
        "opset": written.module.opset,
    }
    data |= file.as_json() if file else {}
    lines = [
        f"differentiated {some(step.of)} by {step.summary()}",
        *([f"frozen: {by_reason(step.frozen)}"] if step.frozen else []),
        f"new inputs: {some(data['new_inputs']) or 'none'}",
        f"new outputs: {some(data['new_outputs'])}",
        f"wrote {out}: {file or f'{len(after.nodes)} nodes at opset {written.module.opset}'}",
    ]
    done = Result(data, "\n".join(lines))
    return checked(done, out, step, saved=written) if check else done
