"""What Legato can do with each op, as the registries tell."""

from typing import Any, NamedTuple

import onnx

from legato.autodiff.registry import gradient_rule
from legato.ir import dtypes, primitives, schemas, traits
from legato.ir.signatures import signature
from legato.lowerings import registry


class Entry(NamedTuple):
    domain: str
    op: str
    kind: str  # "primitive", "free", "lowered" or "passed on"
    differentiable: bool


def catalog() -> list[Entry]:
    ops = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    ops |= {op for op in registry.lowered_ops() if not op.startswith("legato::")}
    entries = []
    for op in ops:
        (domain, _, name), kind = op.rpartition("::"), _kind(op)
        entries.append(Entry(domain, name, kind, kind != "passed on" and _is_differentiable(op)))
    return sorted(entries)


def _kind(op: str) -> str:
    if op in primitives.NAMES or op in primitives.FREE:
        return "primitive" if op in primitives.NAMES else "free"
    schema: Any = schemas.schema(op)
    has_body = schema and (schema.has_function or schema.has_context_dependent_function)
    return "lowered" if registry.rules_for(op) or has_body else "passed on"


def _is_differentiable(op: str) -> bool:
    if schemas.schema(op) is None:
        return True
    lacks_rule = op in primitives.PRIMITIVES and gradient_rule(op) is None
    if lacks_rule or op == "EyeLike" or op in traits.RANDOM - traits.DROPOUTS:
        return False
    # A sequence or an optional allows no dtype of its own, and may hold floats.
    return all(
        any(not formal.allowed or formal.allowed & dtypes.FLOATS for formal in formals)
        for formals in signature(op)
    )
