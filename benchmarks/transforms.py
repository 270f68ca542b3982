"""Jacobians and per-sample gradients beside `torch.func`, and what `--recompute` costs and saves.

    python benchmarks/transforms.py [jacobian] [digits] [minilm] [recompute]

Needs the `bench` extra, and the models minilm and smollm of `models.py`.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from catalog import MODELS, THREADS, inputs
from speed import PAUSE
from torch import Tensor, func, nn

import legato

DIGITS = Path(__file__).parents[1] / "samples" / "digits"
ROUNDS, ROUND_SECONDS = 5, 0.3
Run = Callable[[], object]


def quickest(run: Run) -> float:
    time.sleep(PAUSE)
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < ROUND_SECONDS:
        run()
        marks.append(time.perf_counter())
    return float(np.diff(marks).min())


def compare(label: str, ours: Run, theirs: Run, rounds: int = ROUNDS) -> None:
    times = [(quickest(ours), quickest(theirs)) for _ in range(rounds)]
    first, second = (1e3 * statistics.median(column) for column in zip(*times))
    ratio = statistics.median(a / b for a, b in times)
    print(f"| {label} | {first:.2f} | {second:.2f} | {ratio:.2f} |", flush=True)


def require_alike(ours: list[np.ndarray], theirs: list[Tensor]) -> None:
    norms = [np.linalg.norm([np.linalg.norm(np.ravel(x)) for x in each]) for each in (ours, theirs)]
    if not np.isclose(*norms, rtol=1e-3):
        raise SystemExit(f"the engines disagree; their results' norms are {norms}")


def exported(net: nn.Module, x: Tensor) -> legato.Model:
    with tempfile.TemporaryDirectory() as folder:
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(net, (x,), f"{folder}/net.onnx", dynamo=False, **names)
        return legato.load(f"{folder}/net.onnx")


def jacobian() -> None:
    layers = nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 64)
    net, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 64)
    session = legato.Session(exported(net, x).grad("x", mode="jacobian"), THREADS)
    feeds, theirs = {"x": x.numpy()}, func.jacrev(net)
    require_alike(session.run(["y_wrt_x"], feeds), [theirs(x)])
    compare("Jacobian of 64-256-256-64", lambda: session.run(None, feeds), lambda: theirs(x))


def per_sample(
    label: str, step: legato.Model, feeds: dict[str, np.ndarray],
    loss: Callable[..., Tensor], weights: dict[str, Tensor],
) -> None:  # fmt: skip
    """`loss` takes the weights, and then one sample of each of the feeds."""
    session, tensors = legato.Session(step, THREADS), list(map(torch.from_numpy, feeds.values()))
    theirs = func.vmap(func.grad(loss), (None, *[0] * len(tensors)))
    wanted = [name for name in session.output_names if name.endswith("_grad")]
    require_alike(session.run(wanted, feeds), list(theirs(weights, *tensors).values()))
    compare(label, lambda: session.run(None, feeds), lambda: theirs(weights, *tensors))


def digits_logits(w: dict[str, Tensor], x: Tensor) -> Tensor:
    for layer in (1, 2):
        norm = (w[f"norm{layer}_{part}"] for part in ("mean", "variance", "scale", "bias"))
        x = nn.functional.conv2d(x, w[f"conv{layer}_weight"], padding=1)
        x = nn.functional.batch_norm(x, *norm).relu()
    return nn.functional.max_pool2d(x, 2).flatten(1) @ w["head_weight"] + w["head_bias"]


def digits() -> None:
    stored = onnx.load(DIGITS / "model.onnx").graph.initializer
    weights = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in stored}
    step = legato.load(DIGITS / "model.onnx").grad(
        of="logits", loss="cross-entropy", per_sample=True
    )
    trained = {y.name.removesuffix("_grad") for y in step.module.graph.outputs} & weights.keys()
    data = np.load(DIGITS / "train.npz")
    feeds = {"image": np.float32(data["image"][:256]), "labels": np.int64(data["labels"][:256])}

    def loss(own: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(digits_logits(weights | own, image[None]), label[None])

    per_sample("digits, 256 samples", step, feeds, loss, {name: weights[name] for name in trained})


def minilm() -> None:
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    net = transformers.BertModel.from_pretrained(repository, attn_implementation="eager").eval()
    last = {k: w.detach() for k, w in net.named_parameters() if k.startswith("encoder.layer.5.")}
    feeds = inputs("minilm", 16, 128)
    feeds["attention_mask"][:] = 1
    feeds["labels"] = np.random.default_rng(0).standard_normal((16, 128, 384), np.float32)
    model = legato.load(MODELS / "minilm" / "model.onnx")
    step = model.grad("encoder.layer.5.*", loss="mse", per_sample=True)
    net.requires_grad_(False)

    def loss(own: dict[str, Tensor], ids: Tensor, _: Tensor, kinds: Tensor, y: Tensor) -> Tensor:
        given = {"input_ids": ids[None], "token_type_ids": kinds[None]}
        return nn.functional.mse_loss(func.functional_call(net, own, (), given)[0], y[None])

    per_sample("minilm's last layer, 16×128", step, feeds, loss, last)


def recompute() -> None:
    """Activation memory is the runtime's arena, which holds no weight and no gradient."""
    model, feeds = legato.load(MODELS / "smollm" / "model.onnx"), inputs("smollm", 1, 1024)
    ids = feeds["input_ids"]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    feeds |= {"labels": ids}
    sessions = [
        legato.Session(model.grad(loss="next-token", recompute=each), THREADS)
        for each in (True, False)
    ]
    for x in sessions[0].get_inputs():
        if x.name.startswith("past"):
            feeds[x.name] = np.zeros((1, x.shape[1], 0, 64), np.float32)
    wanted = [name for name in sessions[0].output_names if name.endswith("_grad")]
    runs = [lambda session=session: session.run(wanted, feeds) for session in sessions]
    require_alike(*(run() for run in runs))
    compare("smollm 1×1024, with and without --recompute", *runs, rounds=2)
    less, more = (x.program.resources.memory.arena_bytes / 1e6 for x in sessions)
    print(f"\nActivations take {less:.0f} MB with it and {more:.0f} without: {less / more:.2f}.")


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print("\n| Work | Legato ms | Peer ms | Ratio |\n|---|---:|---:|---:|")
    parts = {part.__name__: part for part in (jacobian, digits, minilm, recompute)}
    for name in sys.argv[1:] or parts:
        parts[name]()
