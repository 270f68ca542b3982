"""Jacobians and per-sample gradients beside `torch.func`.

    python benchmarks/transforms.py [jacobian] [digits] [minilm]

Needs the `bench` extra, and the model minilm of `models.py`.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
import transformers
from catalog import DIGITS, MINILM, THREADS, Feeds, inputs, legato_session, model_file
from reporting import MarkdownTable, time_cells
from timing import Work, compare, norm, require_alike
from torch import Tensor, func, nn

import legato

Sides = tuple[Work, Work]  # Legato's and PyTorch's, each of which returns its derivatives


def exported(net: nn.Module, x: Tensor) -> legato.Model:
    with tempfile.TemporaryDirectory() as folder:
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(net, (x,), f"{folder}/net.onnx", dynamo=False, **names)
        return legato.load(f"{folder}/net.onnx")


def jacobian() -> Sides:
    layers = nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 64)
    net, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 64)
    session, theirs = legato_session(exported(net, x).grad("x", mode="jacobian")), func.jacrev(net)
    return partial(session.run, ["y_wrt_x"], {"x": x.numpy()}), lambda: [theirs(x)]


def per_sample(
    step: legato.Model, feeds: Feeds, loss: Callable[..., Tensor], weights: dict[str, Tensor]
) -> Sides:
    """`loss` takes the weights, and then one sample of each of the feeds."""
    session, tensors = legato_session(step), list(map(torch.from_numpy, feeds.values()))
    theirs = func.vmap(func.grad(loss), (None, *[0] * len(tensors)))
    wanted = [name for name in session.output_names if name.endswith("_grad")]
    return partial(session.run, wanted, feeds), lambda: theirs(weights, *tensors).values()


def digits_logits(w: dict[str, Tensor], x: Tensor) -> Tensor:
    for layer in (1, 2):
        statistics = (w[f"norm{layer}_{part}"] for part in ("mean", "variance", "scale", "bias"))
        x = nn.functional.conv2d(x, w[f"conv{layer}_weight"], padding=1)
        x = nn.functional.batch_norm(x, *statistics).relu()
    return nn.functional.max_pool2d(x, 2).flatten(1) @ w["head_weight"] + w["head_bias"]


def digits() -> Sides:
    stored = onnx.load(DIGITS / "model.onnx").graph.initializer
    weights = {x.name: torch.tensor(onnx.numpy_helper.to_array(x)) for x in stored}
    step = legato.load(DIGITS / "model.onnx").grad(
        of="logits", loss="cross-entropy", per_sample=True
    )
    trained = {y.name.removesuffix("_grad") for y in step.to_onnx().graph.output} & weights.keys()
    data = np.load(DIGITS / "train.npz")
    feeds = {"image": np.float32(data["image"][:256]), "labels": np.int64(data["labels"][:256])}

    def loss(own: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(digits_logits(weights | own, image[None]), label[None])

    return per_sample(step, feeds, loss, {name: weights[name] for name in trained})


def minilm() -> Sides:
    net = transformers.BertModel.from_pretrained(MINILM, attn_implementation="eager").eval()
    last = {k: w.detach() for k, w in net.named_parameters() if k.startswith("encoder.layer.5.")}
    feeds = inputs("minilm", 16, 128)
    feeds["attention_mask"][:] = 1
    feeds["labels"] = np.random.default_rng(0).standard_normal((16, 128, 384), np.float32)
    model = legato.load(model_file("minilm"))
    step = model.grad("encoder.layer.5.*", loss="mse", per_sample=True)
    net.requires_grad_(False)

    def loss(own: dict[str, Tensor], ids: Tensor, _: Tensor, kinds: Tensor, y: Tensor) -> Tensor:
        given = {"input_ids": ids[None], "token_type_ids": kinds[None]}
        return nn.functional.mse_loss(func.functional_call(net, own, (), given)[0], y[None])

    return per_sample(step, feeds, loss, last)


PARTS = {
    "jacobian": ("The Jacobian of a 64-256-256-64 perceptron", jacobian),
    "digits": ("Per-sample gradients of the digits sample, 256 samples", digits),
    "minilm": ("Per-sample gradients of minilm's last layer, 16×128", minilm),
}

if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    table = MarkdownTable("Work", "Legato ms", "`torch.func` ms", "Ratio")
    for name in sys.argv[1:] or PARTS:
        label, make = PARTS[name]
        ours, theirs = make()
        require_alike(norm(ours()), norm(theirs()), tolerance=1e-3)
        table.add(label, *time_cells(compare(ours, theirs)))
