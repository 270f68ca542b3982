"""The binary and text formats, and telling a user what a file is when it is no model."""

import codecs
import textwrap
import warnings
from pathlib import Path

import onnx
import webencodings
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, EncodeError

from legato.errors import ModelError, UnsupportedError, warn

BINARY = "protobuf"
_UNREADABLE = (
    DecodeError, json_format.ParseError, text_format.ParseError, onnx.parser.ParseError,
    RuntimeError, ValueError, IndexError, TypeError,
)  # fmt: skip
_EXPORT = "export the model to ONNX first"
_CHECKPOINT = f"a PyTorch checkpoint or another pickle; {_EXPORT}, with torch.onnx.export"
_PAGE = "an HTML page; download the raw file, not the page that shows it"
# How other files begin, in lower case. The number is the offset.
_IMPOSTORS = {
    (0, b"version https://git-lfs"): "a Git LFS pointer; fetch the file with 'git lfs pull'",
    (0, b"<!doctype html"): _PAGE,
    (0, b"<html"): _PAGE,
    (0, b"<?xml"): "XML, perhaps a server's error page; download the file again",
    (0, b"pk\x03\x04"): f"a zip archive, as a PyTorch checkpoint is; unpack it, or {_EXPORT}",
    (0, b"\x1f\x8b"): "compressed with gzip; unpack it",
    (0, b"\x89hdf"): f"an HDF5 file, as from Keras; {_EXPORT}",
    (0, b"gguf"): f"a GGUF file; {_EXPORT}",
    (4, b"tfl3"): f"a TensorFlow Lite model; {_EXPORT}",
    (4, b"ortm"): "in onnxruntime's own .ort format; use the .onnx file that it was made from",
    (5, b'\0\0\0{"'): f"a safetensors file, which holds only weights; {_EXPORT}",
    **{(0, bytes([0x80, protocol])): _CHECKPOINT for protocol in range(2, 6)},
}


def format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or BINARY


def decode(data: bytes) -> str:
    """UTF-8, or what Windows tools write: that or UTF-16 after a byte-order mark."""
    return webencodings.decode(data, webencodings.UTF8, errors="strict")[0]


def impostor(data: bytes) -> str | None:
    """What a file is, by its first bytes, if it is one that users mistake for a model."""
    start = data[:256].removeprefix(codecs.BOM_UTF8).lower()
    for (offset, magic), what in _IMPOSTORS.items():
        if (start if offset else start.lstrip()).startswith(magic, offset):
            return what
    return None


def parse(data: bytes, file_format: str) -> onnx.ModelProto:
    if not data:
        raise ModelError("the file is empty")
    if what := impostor(data):
        raise ModelError(f"it is not an ONNX model but {what}")
    try:
        with warnings.catch_warnings(action="ignore"):  # that the textual format is experimental
            serializer = onnx.serialization.registry.get(file_format)
            content = data if file_format == BINARY else decode(data).encode()
            return serializer.deserialize_proto(content, onnx.ModelProto())
    except _UNREADABLE as error:
        if file_format != BINARY:
            what = f"a model in the {file_format} format that its extension names"
            raise ModelError(f"it is not {what}: {_complaint(error)}") from error
        is_large = len(data) >= 2**31
        cause = "past the 2 GB that one file can hold" if is_large else "truncated; fetch it again"
        raise ModelError(f"it is not an ONNX model, or it is {cause}") from error


def _complaint(error: Exception) -> str:
    """A parser's message, which says where it stopped, and may go on to quote a whole weight."""
    match error.args:
        case [bytes(text)]:
            return textwrap.shorten(text.decode(errors="replace"), 200)
    return textwrap.shorten(str(error), 200)


def serialize(proto: onnx.ModelProto, file_format: str) -> bytes:
    try:
        data = onnx.serialization.registry.get(file_format).serialize_proto(proto)
    except (EncodeError, ValueError) as error:
        raise UnsupportedError(f"it does not fit in one file: {error}") from error
    if file_format == "onnxtxt":
        _check_textual(proto, data)
    return data


def _check_textual(proto: onnx.ModelProto, text: bytes) -> None:
    """ONNX's printer rounds floats and cannot spell everything, so read back what it wrote."""
    try:
        again = parse(text, "onnxtxt")
    except ModelError:
        raise UnsupportedError(
            "ONNX's textual syntax cannot say it; use .textproto or .json"
        ) from None
    if _values(again.graph) != _values(proto.graph):
        warn("ONNX's textual syntax rounds some of its numbers; .textproto and .json keep them")


def _values(graph: onnx.GraphProto) -> list[object]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(a.t for a in attributes if a.HasField("t"))]
    inline = (t for t in tensors if t.data_location != t.EXTERNAL and t.data_type != t.STRING)
    return [onnx.numpy_helper.to_array(t).tobytes() for t in inline] + [a.f for a in attributes]
