"""Parameters that were equal when they were exported are separate weights."""

from legato.editing.restoring.aliases import without_aliases
from legato.editing.restoring.calls import as_called
from legato.ir import Module


def separated(module: Module) -> Module:
    """With an array for each. It is the module itself if there is nothing to do."""
    return without_aliases(as_called(module))


def originals(source: Module, result: Module) -> dict[str, str]:
    """For each array that separating has added, the name of the one that stood for it."""
    if result is source:
        return {}
    before = {x: x.stored for x in source.graph.tensors() if x.stored is not None}
    names = {array.ctypes.data: str(x.name) for x, array in before.items()}
    added = (x for x in result.graph.initializers if x not in before)  # as views of those
    pairs = ((str(x.name), names.get(x.numpy().ctypes.data)) for x in added)
    return {name: original for name, original in pairs if original is not None}
