"""8-bit files by `legato quantize`, beside those of onnxruntime's and NNCF's tools.

    python benchmarks/quantizing.py [NAME ...] [--qnn] [--tested N] [--folder FOLDER]

It needs the `bench` extra, and `minilm` of `models.py`. Legato runs at its
defaults. Each other tool shows its default, and the setting that does best on the test
samples; every setting's error goes to standard error. Files run on onnxruntime with one thread.

With `--qnn` they run on the emulator of Qualcomm's chip that has only integers, and all settings
are shown. That needs the `qnn` extra.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from calibration import NETWORKS, TESTED, TOKENS
from catalog import Feeds
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantType
from reporting import MarkdownTable, Ratio
from timing import ROUNDS, medians

INTEGER_CHIP = "35"

Setting = Callable[[Path, list[Feeds], Path], None]  # from the float file and samples, to a file
Tools = dict[str, dict[str, Setting]]  # each one's first setting is its default


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Feeds]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def by_legato(source: Path, samples: list[Feeds], path: Path, **options: Any) -> None:
    import legato

    data = {name: np.concatenate([feeds[name] for feeds in samples]) for name in samples[0]}
    legato.load(source).quantize(data, **options).save(path)


def static(source: Path, samples: list[Feeds], path: Path, **options: Any) -> None:
    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(path, path, Reader(samples), **options)


def dynamic(source: Path, _: list[Feeds], path: Path, **options: Any) -> None:
    quantization.quantize_dynamic(source, path, **options)


def by_nncf(source: Path, samples: list[Feeds], path: Path, **options: Any) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    for key, choices in {"model_type": nncf.ModelType, "preset": nncf.QuantizationPreset}.items():
        options[key] = choices(options[key]) if key in options else None
    data = nncf.Dataset(samples)
    onnx.save(nncf.quantize(onnx.load(source), data, subset_size=len(samples), **options), path)


def qnn_recipe(source: Path, samples: list[Feeds], path: Path, **options: Any) -> None:
    from onnxruntime.quantization.execution_providers import qnn
    from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

    model = onnx.load(source)
    for name, array in samples[0].items():
        make_input_shape_fixed(model.graph, name, array.shape)
    onnx.save(model, path)
    qnn.qnn_preprocess_model(path, path, fuse_layernorm=True)
    quantization.quantize(path, path, qnn.get_qnn_qdq_config(path, Reader(samples), **options))


def cpu_tools(is_transformer: bool) -> Tools:
    by_channel = partial(static, per_channel=True, activation_type=QuantType.QUInt8)
    percentile = partial(by_channel, calibrate_method=CalibrationMethod.Percentile)
    theirs: dict[str, Setting] = {"default": static, "by channel": by_channel}
    nncf: dict[str, Setting] = {"default": by_nncf}
    if is_transformer:
        rules = {"OpTypesToExcludeOutputQuantization": ["MatMul"], "MatMulConstBOnly": True}
        only = {"op_types_to_quantize": ["MatMul", "Gather"], "extra_options": rules}
        theirs["products only"] = partial(by_channel, **only)
        theirs["products only, percentile"] = partial(percentile, **only)
        theirs["dynamic, by channel"] = partial(dynamic, per_channel=True)
        nncf["transformer"] = partial(by_nncf, model_type="transformer")
    else:
        theirs["percentile"] = percentile
        theirs["percentile 99.99"] = partial(percentile, extra_options={"CalibPercentile": 99.99})
        theirs["products only, percentile"] = partial(
            percentile, op_types_to_quantize=["Conv", "Gemm"]
        )
        nncf["mixed"] = partial(by_nncf, preset="mixed")
        nncf["mixed, full bias correction"] = partial(nncf["mixed"], fast_bias_correction=False)
    return {"Legato": {"default": by_legato}, "onnxruntime": theirs, "NNCF": nncf}


def qnn_tools(is_transformer: bool) -> Tools:
    dims = {"batch_size": 1, "sequence_length": TOKENS} if is_transformer else None
    ours = partial(by_legato, target="qnn", dims=dims)
    wide = partial(qnn_recipe, activation_type=QuantType.QUInt16)
    return {
        "Legato": {"default": ours, "16 bits": partial(ours, activations="int16")},
        "onnxruntime": {
            "default": qnn_recipe,
            "16 bits": wide,
            "16 bits, by channel": partial(wide, per_channel=True, weight_type=QuantType.QInt8),
        },
    }


def session(path: Path, on_qnn: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if on_qnn:
        import onnxruntime_qnn as plugin

        devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.EP_NAME]
        settings = {"soc_model": INTEGER_CHIP, "offload_graph_io_quantization": "0"}
        settings["backend_path"] = plugin.get_qnn_htp_path()
        options.add_provider_for_devices(devices, settings)
    return onnxruntime.InferenceSession(path, options, enable_fallback=False)


class Trial:
    """One network. Files that are in the folder already are not written again."""

    def __init__(self, name: str, folder: Path, tested: int, on_qnn: bool) -> None:
        self._network, self._folder, self._on_qnn = NETWORKS[name], folder / name, on_qnn
        self._folder.mkdir(parents=True, exist_ok=True)
        self._source = self._folder / "float.onnx"
        if not self._source.exists():
            self._network.write(self._source)
        self._calibration, test = self._network.samples()
        self._test = test[:: max(1, len(test) // tested)][:tested]
        self._float = session(self._source)
        self._expected = [self._float.run(None, feeds)[0] for feeds in self._test]

    def files(self, tool: str, settings: dict[str, Setting]) -> dict[str, Path]:
        """Without the settings on which the tool fails. Its default must work."""
        files, scratch = {}, self._folder / "scratch.onnx"
        for key, setting in settings.items():
            path = self._folder / f"{'QNN, ' * self._on_qnn}{tool}, {key}.onnx"
            try:
                if not path.exists():
                    setting(self._source, self._calibration, scratch)
                    scratch.replace(path)
                files[key] = path
            except RuntimeError as error:
                if key == "default":
                    raise
                print(f"{path.parent.name}: {path.stem} fails: {error}", file=sys.stderr)
        return files

    def measure(self, path: Path) -> tuple[float, int]:
        """The mean error, and the number of nodes that run on the CPU."""
        runner = session(path, self._on_qnn)
        errors = [
            self._network.error(expected, runner.run(None, feeds)[0], feeds)
            for expected, feeds in zip(self._expected, self._test)
        ]
        print(f"{path.parent.name}: {path.stem}: {np.mean(errors):.3g}", file=sys.stderr)
        parts = runner.get_provider_graph_assignment_info()
        on_cpu = sum(len(x.get_nodes()) for x in parts if x.ep_name == "CPUExecutionProvider")
        return float(np.mean(errors)), on_cpu

    def time_ratio(self, path: Path) -> Ratio:
        """In CPU time, which other processes hardly disturb."""
        sides = [partial(x.run, None, self._test[0]) for x in (session(path), self._float)]
        times = partial(timeit.repeat, timer=time.process_time, repeat=3, number=1)
        rounds = ([min(times(side)) for side in sides] for _ in range(ROUNDS))
        return Ratio(medians(rounds).ratio)


def main(names: list[str], folder: Path, tested: int, on_qnn: bool) -> None:
    logging.disable(logging.WARNING)
    if on_qnn:
        import onnxruntime_qnn as plugin

        onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    last = "Nodes on the CPU" if on_qnn else "Time over float"
    table = MarkdownTable("Model", "Tool", "Setting", "Error", "MB", last, labels=3)
    for name in names:
        trial = Trial(name, folder, tested, on_qnn)
        tools = (qnn_tools if on_qnn else cpu_tools)(NETWORKS[name].is_transformer)
        for tool, settings in tools.items():
            files = trial.files(tool, settings)
            found = {key: trial.measure(path) for key, path in files.items()}
            best = min(found, key=found.__getitem__)
            for key in found if on_qnn else dict.fromkeys(["default", best]):
                error, on_cpu = found[key]
                cost = str(on_cpu) if on_qnn else trial.time_ratio(files[key])
                table.add(name, tool, key, error, files[key].stat().st_size / 1e6, cost)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--qnn", action="store_true", help="for Qualcomm's integer chip")
    parser.add_argument("--tested", type=int, default=TESTED, help="the samples to test on")
    parser.add_argument("--folder", type=Path, help="where the files are kept and found again")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NETWORKS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        main(options.names or list(NETWORKS), folder, options.tested, options.qnn)
