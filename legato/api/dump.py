"""Writes what the runtime makes of a model: its plans and the generated code."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from legato.frontends.atomic import atomic_write
from legato.inspection.listing import graph_lines, listing
from legato.ir import Graph, Module, Node
from legato.messages import printable
from legato.runtime.codegen import Compiled
from legato.runtime.planning.loops import LoopTask
from legato.runtime.planning.plan import Draft
from legato.runtime.program import Program
from legato.runtime.sizes import actual


def dump(module: Module, feeds: Mapping[str, Any], threads: int | None, folder: Path) -> None:
    """A model whose shapes depend on data has several plans, numbered in the order they ran."""
    plans: list[tuple[list[str], list[str]]] = []
    kernels: dict[Compiled, str] = {}

    def note(nodes: Sequence[Node], draft: Draft) -> None:
        plans.append((list(_specialized(nodes)), list(_steps(draft, kernels))))

    program = Program(module, threads)
    program.resources.on_plan = note
    program.run(feeds)

    def write(name: str, lines: Iterable[str]) -> None:
        with atomic_write(folder / name) as file:
            file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))

    (folder / "kernels").mkdir(parents=True, exist_ok=True)
    write("0-source.txt", map(printable, listing(module)))
    for number, (nodes, steps) in enumerate(plans, 1):
        write(f"{number}a-specialized.txt", map(printable, nodes))
        write(f"{number}b-steps.txt", map(printable, steps))
    for kernel, name in kernels.items():
        write(f"kernels/{name}.ll", [kernel.ir()])
        write(f"kernels/{name}.s", [kernel.assembly()])


def _specialized(nodes: Sequence[Node]) -> Iterator[str]:
    numbers = itertools.count()
    for tensor in (x for node in nodes for x in (*node.reads(), *node.results())):
        tensor.name = tensor.name or f"%{next(numbers)}"
    return graph_lines(Graph([], [], list(nodes)), {})


def _steps(plan: Draft, kernels: dict[Compiled, str]) -> Iterator[str]:
    yield f"arena: {actual(plan.layout.size):,} bytes"
    for number, (step, grid) in enumerate(zip(plan.steps, plan.grids)):
        bands, tiles, parts = map(
            actual, (step.bands, grid.chain_tiles * grid.chains, grid.part_count)
        )
        yield f"step {number}: {bands} bands, {tiles} tiles, {parts} parts"
        for task in step.tasks:
            what = task.kind
            if isinstance(task, LoopTask):
                sizes = "x".join(str(actual(level.size)) for level in task.loop.levels)
                what += f" {sizes}: {' '.join(each.op for each in task.loop.recipe.instructions)}"
            calls = task.calls(step.bands)
            names = [kernels.setdefault(x, f"{x.name}-{len(kernels)}") for x, _ in calls]
            yield f"  {what}  [{', '.join(names)}]  # {task.origin}"
