"""What a target would refuse of a model, and whether all of that can be rewritten."""

from typing import Any

from legato.errors import UnsupportedError, about
from legato.ir import Module
from legato.legalize.driver import carry_out, plan
from legato.legalize.legalizer import Legalizer
from legato.legalize.targets.target_file import find_target


def refusals(module: Module, source: str | None, target: str) -> dict[str, Any]:
    """As `legato inspect --json` prints them. `source` names the model in messages."""
    job = plan(module, find_target(target))
    g = Legalizer(module, job)
    with about(source):
        g.rebuild(module.graph)
    refused: dict[str, dict[str, Any]] = {}
    for node, reason in g.rewritten.items():
        entry = refused.setdefault(node.op, {"op": node.op, "nodes": [], "reason": reason})
        entry["nodes"].append(node.origin)
    obstacle = None
    try:
        with about(source):
            carry_out(module, job)
    except UnsupportedError as error:
        obstacle = str(error)
    return {"target": target, "refused": list(refused.values()), "obstacle": obstacle}
