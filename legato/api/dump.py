"""Writes what the runtime makes of a model: its plans and the generated code."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from legato.frontends.atomic import atomic_write
from legato.inspection.listing import graph_lines, listing
from legato.ir import Graph, Module, Node
from legato.runtime.codegen import Compiled
from legato.runtime.planning.loops import LoopTask
from legato.runtime.planning.plan import Plan
from legato.runtime.program import Program


def dump(module: Module, feeds: Mapping[str, Any], threads: int | None, folder: Path) -> None:
    """A model whose shapes depend on data has several plans, numbered in the order they ran."""
    plans: list[tuple[Sequence[Node], Plan]] = []
    program = Program(module, threads)
    program.resources.on_plan = lambda nodes, plan: plans.append((nodes, plan))
    program.run(feeds)

    def write(name: str, lines: Iterable[str]) -> None:
        with atomic_write(folder / name) as file:
            file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))

    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    write("0-source.txt", listing(module))
    kernels: dict[Compiled, str] = {}
    for number, (nodes, plan) in enumerate(plans, 1):
        write(f"{number}a-specialized.txt", _specialized(nodes))
        write(f"{number}b-steps.txt", _steps(plan, kernels))
    for kernel, name in kernels.items():
        write(f"kernels/{name}.ll", [kernel.ir()])
        write(f"kernels/{name}.s", [kernel.assembly()])


def _specialized(nodes: Sequence[Node]) -> Iterator[str]:
    numbers = itertools.count()
    for tensor in (x for node in nodes for x in (*node.reads(), *node.results())):
        tensor.name = tensor.name or f"%{next(numbers)}"
    return graph_lines(Graph([], [], list(nodes)), {})


def _steps(plan: Plan, kernels: dict[Compiled, str]) -> Iterator[str]:
    yield f"arena: {plan.layout.size:,} bytes"
    for number, step in enumerate(plan.steps):
        tiles, parts = step.tiling(plan.threads)
        yield f"step {number}: {step.bands} bands, {len(tiles)} tiles, {len(parts) - 1} parts"
        for task in step.tasks:
            what = task.kind
            if isinstance(task, LoopTask):
                sizes = "x".join(str(level.size) for level in task.loop.levels)
                what += f" {sizes}: {' '.join(each.op for each in task.loop.recipe.instructions)}"
            calls = task.calls(step.bands)
            names = [kernels.setdefault(x, f"{x.name}-{len(kernels)}") for x, _ in calls]
            yield f"  {what}  [{', '.join(names) or 'NumPy'}]  # {task.origin}"
