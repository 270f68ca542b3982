"""What a target would refuse of a model, and whether all of that can be rewritten."""

from typing import Any

from legato.errors import UnsupportedError, about
from legato.ir import Module
from legato.legalize.driver import carry_out, plan
from legato.legalize.legalizer import Legalizer
from legato.legalize.report import refused_by_op
from legato.legalize.targets.target_file import find_target


def refusals(module: Module, source: str | None, target: str) -> dict[str, Any]:
    """As `legato inspect --json` prints them. `source` names the model in messages."""
    request = plan(module, find_target(target))
    g = Legalizer(module, request)
    with about(source):
        g.rebuild(module.graph)
    refused = [
        {"op": op, "nodes": [node.origin for node in nodes], "reason": g.rewritten[nodes[0]]}
        for op, nodes in refused_by_op(g).items()
    ]
    obstacle = None
    try:
        with about(source):
            carry_out(module, request)
    except UnsupportedError as error:
        obstacle = str(error)
    return {"target": target, "refused": refused, "obstacle": obstacle}
