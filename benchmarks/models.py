"""Download or export the models that the benchmarks measure. Needs the `bench` extra.

    python benchmarks/models.py [NAME ...]

Each becomes a folder with model.onnx and inputs.npz, in $LEGATO_MODELS or ~/.cache/legato-models.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from catalog import MINILM, MODELS, SMOLLM, Feeds, model_file
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from torch import Tensor, nn

transformers.logging.disable_progress_bar()

Example = tuple[nn.Module, dict[str, Tensor]]


class FirstOutput(nn.Module):
    """A transformers model as a function from one tensor to one tensor."""

    def __init__(self, net: nn.Module, **options: Any) -> None:
        super().__init__()
        self.net, self.options = net, options

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x, **self.options)[0]


class CachedDecoder(nn.Module):
    """A language model whose cache goes in and comes out as plain tensors: key, value, key..."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
        result = self.net(ids, cache, attention_mask=mask, position_ids=positions)
        return [result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]


class Segmenter(nn.Module):
    """Pyramid pooling, attention, a dilated transposed convolution and a weighted NLL loss."""

    def __init__(self, width: int = 64, classes: int = 5) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1), nn.GroupNorm(8, width), nn.SiLU(),
            nn.MaxPool2d(3, 2, 1), nn.Conv2d(width, width, 3, 1, 2, dilation=2), nn.Hardswish(),
        )  # fmt: skip
        self.qkv = nn.Linear(width, 3 * width)
        self.up = nn.ConvTranspose2d(2 * width, width, 3, 4, 1, 1, groups=2, dilation=2)
        self.head = nn.Conv2d(width, classes, 1)
        self.register_buffer("class_weight", torch.linspace(0.5, 1.5, classes))

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        x = self.stem(x)
        pooled = F.adaptive_avg_pool2d(x, (6, 6)).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(pooled).reshape(-1, 36, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind(0)
        context = F.scaled_dot_product_attention(q, k, v).transpose(2, 3).reshape(-1, 64, 6, 6)
        context = F.interpolate(context, size=(16, 16), mode="bilinear")
        scores = self.head(F.mish(self.up(torch.cat([x, context], 1))))
        return F.nll_loss(scores.log_softmax(1), target, self.class_weight, ignore_index=255)


def sentences() -> dict[str, np.ndarray]:
    mask = np.ones((2, 16), np.int64)
    mask[-1, 12:] = 0
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def phonemes() -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(3, 100, (1, 40))
    without_noise = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([40]), "scales": without_noise}


def classifier(net: nn.Module) -> Example:
    return FirstOutput(net), {"x": torch.randn(2, 3, 224, 224)}


def randomized(net: nn.Module) -> nn.Module:
    """The exporter stores equal weights once, which would tie all the biases that start at 0."""
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.01 * torch.randn_like(weight)
    return net


def segmenter() -> Example:
    target = torch.randint(0, 5, (4, 64, 64))
    target[:, :4] = 255
    return Segmenter(), {"x": torch.randn(4, 3, 64, 64), "target": target}


def resnet50() -> Example:
    pretrained = transformers.ResNetForImageClassification.from_pretrained
    return classifier(pretrained("microsoft/resnet-50"))


def vit() -> Example:
    pretrained = transformers.ViTForImageClassification.from_pretrained
    return classifier(pretrained("google/vit-base-patch16-224"))


def mobilenet() -> Example:
    """MobileNetV2 with random weights, and the statistics that keep its activations in range."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    module, example = classifier(randomized(transformers.MobileNetV2ForImageClassification(config)))
    with torch.no_grad():
        module.train()(torch.randn(8, 3, 224, 224))
    return module, example


def convnext() -> Example:
    """ConvNeXt-T with random weights."""
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)
    return classifier(randomized(transformers.ConvNextForImageClassification(config)))


def distilgpt2() -> Example:
    net = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    return FirstOutput(net, use_cache=False), {"x": torch.randint(0, 50257, (2, 32))}


def minilm() -> Example:
    net = transformers.BertModel.from_pretrained(MINILM)
    return net, {key: torch.from_numpy(value) for key, value in sentences().items()}


MODULES: dict[str, Callable[[], Example]] = {
    make.__name__: make
    for make in (minilm, segmenter, resnet50, vit, distilgpt2, mobilenet, convnext)
}
TRACED = {"dynamo": False, "opset_version": 17, "do_constant_folding": False}
TRACED_CLASSIFIER = TRACED | {"dynamic_axes": {"x": {0: "batch"}, "y": {0: "batch"}}}
EXPORTS: dict[str, dict[str, Any]] = {
    "segmenter": {
        **TRACED,
        "dynamic_axes": {"x": {0: "batch"}, "target": {0: "batch"}},
        "operator_export_type": torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK,
    },
    **dict.fromkeys(("resnet50", "mobilenet", "convnext"), TRACED_CLASSIFIER),
    "vit": {"opset_version": 20, "dynamic_shapes": ({0: "batch"},)},
    "distilgpt2": {"opset_version": 23, "dynamic_shapes": ({0: "batch", 1: "tokens"},)},
}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentences),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentences),
    "piper": ("rhasspy/piper-voices", VOICE, phonemes),
}


def write_lstm(path: Path) -> Feeds:
    """Two layers of 256, with random weights."""
    torch.manual_seed(0)
    net, x = FirstOutput(nn.LSTM(40, 256, 2, batch_first=True)).eval(), torch.randn(2, 30, 40)
    free = {"x": {0: "batch", 1: "steps"}}
    torch.onnx.export(net, (x,), path, input_names=["x"], dynamic_axes=free, **TRACED)
    return {"x": x.numpy()}


def write_t5_encoder(path: Path) -> Feeds:
    net = FirstOutput(transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")).eval()
    ids, free = sentences()["input_ids"], {"x": {0: "batch", 1: "tokens"}}
    example = (torch.from_numpy(ids),)
    torch.onnx.export(net, example, path, input_names=["x"], dynamic_axes=free, **TRACED)
    return {"x": ids}


def write_gpt2_cached(path: Path) -> Feeds:
    """DistilGPT-2, with its attention and its cache in standard ops."""
    load = transformers.GPT2LMHeadModel.from_pretrained
    net = CachedDecoder(load("distilbert/distilgpt2", attn_implementation="eager")).eval()
    ids = np.random.default_rng(0).integers(100, 20000, (1, 256))
    past = {f"past.{i}": torch.zeros(1, 12, 5, 64) for i in range(12)}
    example = {
        "input_ids": torch.from_numpy(ids[:, :3]),
        "attention_mask": torch.ones(1, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8)[None],
    }
    free = {name: {1: "tokens"} for name in example} | {"attention_mask": {1: "all"}}
    torch.onnx.export(
        net, (*example.values(), *past.values()), path, input_names=[*example, *past],
        dynamic_axes=free | {name: {2: "seen"} for name in past}, **TRACED,
    )  # fmt: skip
    return {"input_ids": ids}


def write_int8(name: str, path: Path) -> Feeds:
    """By onnxruntime's static quantizer, with a scale for each filter."""
    build(name)
    arrays = dict(np.load(MODELS / name / "inputs.npz"))

    class Calibration(quantization.CalibrationDataReader):
        left = (arrays,)

        def get_next(self) -> Feeds | None:
            (batch,), self.left = self.left, (None,)
            return batch

    quantization.quant_pre_process(model_file(name), path, skip_symbolic_shape=True)
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(path, path, Calibration(), **options)
    return arrays


def write_smollm(precision: str, path: Path) -> Feeds:
    """SmolLM2-135M with a cache, by onnxruntime-genai's builder."""
    with tempfile.TemporaryDirectory() as downloads:
        command = [
            sys.executable, "-m", "onnxruntime_genai.models.builder", "--model_name", SMOLLM,
            "--precision", precision, "--execution_provider", "cpu", "--output", path.parent,
            "--cache_dir", downloads, "--extra_options", "hf_token=false",
        ]  # fmt: skip
        subprocess.run(command, check=True)
    return {"input_ids": np.random.default_rng(0).integers(100, 20000, (1, 256))}


WRITERS: dict[str, Callable[[Path], Feeds]] = {
    "lstm": write_lstm,
    "t5-encoder": write_t5_encoder,
    "gpt2-cached": write_gpt2_cached,
    "resnet50-int8": partial(write_int8, "resnet50"),
    "mobilenet-int8": partial(write_int8, "mobilenet"),
    "smollm": partial(write_smollm, "fp32"),
    "smollm-int4": partial(write_smollm, "int4"),
}


def example(name: str) -> Example:
    torch.manual_seed(0)
    module, tensors = MODULES[name]()
    return module.eval(), tensors


def build(name: str) -> None:
    folder = MODELS / name
    if (folder / "inputs.npz").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if name in WRITERS:
        arrays = WRITERS[name](folder / "model.onnx")
    elif name in PUBLISHED:
        repository, file, make_inputs = PUBLISHED[name]
        shutil.copyfile(hf_hub_download(repository, file), folder / "model.onnx")
        arrays = make_inputs()
    else:
        module, tensors = example(name)
        torch.onnx.export(
            module, tuple(tensors.values()), folder / "model.onnx", input_names=list(tensors),
            output_names=["y"], verbose=False, **EXPORTS[name],
        )  # fmt: skip
        arrays = {key: value.numpy() for key, value in tensors.items()}
    np.savez(folder / "inputs.npz", **arrays)


if __name__ == "__main__":
    for requested in sys.argv[1:] or PUBLISHED | EXPORTS | WRITERS:
        build(requested)
