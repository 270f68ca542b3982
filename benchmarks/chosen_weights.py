"""Which tensors `train` chooses in PyTorch's exports, and whether three steps agree with PyTorch's.

    python benchmarks/chosen_weights.py [ARCHITECTURE ...]

It fails if a buffer or a constant is trained, if a parameter is left out and not listed, or if the
steps differ though the file holds each parameter as it is. Exports are kept in `build/exports`.
"""

import copy
import itertools
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from architectures import ARCHITECTURES
from reporting import MarkdownTable

import legato

FOLDER = Path(__file__).parents[1] / "build" / "exports"
EXPORTERS, STATES = ("default", "older"), ("fresh", "trained")
STEPS, RATE = 3, 0.1
TOLERANCE = 2e-3  # as a share of how far the steps move the output
AGREE, FOLDED, DIFFER = "Steps agree", "Folded by the exporter", "Steps differ"
WRONG, UNLISTED = "Constants trained", "Parameters unlisted"
Arrays = dict[str, np.ndarray]


def example(name: str, state: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """Noise stands in for training: it leaves no two parameters equal, and no buffer changed."""
    torch.manual_seed(0)
    module, x = ARCHITECTURES[name]()
    for parameter in module.parameters() if state == "trained" else ():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.eval(), x


def exported(name: str, state: str, exporter: str) -> onnx.ModelProto:
    path = FOLDER / torch.__version__ / f"{name}-{state}-{exporter}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        module, x = example(name, state)
        torch.onnx.export(
            module, (x,), path, input_names=["x"], output_names=["y"],
            dynamo=exporter == "default", external_data=False, verbose=False,
        )  # fmt: skip
    return onnx.load(path)


def stored(model: onnx.ModelProto) -> Arrays:
    """The file's floats, under each of their names."""
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            arrays[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type == "Identity" and node.input[0] in arrays:
            arrays[node.output[0]] = arrays[node.input[0]]
    return {name: array for name, array in arrays.items() if array.dtype.kind == "f"}


def constants(name: str, exporter: str) -> set[tuple[object, bytes]]:
    """What the exports with fresh and with trained weights both hold comes from no parameter."""
    fresh, trained = (stored(exported(name, state, exporter)).values() for state in STATES)
    return set(map(contents, fresh)) & set(map(contents, trained))


def contents(array: np.ndarray) -> tuple[object, bytes]:
    return array.shape, array.tobytes()


def in_pytorch(
    module: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor
) -> tuple[np.ndarray, set[str]]:
    """The output after the steps, and the parameters that have a gradient."""
    module = copy.deepcopy(module).train()
    optimizer = torch.optim.SGD(module.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(x), labels).backward()
        optimizer.step()
    used = {name for name, parameter in module.named_parameters() if parameter.grad is not None}
    return module.eval()(x).detach().numpy(), used


def elements(arrays: list[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate([array.ravel() for array in arrays]))


def compared(name: str, state: str, exporter: str) -> Counter[str]:
    (module, x), model = example(name, state), exported(name, state, exporter)
    before = module(x).detach()
    labels = torch.randn_like(before) + 1
    expected, used = in_pytorch(module, x, labels)
    data = {"x": x.numpy(), "labels": labels.numpy()}
    flags = {"loss": "mse", "optimizer": "sgd", "shuffle": False, "threads": 1}
    tuned, history = legato.train(model, data, epochs=STEPS, lr=RATE, **flags)
    (got,) = onnxruntime.InferenceSession(tuned.to_onnx().SerializeToString()).run(
        None, {"x": x.numpy()}
    )

    named = dict(module.named_parameters(remove_duplicate=False))
    parameters = {key: parameter.detach().numpy() for key, parameter in named.items()}
    arrays, fixed, plan = stored(model), constants(name, exporter), history.plan
    at_start = stored(legato.load(model).grad(loss="mse", optimizer="sgd").to_onnx())
    trained = {key: at_start[key] for key in plan.trained}
    nameless = trained.keys() & arrays.keys() - named.keys()
    wrong = sorted(key for key in nameless if contents(arrays[key]) in fixed)
    # The copies of a tied parameter have changed with it, or are computed in the tuned file.
    after = stored(tuned.to_onnx())
    same = {key for key in arrays.keys() & after.keys() if np.array_equal(arrays[key], after[key])}
    learned = {key for key in same if key in named or contents(arrays[key]) not in fixed}
    left_out = learned - plan.trained.keys()
    unlisted = sorted(left_out - plan.frozen.keys())

    ours, theirs = elements(list(trained.values())), elements([parameters[key] for key in used])
    is_folded = not wrong and not left_out and not np.array_equal(ours, theirs)
    error = np.abs(got - expected).max() / np.abs(expected - before.numpy()).max()
    outcome = AGREE if error < TOLERANCE else FOLDED if is_folded else DIFFER
    if outcome != AGREE or wrong or left_out:
        counts = f"{ours.size} of {theirs.size} elements; error {error:.2g}"
        details = f"constants {wrong}, left out {sorted(left_out)}"
        print(f"{name}, {state}, {exporter}: {outcome}: {counts}; {details}", file=sys.stderr)
    return Counter({outcome: 1, WRONG: len(wrong), UNLISTED: len(unlisted)})


def main(names: list[str]) -> bool:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    columns, failures = (AGREE, FOLDED, DIFFER, WRONG, UNLISTED), 0
    table = MarkdownTable("Exporter", "Weights", "Files", *columns, labels=2)
    for exporter, state in itertools.product(EXPORTERS, STATES):
        counts = sum((compared(name, state, exporter) for name in names), Counter[str]())
        table.add(exporter, state, str(len(names)), *(str(counts[key]) for key in columns))
        failures += counts[DIFFER] + counts[WRONG] + counts[UNLISTED]
    return not failures


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(ARCHITECTURES)))
