"""Small networks of transformers and `torch.nn`, with one input and output, and no dropout."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

Example = tuple[nn.Module, torch.Tensor]
BATCH, LENGTH, WIDTH, WORDS = 3, 6, 16, 40
_ENCODER = {
    "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24
}  # fmt: skip
_TEXT = _ENCODER | {"vocab_size": WORDS, "max_position_embeddings": 12}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
_DECODERS = ("CausalLM", "LMHeadModel")
_PICTURE = {"image_size": 8, "patch_size": 4}


class Net(nn.Module):
    """`function(net, x)`, over the given layers, parameters and buffers."""

    def __init__(self, function: Callable[[Any, torch.Tensor], torch.Tensor], **parts: Any) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(self, x)


def tokens() -> torch.Tensor:
    return torch.randint(3, WORDS, (BATCH, LENGTH))


def sequences() -> torch.Tensor:
    return torch.randn(BATCH, LENGTH, WIDTH)


def pictures() -> torch.Tensor:
    return torch.randn(BATCH, 3, 8, 8)


def published(name: str, example: Callable[[], torch.Tensor], **sizes: Any) -> Example:
    kind = getattr(transformers, name)
    config = kind.config_class(**sizes)
    for key, value in config.to_dict().items():
        if isinstance(value, float) and "drop" in key:
            setattr(config, key, 0.0)
    config.use_cache = False

    def first_output(net: Any, x: torch.Tensor) -> torch.Tensor:
        # Without a mask, a decoder looks for packed texts by an op that the older exporter lacks.
        mask = {"attention_mask": (x > 0).long()} if name.endswith(_DECODERS) else {}
        return net.model(x, **mask)[0]

    return Net(first_output, model=kind(config)), example()


def recurrent(kind: type[nn.RNNBase], **options: Any) -> Example:
    layers = kind(WIDTH, 5, batch_first=True, **options)
    return Net(lambda net, x: net.layers(x)[0], layers=layers), sequences()


def encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def encoder_with_sines() -> Example:
    angles = torch.arange(12.0)[:, None] * torch.exp(
        torch.arange(0, WIDTH, 2) * -math.log(1e4) / WIDTH
    )
    table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    parts = {"words": nn.Embedding(WORDS, WIDTH), "layers": encoder(), "pe": table}
    return Net(lambda net, x: net.layers(net.words(x) + net.pe[: x.shape[1]]), **parts), tokens()


def causal_decoder() -> Example:
    layer = nn.TransformerDecoderLayer(WIDTH, 2, 24, dropout=0.0, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
    return Net(lambda net, x: net.layer(x, x, net.mask), layer=layer, mask=mask), sequences()


def tied_autoencoder() -> Example:
    words, scores = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
    scores.weight = words.weight
    return Net(lambda net, x: net.scores(net.words(x).tanh()), words=words, scores=scores), tokens()


def with_temperature() -> Example:
    parts = {"layer": nn.Linear(WIDTH, 4), "logit_scale": nn.Parameter(torch.tensor(0.5))}
    return Net(lambda net, x: net.layer(x) * net.logit_scale.exp() / 3, **parts), sequences()


def with_first_token() -> Example:
    def forward(net: Any, x: torch.Tensor) -> torch.Tensor:
        return net.layer(torch.cat([net.token.expand(BATCH, -1, -1), x], 1)) * net.gain + net.shift

    parts = {name: nn.Parameter(torch.tensor(2.0)) for name in ("gain", "shift")}
    token = nn.Parameter(torch.zeros(1, 1, WIDTH))
    return Net(forward, layer=nn.Linear(WIDTH, 4), token=token, **parts), sequences()


def twin_towers() -> Example:
    tower = nn.Sequential(nn.Linear(WIDTH, 4, bias=False), nn.LayerNorm(4))
    parts = {"left": tower, "right": copy.deepcopy(tower)}
    return Net(lambda net, x: net.left(x) * net.right(x.flip(1)), **parts), sequences()


def normalized_pixels() -> Example:
    parts = {
        "mean": torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1),
        "std": torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1),
        "layers": nn.Sequential(nn.Conv2d(3, 4, 3), nn.PReLU(4), nn.ConvTranspose2d(4, 2, 2, 2)),
    }
    return Net(lambda net, x: net.layers((x - net.mean) / net.std), **parts), pictures()


def convolutions(*norms: nn.Module) -> Example:
    layers = [nn.Conv2d(3, 4, 3, padding=1)]
    for norm in norms:
        layers += [norm, nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1)]
    return nn.Sequential(*layers), pictures()


def perceptron() -> Example:
    norms = nn.LayerNorm(8), nn.LayerNorm(8, bias=False), nn.LayerNorm(8, elementwise_affine=False)
    layers = [layer for norm in norms for layer in (norm, nn.GELU(), nn.Linear(8, 8))]
    return nn.Sequential(nn.Linear(WIDTH, 8), *layers), sequences()


ARCHITECTURES: dict[str, Callable[[], Example]] = {
    "BERT": lambda: published("BertForMaskedLM", tokens, **_TEXT),
    "RoBERTa": lambda: published("RobertaForSequenceClassification", tokens, **_TEXT),
    "ALBERT": lambda: published("AlbertModel", tokens, **_TEXT, embedding_size=8),
    "DistilBERT": lambda: published(
        "DistilBertModel", tokens, vocab_size=WORDS, dim=WIDTH, n_layers=2, n_heads=2,
        hidden_dim=24, max_position_embeddings=12,
    ),
    "GPT-2": lambda: published(
        "GPT2LMHeadModel", tokens, vocab_size=WORDS, n_embd=WIDTH, n_layer=2, n_head=2,
        n_positions=12,
    ),
    "Llama": lambda: published("LlamaForCausalLM", tokens, **_DECODER),
    "Gemma": lambda: published("GemmaForCausalLM", tokens, **_DECODER),
    "BLOOM": lambda: published(
        "BloomForCausalLM", tokens, vocab_size=WORDS, hidden_size=WIDTH, n_layer=2, n_head=2
    ),
    "T5": lambda: published(
        "T5EncoderModel", tokens, vocab_size=WORDS, d_model=WIDTH, d_kv=8, d_ff=24, num_layers=2,
        num_heads=2, attn_implementation="eager",
    ),
    "ViT": lambda: published("ViTForImageClassification", pictures, **_ENCODER, **_PICTURE),
    "Swin": lambda: published(
        "SwinModel", pictures, image_size=8, patch_size=2, embed_dim=8, depths=[2], num_heads=[2],
        window_size=2, attn_implementation="eager",
    ),
    "ConvNeXt": lambda: published(
        "ConvNextModel", pictures, patch_size=2, num_stages=2, hidden_sizes=[4, 8], depths=[1, 1]
    ),
    "ResNet": lambda: published(
        "ResNetModel", pictures, embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic"
    ),
    "LSTM": lambda: recurrent(nn.LSTM, num_layers=2),
    "GRU": lambda: recurrent(nn.GRU, bidirectional=True),
    "Encoder": lambda: (encoder(), sequences()),
    "Encoder with sines": encoder_with_sines,
    "Causal decoder": causal_decoder,
    "Tied embedding": tied_autoencoder,
    "Temperature": with_temperature,
    "First token": with_first_token,
    "Twin towers": twin_towers,
    "Normalized pixels": normalized_pixels,
    "Group and instance norms": lambda: convolutions(
        nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.InstanceNorm2d(4, affine=True),
        nn.GroupNorm(4, 4),
    ),
    "Batch norm": lambda: convolutions(nn.Sequential(nn.ReLU(), nn.BatchNorm2d(4))),
    "Layer norms": perceptron,
}  # fmt: skip
