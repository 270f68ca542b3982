"""A user's rule that was registered without the domain of the op that it is meant for."""

from collections.abc import Callable

from legato.errors import RuleError
from legato.ir import Module, Node, schemas
from legato.lowerings import functions, registry


def require_domain(module: Module, node: Node, kind: str, is_users: Callable[[str], bool]) -> None:
    """Raises if the user has a rule of this kind for the node's bare name, which serves nothing."""
    bare = node.op_type
    if node.domain in ("", "legato") or not is_users(bare) or is_users(node.op):
        return
    built_in = any(registry.is_built_in(rule.function) for rule in registry.rules_for(node.op))
    if built_in and schemas.schema(bare):  # such an op is rewritten into its standard namesake
        return
    present = {each.op for each in module.graph.walk()}
    if bare not in present.union(*map(functions.ops_within, module.functions.values())):
        raise RuleError(
            f"your {kind} of {bare} has no domain, so it does not apply to {node.op}; "
            f'write @legato.{kind}("{bare}", domain="{node.domain}")'
        )
