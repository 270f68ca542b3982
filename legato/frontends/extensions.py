"""Nothing is written under the name of another format, which its readers would take it for."""

from pathlib import Path

import onnx

from legato.errors import LegatoError

MODEL, ARRAYS, PAGE, TARGET = ".onnx", ".npz", ".html", ".toml"

_SPELLINGS = {".htm": PAGE, ".zip": ARRAYS}
_KNOWN = {
    MODEL, ARRAYS, PAGE, TARGET,
    # Models of frameworks and engines.
    ".pt", ".pth", ".pt2", ".pte", ".ptl", ".torchscript", ".ckpt", ".safetensors", ".gguf",
    ".ggml", ".h5", ".hdf5", ".keras", ".tflite", ".lite", ".litertlm", ".caffemodel", ".pdmodel",
    ".pdiparams", ".pkl", ".pickle", ".joblib", ".pmml", ".engine", ".plan", ".trt", ".uff",
    ".mlmodel", ".mlmodelc", ".mlpackage", ".ort", ".xml", ".blob", ".mnn", ".ncnn", ".param",
    ".nnef", ".rknn", ".dlc", ".hef", ".om", ".kmodel", ".xmodel", ".bmodel", ".nb", ".mlir",
    ".vmfb", ".mxr", ".tmfile", ".mindir", ".armnn", ".circle", ".sentis",
    # Data, documents, code and archives.
    ".data", ".onnx_data", ".npy", ".mat", ".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".txt",
    ".md", ".pdf", ".yaml", ".yml", ".png", ".jpg", ".jpeg", ".svg", ".dot", ".wav", ".py",
    ".ipynb", ".c", ".h", ".cpp", ".js", ".wasm", ".so", ".dll", ".exe", ".tar", ".gz", ".tgz",
    ".bz2", ".xz", ".zst", ".7z",
}  # fmt: skip


def require_extension(path: Path, own: str) -> None:
    """A name without an extension will do, and so will one that no known format has."""
    suffix = path.suffix.lower()
    is_onnx = onnx.serialization.registry.get_format_from_file_extension(suffix) is not None
    named = MODEL if is_onnx else _SPELLINGS.get(suffix, suffix)
    if named != own and named in _KNOWN:
        cause = f"{path.suffix} is another format's extension"
        raise LegatoError(f"cannot write {path}: {cause}; end its name in {own}")
