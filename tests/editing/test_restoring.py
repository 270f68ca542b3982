"""Each parameter of an exported module is one weight, and gets PyTorch's gradient."""

import copy
import io

import numpy as np
import onnx
import pytest

import legato
from tests.classifier import run_by_name

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    """All that an exporter merges or copies: equal layers and norms, a tie, and a shared layer."""

    def __init__(self):
        super().__init__()
        self.words, self.first = nn.Embedding(7, 4), nn.Parameter(torch.randn(1, 1, 4))
        block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())
        self.blocks = nn.Sequential(block, copy.deepcopy(block))
        self.shared, self.scores = nn.Linear(4, 4, bias=False), nn.Linear(4, 7, bias=False)
        self.scores.weight = self.words.weight
        self.groups, self.mix = nn.GroupNorm(4, 4), nn.Conv1d(4, 4, 1)
        nn.init.zeros_(self.mix.bias)
        self.register_buffer("gains", torch.rand(4) + 1)

    def forward(self, x):
        h = torch.cat([self.first.expand(len(x), 1, 4), self.words(x)], 1)
        h = self.mix(self.groups(self.blocks(h)))
        return self.scores(self.shared(self.shared(h).tanh())) * self.gains[:, None]


@pytest.fixture(scope="module", params=["default", "unoptimized", "older"])
def exported(request):
    """The file, its input, and the output after one step of PyTorch's."""
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randint(7, (2, 3))
    names = {"input_names": ["x"], "output_names": ["y"]}
    if request.param != "older":
        pytest.importorskip("onnxscript")
        model = torch.onnx.export(
            net, (x,), verbose=False, optimize=request.param == "default", **names
        ).model_proto
    else:
        net.gains = torch.tensor([0.0, 1, 1, 1])  # a mask, since its files do not mark buffers
        torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False, **names)
        model = onnx.load_from_string(file.getvalue())
    net(x).mean().backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    return legato.load(model), {"x": x.numpy()}, net(x).detach().numpy()


REWRITES = {
    "none": lambda model: model,
    "simplify": lambda model: model.convert(simplify=True, fuse=True),
    "float64": lambda model: model.convert(dtype="float64"),
    "primitives": lambda model: model.legalize("primitives"),
}


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_step_is_pytorchs(exported, rewrite):
    model, feeds, expected = exported
    model = legato.load(REWRITES[rewrite](model).to_onnx())
    step = model.grad(loss="mean", optimizer="sgd", target="onnxruntime").to_onnx()
    results = run_by_name(step, feeds | {"lr": np.array(0.5, np.float32)})
    state = {name[:-5]: array for name, array in results.items() if name.endswith("_next")}
    tuned = model.convert(weights=state).legalize("onnxruntime").to_onnx()
    np.testing.assert_allclose(run_by_name(tuned, feeds)["y"], expected, rtol=1e-3, atol=1e-4)
