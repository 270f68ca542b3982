"""`legato inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from legato.cli import options
from legato.cli.output import Result, printable, table
from legato.errors import UnsupportedError, about

if TYPE_CHECKING:
    from legato import Model


@options.command(example="legato inspect model.onnx --target primitives --dim batch=8")
@options.model
@options.target(None)
@options.dims
@click.option("--graph", is_flag=True, help="List the nodes too.")
def inspect(model: Path, target: str | None, dims: dict[str, int], graph: bool) -> Result:
    """Show the signature, ops, FLOPs and what a target would refuse."""
    import legato
    from legato.inspection.listing import listing

    source = legato.load(model)
    with about(source.source):
        data = _facts(source, dims)
    parts = [
        f"{model}: {_summary(data)}",
        table(("", "name", "type"), _signature_rows(data)),
        table(("op", "nodes"), data["ops"].items()),
    ]
    if target is not None:
        data |= _refusals(source, target)
        parts.append(_refusals_text(data))
    if graph:
        data["graph"] = listing(source.module)
        parts.append("\n".join(map(printable, data["graph"])))
    return Result(data, "\n\n".join(parts))


def _facts(source: Model, dims: dict[str, int]) -> dict[str, Any]:
    from legato.frontends.files import weight_bytes
    from legato.frontends.reader import declared_type
    from legato.inspection import overview

    module, graph = source.module, source.module.graph
    cost = overview.count_flops(module, dims)
    inputs = [(x, overview.type_of(x, x.declared), x.default is not None) for x in graph.inputs]
    outputs = [(y.name, y.declared) for y in graph.outputs if y.declared is not None]
    return {
        "model": source.source,
        "opsets": {domain or "ai.onnx": version for domain, version in module.opsets.items()},
        "ir_version": module.header.ir_version,
        "producer": f"{module.header.producer_name} {module.header.producer_version}".strip(),
        "inputs": [{"name": x.name, "type": kind, "has_default": has} for x, kind, has in inputs],
        "outputs": [{"name": k, "type": overview.type_of(declared_type(y), y)} for k, y in outputs],
        "nodes": graph.count_nodes(),
        "ops": overview.count_ops(graph),
        "parameters": overview.count_parameters(graph),
        "weight_bytes": weight_bytes(graph),
        "flops": cost and cost.flops,
        "flops_at": cost and cost.sizes,
        "flops_are_whole": bool(cost and cost.is_whole),
    }


def _summary(data: dict[str, Any]) -> str:
    from legato.inputs.sizes import show_sizes

    opsets = ", ".join(f"{domain} {version}" for domain, version in data["opsets"].items())
    producer = f"; from {data['producer']}" * bool(data["producer"])
    cost = "its FLOPs are not known, as its shapes are not"
    if data["flops"] is not None:
        sizes = f" at {show_sizes(data['flops_at'])}" * bool(data["flops_at"])
        cost = f"{'at least ' * (not data['flops_are_whole'])}{_scaled(data['flops'])}FLOP{sizes}"
    weights = f"{data['parameters']:,} parameters in {_scaled(data['weight_bytes'])}B"
    return (
        f"{opsets}; IR {data['ir_version']}{producer}\n{data['nodes']:,} nodes; {weights}; {cost}"
    )


def _scaled(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}"


def _signature_rows(data: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Old files list every weight among the inputs, so many defaults are only counted."""
    rows = [("input", x["name"], x["type"]) for x in data["inputs"] if not x["has_default"]]
    optional = [("optional", x["name"], x["type"]) for x in data["inputs"] if x["has_default"]]
    rows += optional if len(optional) <= 8 else [("optional", f"{len(optional)} with defaults", "")]
    return rows + [("output", y["name"], y["type"]) for y in data["outputs"]]


def _refusals(source: Model, target: str) -> dict[str, Any]:
    from legato.legalize.driver import plan
    from legato.legalize.legalizer import Legalizer
    from legato.legalize.targets.target_file import find_target

    g = Legalizer(source.module, plan(source.module, find_target(target)))
    with about(source.source):
        g.rebuild(source.module.graph)
    refused: dict[str, dict[str, Any]] = {}
    for node, reason in g.rewritten.items():
        entry = refused.setdefault(node.op, {"op": node.op, "nodes": [], "reason": reason})
        entry["nodes"].append(node.origin)
    obstacle = None
    try:
        source.legalize(target)
    except UnsupportedError as error:
        obstacle = str(error)
    return {"target": target, "refused": list(refused.values()), "obstacle": obstacle}


def _refusals_text(data: dict[str, Any]) -> str:
    rows = [(entry["op"], len(entry["nodes"]), entry["reason"]) for entry in data["refused"]]
    if not rows and not data["obstacle"]:
        return f"target '{data['target']}' refuses nothing"
    listed = table((f"refused by '{data['target']}'", "nodes", "because"), rows)
    return f"{listed}\n{data['obstacle'] or '`legato legalize` can rewrite them all'}"
