"""`legato convert`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from legato.cli import feeds, options
from legato.cli.check import check_flag, checked, with_report
from legato.cli.codes import with_scales
from legato.cli.output import Result
from legato.errors import LegatoWarning
from legato.messages import some

if TYPE_CHECKING:
    from legato import Model

_QUANTIZED = 0.1  # the error of a quantized model, at most, as a share of the largest value


@options.command(example="legato convert model.onnx -o out.onnx --opset 13 --dim batch=1")
@options.model
@options.out(help="The file to write: .onnx, .tflite, .json, .textproto or .onnxtxt.")
@options.opset
@options.dims
@click.option(
    "--free", multiple=True, metavar="INPUT:AXIS[=NAME]",
    help="Make a fixed batch or sequence axis symbolic. May be repeated.",
)  # fmt: skip
@options.name_list("--outputs", "NAME,...", "Cut the graph at these tensors.")
@click.option(
    "--dtype", type=click.Choice(["float16", "bfloat16", "float32", "float64"]),
    help="Compute and store in this type.",
)  # fmt: skip
@click.option("--io-dtype", is_flag=True, help="Give that type to the inputs and outputs too.")
@click.option("--simplify", is_flag=True, help="Fold constants, share nodes and remove dead ones.")
@feeds.inputs
@options.name_list("--keep", "GLOB,...", "With --dtype: ops or nodes that stay in float32.")
@options.name_list("--start", "NAME,...", "Make these tensors inputs, and drop what made them.")
@options.pairs("--rename", "rename", "OLD=NEW", "Rename an input or an output.")
@options.pairs("--retype", "retype", "NAME=DTYPE", "Give an input or an output another type.")
@click.option(
    "--codes/--no-codes", default=None,
    help="With --retype: a quantized model takes or gives its codes.  [default: for .tflite]",
)  # fmt: skip
@options.name_list(
    "--channels-last", "NAME,...", "Move these inputs' or outputs' axis 1 to the end."
)
@options.pairs(
    "--normalize", "normalize", "NAME=MEAN/STD",
    "Compute (x - mean) / std first. Each is one number, or one for each channel.",
)  # fmt: skip
@click.option(
    "--cache-length", type=click.IntRange(1), metavar="N",
    help="Give a decoder's cache and mask this fixed length.",
)  # fmt: skip
@click.option("--fuse", is_flag=True, help="Fold into Conv and Gemm, and raise norms and Gelu.")
@click.option("--dequantize", is_flag=True, help="Use floats in place of every quantized form.")
@options.name_list("--vmap", "INPUT,...", "Give these inputs and every output a new first axis.")
@click.option("--inference", is_flag=True, help="Switch off dropout and batch statistics.")
@click.option(
    "--weights", type=click.Path(exists=True, path_type=Path), metavar="STATE.npz",
    help="Put in what a step of `legato grad` has learned.",
)  # fmt: skip
@check_flag
def convert(
    model: Path, out: Path, check: bool, inputs: Sequence[str], weights: Path | None, **how: Any
) -> Result:
    """Change opset, format, dimensions, inputs, outputs or dtype."""
    import legato
    from legato.frontends.files import is_litert, require_savable
    from legato.inputs.feeding import read_inputs

    if inputs and not (check or how["dtype"]):
        raise click.UsageError("--input is for --dtype and --check.", click.get_current_context())
    if how["codes"] is None:
        how["codes"] = is_litert(out) and bool(how["retype"])
    source = legato.load(model)
    require_savable(out, model)
    source = source.convert(weights=weights) if weights else source
    cut = source.convert(start=how["start"], outputs=how["outputs"]) if how["start"] else source
    samples = read_inputs(cut.module.graph, inputs) if inputs else None
    result = source.convert(**how, inputs=samples)
    file = result.save_with_report(out)
    opsets = source.module.opset, result.module.opset
    nodes = source.module.graph.count_nodes(), result.module.graph.count_nodes()
    keys = ("nodes_before", "nodes_after", "opset_before", "opset_after", "output", "kept")
    lines = ["{} -> {} nodes, opset {} -> {}".format(*nodes, *opsets)]
    lines += ["kept in float32:"] if result.kept else []
    lines += [f"  {some(names)}: {reason}" for reason, names in result.kept.items()]
    data = dict(zip(keys, (*nodes, *opsets, out, result.kept)))
    data |= file.as_json() if file else {}
    done = Result(data, "\n".join([*lines, f"wrote {out}: {file}" if file else f"wrote {out}"]))
    done = with_scales(done, result) if how["codes"] else done
    return _checked(done, out, source, cut, result, samples, how) if check else done


def _checked(
    done: Result, out: Path, source: Model, cut: Model, result: Model, given: Any, how: Any
) -> Result:
    """The source gets the same border, in its plainest form, to be compared."""
    from legato.api.conformance import check_fixed_cache
    from legato.convert.normalizing import Normalization
    from legato.convert.samples import Samples

    rename, has_cache = how["rename"], how["cache_length"] is not None
    plain = {k: replace(Normalization.of(k, x), folds=False) for k, x in how["normalize"].items()}
    samples = Samples(cut.module.graph, given or {}, rename, how["channels_last"] or (), plain)
    if how["vmap"]:  # the steps around it have checks of their own
        others: dict[str, Any] = {"vmap": None, "dtype": None, "io_dtype": False, "keep": None}
        names = [rename.get(name, name) for name in how["vmap"]]
        inputs = given and samples.for_result(result.module.graph, rename)
        unmapped = source.convert(**how | others)
        return checked(done, out, unmapped, inputs=inputs, vmap=names, saved=result)
    cut = cut.convert(inference=True) if how["inference"] else cut
    border = {key: how[key] for key in ("rename", "retype", "codes", "channels_last")}
    border["normalize"] = plain
    if has_cache:  # the old names tell what a decoder's inputs are
        border["rename"] = {}
    if any(border.values()) or has_cache or how["outputs"]:
        with warnings.catch_warnings(action="ignore", category=LegatoWarning):  # given already
            cut = cut.convert(outputs=how["outputs"], **border)
        inputs = given and samples.for_result(cut.module.graph, border["rename"])
    else:
        inputs = given
    rtol = _QUANTIZED if how["dequantize"] else None
    if has_cache:
        return with_report(done, check_fixed_cache(out, cut, rename, inputs, rtol, result))
    return checked(done, out, cut, inputs=inputs, rtol=rtol, saved=result)
