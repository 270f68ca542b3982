"""How each built-in engine is driven. This runs in the engine's interpreter, without Legato.

An adapter imports its engine, and returns the version and `run(path, feeds, output names)`.
No engine may report usage.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

ORACLE = "oracle"  # names a worker, and is no engine that a user can ask for
NPUS = ("qnn", "rknn")  # they compute in float16, are slow to start, and crash on some models
_PR_SET_PDEATHSIG = 1
_RELU = """<ir_version: 8, opset_import: ["" : 13]>
    relu (float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] y) { y = Relu(x) }"""


class Placed(list):
    """A run's outputs, with the fields of a `CpuNode` for each node that was left to the CPU."""

    def __init__(self, outputs: Any, on_cpu: list[tuple[Any, ...]]) -> None:
        super().__init__(outputs)
        self.on_cpu = on_cpu


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def _working_in(folder: str) -> Iterator[None]:
    """As `contextlib.chdir`, which an engine's Python may be too old for."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    return ort


class StockSession:
    """onnxruntime on the CPU. Unless `optimized`, it runs the nodes as they are."""

    def __init__(self, model: bytes | str, threads: int = 0, optimized: bool = False) -> None:
        self.ort = ort = _import_onnxruntime()
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        if not optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = ["CPUExecutionProvider"]
        self.session = ort.InferenceSession(model, options, providers, enable_fallback=False)
        self.names = [y.name for y in self.session.get_outputs()]
        ends = (*self.session.get_inputs(), *self.session.get_outputs())
        self._is_beyond_numpy = any("bfloat16" in x.type or "float8" in x.type for x in ends)

    def run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        if not self._is_beyond_numpy:
            return dict(zip(self.names, self.session.run(None, feeds)))
        from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

        wrap = self.ort.OrtValue.ortvalue_from_numpy_with_onnx_type
        values = {name: wrap(x, np_dtype_to_tensor_dtype(x.dtype)) for name, x in feeds.items()}
        results = {}
        for name, y in zip(self.names, self.session.run_with_ort_values(None, values)):
            content = ctypes.string_at(y.data_ptr(), y.tensor_size_in_bytes())
            dtype = tensor_dtype_to_np_dtype(y.element_type())
            results[name] = np.frombuffer(content, dtype).reshape(y.shape())
        return results


def oracle() -> tuple[str, Callable[..., Any]]:
    """Its `run(model, feeds)` takes and gives any of ONNX's values, by name."""
    return _import_onnxruntime().__version__, lambda model, feeds: StockSession(model).run(feeds)


def onnxruntime() -> tuple[str, Callable[..., Any]]:
    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        return StockSession(path, threads=1, optimized=True).session.run(None, feeds)

    return _import_onnxruntime().__version__, run


def openvino() -> tuple[str, Callable[..., Any]]:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # not bfloat16
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # else it rounds the activations of quantized layers
        "INFERENCE_NUM_THREADS": 1,
    }

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        compiled = core.compile_model(path, "CPU", settings)
        kept = set().union(*(port.get_names() for port in compiled.inputs))
        results = compiled({name: feeds[name] for name in feeds.keys() & kept})
        return [results[port] for port in compiled.outputs]

    return ov.__version__.partition("-")[0], run


def opencv() -> tuple[str, Callable[..., Any]]:
    import cv2

    cv2.setNumThreads(1)

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        folder, name = os.path.split(path)
        with _working_in(folder):  # on Windows it opens only paths in ASCII
            net = cv2.dnn.readNetFromONNX(name)
        for name, x in feeds.items():  # an array of three axes would be taken for an image
            net.setInput(cv2.Mat(x, wrap_channels=False) if x.ndim == 3 else x, name)
        return net.forward(outputs)

    return cv2.__version__, run


def tract() -> tuple[str, Callable[..., Any]]:
    os.environ["RUST_BACKTRACE"] = "0"
    import tract as engine

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str], sized: bool = True) -> Any:
        try:
            model = engine.onnx().load(path)
            arrays = [feeds[model.input_name(index)] for index in range(model.input_count())]
            for index in range(model.output_count() if sized else 0):  # first: one may be an input
                model.set_output_fact(index, None)
            for index, x in enumerate(arrays if sized else ()):
                element = "bool" if x.dtype == bool else f"{x.dtype.kind}{8 * x.itemsize}"
                model.set_input_fact(index, ",".join(map(str, (*x.shape, element))))
            return [y.to_numpy().copy() for y in model.into_model().into_runnable().run(arrays)]
        except engine.TractError as error:
            if sized and "unify" in str(error):  # the sizes clash with symbolic declarations
                return run(path, feeds, outputs, sized=False)
            raise

    return engine.version(), run


def mnn() -> tuple[str, Callable[..., Any]]:
    import _tools  # the converter itself; its script would import a usage logger
    import MNN

    expr = MNN.expr

    def variable(x: np.ndarray) -> Any:
        dtype, kind = (np.float32, expr.float) if x.dtype.kind == "f" else (np.int32, expr.int)
        return expr.const(np.ascontiguousarray(x, dtype), list(x.shape), expr.NCHW, kind)

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
            converted = os.path.join(folder, "model.mnn")
            flags = ["-f", "ONNX", "--modelFile", path, "--MNNModel", converted, "--bizCode", "x"]
            with _working_in(folder):  # where it keeps weights, in a file of a fixed name
                _tools.mnnconvert(["mnnconvert", *flags])
            if not os.path.exists(converted):
                raise RuntimeError("its converter refused the model")
            module = MNN.nn.load_module_from_file(converted, list(feeds), outputs)
            results = module.forward(list(map(variable, feeds.values())))
            return [np.array(expr.convert(y, expr.NCHW).read()).reshape(y.shape) for y in results]

    return MNN.version(), run


def litert() -> tuple[str, Callable[..., Any]]:
    """It takes a .tflite file. Without outputs to give, it only loads that."""
    from ai_edge_litert import __version__, interpreter

    def load(path: str) -> Any:
        if os.name == "nt" and not path.isascii():  # it reads the name in the wrong code page
            with open(path, "rb") as file:
                return interpreter.Interpreter(model_content=file.read(), num_threads=1)
        return interpreter.Interpreter(path, num_threads=1)

    def read(loaded: Any, y: dict[str, Any]) -> np.ndarray:
        is_empty = 0 in y["shape"]
        return np.zeros(y["shape"], y["dtype"]) if is_empty else loaded.get_tensor(y["index"])

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        loaded = load(path)
        loaded.allocate_tensors()  # as Android's does, at the stored sizes
        if not outputs:
            return []
        signature = loaded.get_signature_runner()
        inputs = signature.get_input_details()
        del signature  # which blocks a new allocation, and cannot hand out an empty result
        for name, x in inputs.items():
            loaded.resize_tensor_input(x["index"], feeds[name].shape)
        loaded.allocate_tensors()
        for name, x in inputs.items():
            loaded.set_tensor(x["index"], np.asarray(feeds[name], x["dtype"], order="C"))
        loaded.invoke()
        results = loaded.get_signature_runner().get_output_details()
        return [read(loaded, results[name]) for name in outputs]

    return __version__, run


def onnxruntime_web() -> tuple[str, Callable[..., Any]]:
    """Its WebAssembly build, in Node.js. If that dies, so does this process."""
    if shutil.which("node") is None:
        raise ImportError("there is no node on the PATH")
    script = os.path.join(os.path.dirname(__file__), "web.mjs")
    node: Any = subprocess.Popen(
        ["node", "--liftoff-only", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=die_with_parent if os.name == "posix" else None,
        encoding="utf-8",
    )
    greeting = json.loads(node.stdout.readline() or '{"error": "node ended"}')
    if "error" in greeting:
        raise ImportError(greeting["error"])

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        inputs = []
        for index, (name, x) in enumerate(feeds.items()):
            x.tofile(file := f"{path}.input{index}")
            inputs.append({"name": name, "type": x.dtype.name, "dims": x.shape, "file": file})
        print(json.dumps({"path": path, "inputs": inputs}), file=node.stdin, flush=True)
        answer = json.loads(node.stdout.readline() or os._exit(1))
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return [np.fromfile(y["file"], y["type"]).reshape(y["dims"]) for y in answer["outputs"]]

    return greeting["version"], run


def qnn() -> tuple[str, Callable[..., Any]]:
    """Qualcomm's HTP compiler and emulator, as a provider of onnxruntime, which runs the rest."""
    import onnxruntime_qnn as plugin

    ort, chip = _import_onnxruntime(), os.environ.get("LEGATO_QNN_CHIP", "57")
    ort.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.EP_NAME]
    settings = {
        "backend_path": plugin.get_qnn_htp_path(),
        "soc_model": chip,  # without one, the emulator computes in float32
        "offload_graph_io_quantization": "0",
    }
    # While one session lives, the backend stays loaded, which saves 0.1 s a model.
    idle: list[Any] = []

    def load(model: bytes | str) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(devices, settings)
        return ort.InferenceSession(model, options, enable_fallback=False)

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        if not idle:
            idle.append(load(path))
        session = load(path)
        parts = session.get_provider_graph_assignment_info()
        nodes = (n for part in parts if part.ep_name != plugin.EP_NAME for n in part.get_nodes())
        return Placed(session.run(None, feeds), [(node.op_type, node.name) for node in nodes])

    return f"{plugin.__version__} for chip {chip}", run


@contextlib.contextmanager
def _logging_in(folder: str) -> Iterator[None]:
    """What is printed, by native code too, goes to the file `log` in this working directory."""
    home, streams = os.getcwd(), {number: os.dup(number) for number in (1, 2)}
    os.chdir(folder)
    with open("log", "wb") as log:
        for number in streams:
            os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        ctypes.CDLL(None).fflush(None)
        os.chdir(home)
        for number, stream in streams.items():
            os.dup2(stream, number)
            os.close(stream)


def read_rknn_log(log: str) -> tuple[list[str], list[tuple[str, str, bool]]]:
    """The compiler's errors, and the layers that it leaves to the CPU."""
    log = re.sub(r"\x1b\[[\d;]*m", "", log)
    logged = re.findall(r"^E RKNN: \[[^]]*\] *(.*)", log, re.MULTILINE)
    errors = [line for line in logged if "Unkown op target" not in line]  # said of a CPU layer
    custom = re.findall(r"No lowering found for: .*, node type = (\w+)", log)
    layers = re.findall(r"\] \d+ +(\w+) +\w+ +[CG]PU .* \w+:(\S*) *$", log, re.MULTILINE)
    inner = (each for each in layers if each[0] not in ("InputOperator", "OutputOperator"))
    return errors, [(op, name, op in custom) for op, name in inner]


def rknn() -> tuple[str, Callable[..., Any]]:
    """Rockchip's compiler and simulator. Its steps return 0 even after the compiler has failed."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    import onnx.parser
    from rknn.api import RKNN

    chip = os.environ.get("LEGATO_RKNN_CHIP", "rk3588")

    def simulate(path: str, arrays: list[np.ndarray]) -> Any:
        kit = RKNN(verbose=True)
        try:
            kit.config(target_platform=chip)
            if kit.load_onnx(path) or kit.build(do_quantization=False) or kit.init_runtime():
                raise RuntimeError("the toolkit could not build it")
            return kit.inference(arrays, data_format=["nchw"] * len(arrays))
        finally:
            kit.release()

    def run(path: str, feeds: dict[str, np.ndarray], outputs: list[str]) -> Any:
        if any(x.dtype == np.float64 or not x.ndim for x in feeds.values()):
            raise TypeError("it takes no input of float64, and none without an axis")
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
            with _logging_in(folder):
                results = simulate(path, list(feeds.values()))
            with open(os.path.join(folder, "log"), encoding="utf-8", errors="replace") as log:
                errors, on_cpu = read_rknn_log(log.read())
        if errors:
            raise RuntimeError(f"its compiler logged: {errors[0]}")
        return Placed(results, on_cpu)

    with tempfile.TemporaryDirectory() as folder:  # a first build imports much, which forks inherit
        onnx.save(onnx.parser.parse_model(_RELU), path := os.path.join(folder, "model.onnx"))
        run(path, {"x": np.ones((1, 2, 3, 4), np.float32)}, ["y"])
    return f"{importlib.metadata.version('rknn-toolkit2')} for {chip}", run


ADAPTERS = {
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "opencv": opencv,
    "tract": tract,
    "mnn": mnn,
    "litert": litert,
    "onnxruntime-web": onnxruntime_web,
    "qnn": qnn,
    "rknn": rknn,
}
