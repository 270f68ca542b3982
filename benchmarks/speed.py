"""Whole models at one shape, in time and peak memory, with a process for each side.

    python benchmarks/speed.py STAGE [MODEL,BATCH[,LENGTH] ...] [--rounds N]

`infer` is against onnxruntime. `train` is the forward and backward pass for every weight, against
eager PyTorch. `mixed` is that in bfloat16, against PyTorch's autocast. `recompute` is that pass
with `--recompute` against without, and `threads` is inference on two threads against one.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from catalog import THREADS, Feeds, legato_session, model_file, onnxruntime_session, workload
from reporting import MarkdownTable, Ratio, time_cells
from timing import ROUNDS, Work, compare_apart


def inference(engine: Callable[..., Any], name: str, feeds: Feeds, **options: Any) -> Work:
    return partial(engine(model_file(name), **options).run, None, feeds)


def pytorch_training(name: str, feeds: Feeds, autocast: bool = False) -> Work:
    import models
    import torch

    torch.set_num_threads(THREADS)
    module = models.example(name)[0]
    tensors = {key: torch.from_numpy(array) for key, array in feeds.items()}

    def step() -> list[np.ndarray]:
        module.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            y = module(**tensors)
        (y if isinstance(y, torch.Tensor) else y[0]).float().square().mean().backward()
        return [p.grad.numpy() for p in module.parameters() if p.grad is not None]

    return step


def legato_training(name: str, feeds: Feeds, **options: Any) -> Work:
    """The weights are fed, as in training, so that nothing is folded or packed ahead of a step."""
    import onnx

    import legato

    model = onnx.load(model_file(name))
    y = model.graph.output[0].name
    model.graph.node.append(onnx.helper.make_node("Mul", [y, y], ["squared"]))
    model = legato.load(model).grad(of=["squared"], loss="mean", **options).to_onnx()
    wanted = [output.name for output in model.graph.output if output.name.endswith("_grad")]
    for weight in [w for w in model.graph.initializer if f"{w.name}_grad" in wanted]:
        feeds[weight.name] = onnx.numpy_helper.to_array(weight)
        declared = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        model.graph.input.append(declared)
        model.graph.initializer.remove(weight)
    return partial(legato_session(model).run, wanted, feeds)


class Contest(NamedTuple):
    sides: dict[str, Callable[[str, Feeds], Work]]  # by their titles, ours first
    workloads: str
    tolerance: float = 0.01


legato_inference = partial(inference, legato_session)
STAGES = {
    "infer": Contest(
        {"Legato": legato_inference, "onnxruntime": partial(inference, onnxruntime_session)},
        "resnet50,1 mobilenet,1 convnext,1 vit,1 minilm,16,128 distilgpt2,1,1000 piper",
    ),
    "train": Contest(
        {"Legato": legato_training, "PyTorch": pytorch_training},
        "resnet50,8 mobilenet,7 vit,4 minilm,16,128 distilgpt2,4,128",
    ),
    "mixed": Contest(
        {
            "Legato": partial(legato_training, precision="bfloat16"),
            "PyTorch": partial(pytorch_training, autocast=True),
        },
        "resnet50,8 vit,4 minilm,16,128",
        tolerance=0.1,
    ),
    "recompute": Contest(
        {"With": partial(legato_training, recompute=True), "Without": legato_training},
        "minilm,16,256",
    ),
    "threads": Contest(
        {"Two threads": legato_inference, "One thread": partial(legato_inference, threads=1)},
        "resnet50,8",
    ),
}


def report(stage: Contest, specs: Sequence[str], rounds: int) -> None:
    ours, theirs = stage.sides
    table = MarkdownTable(
        "Model", f"{ours} ms", f"{theirs} ms", "Time ratio",
        f"{ours} MB", f"{theirs} MB", "Memory ratio",
    )  # fmt: skip
    for label, name, feeds in map(workload, specs):
        sides = (partial(side, name, feeds) for side in stage.sides.values())
        times, memory = compare_apart(*sides, stage.tolerance, rounds)
        table.add(label, *time_cells(times), *memory, Ratio(memory[0] / memory[1]))
    if len(specs) > 1:
        table.add_means()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("specs", nargs="*", metavar="MODEL,BATCH[,LENGTH]")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    stage = STAGES[options.stage]
    report(stage, options.specs or stage.workloads.split(), options.rounds)
