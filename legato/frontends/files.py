"""Models on disk. The format follows the extension, and every write is atomic."""

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from legato.errors import LegatoError, ModelError, warn
from legato.frontends import extensions, formats, sidecars, spooling
from legato.frontends.atomic import atomic_write, discard, is_special, real_path, require_writable
from legato.frontends.ledger import note_input, require_unread
from legato.frontends.reader import read_model
from legato.frontends.weights import Weights, clear_values, tensors_within
from legato.frontends.writer import store_inline, write_model
from legato.ir import Graph, Module, dtypes

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

INLINE_LIMIT = 2**31 - 2**27  # protocol buffers stop at 2 GB, and the nodes need room too
_ALIGNMENT = 4096
_CHUNK = 2**22
_SMALLEST_EXTERNAL = 1024  # in bytes. Shape inference elsewhere must be able to read shapes.


def load_module(source: Source, open_spool: Callable[[], BinaryIO] | None = None) -> Module:
    """With `open_spool`, a file's large inline weights are mapped from a copy in what it opens."""
    if isinstance(source, onnx.ModelProto):
        return read_model(source, Weights())
    if isinstance(source, bytes | bytearray | memoryview):
        return read_model(formats.parse(bytes(source), formats.BINARY), Weights())
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise LegatoError(f"a model is a path, bytes or an onnx.ModelProto, not a {kind}")
    path = Path(source)
    note_input(path)
    file_format = formats.format_of(path)
    if open_spool and file_format == formats.BINARY and (found := spooling.parse(path, open_spool)):
        proto, spool = found
        return read_model(proto, Weights(path, {spooling.LOCATION: spool}))
    try:
        proto = formats.parse(path.read_bytes(), file_format)
    except OSError as error:
        raise ModelError(f"cannot read it: {error.strerror}") from None
    return read_model(proto, Weights(path))


def weight_bytes(graph: Graph) -> int:
    arrays = [x.default for x in graph.inputs] + [x.value for x in graph.initializers]
    arrays += [value for node in graph.nodes for value in node.attrs.values()]
    inner = sum(weight_bytes(body) for node in graph.nodes for body in node.subgraphs())
    return inner + sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))


def _size(module: Module) -> int:
    functions = sum(function.ByteSize() for function in module.functions.values())
    return weight_bytes(module.graph) + functions + module.header.ByteSize()


def require_savable(path: Path, source: Path | None = None) -> None:
    """Fail before the work if the model that is made from `source` could not be saved."""
    require_writable(path, source)
    if is_litert(path):
        require_litert()
    else:
        extensions.require_extension(path, extensions.MODEL)


def is_litert(path: Path) -> bool:
    return path.suffix.lower() == ".tflite"


def require_litert() -> None:
    if importlib.util.find_spec("ai_edge_litert") is None:
        remedy = "Run `pip install ai-edge-litert`, which is Legato's extra `litert`"
        raise LegatoError(f"a .tflite file is written with LiteRT's own schema\n  {remedy}")


def save_module(module: Module, path: Path, external_data: bool | None = None) -> None:
    """Weights go to `<name>.data` if asked, if they came from such a file, or if they must."""
    file_format = formats.format_of(path)
    require_unread(path, module.weight_files)
    extensions.require_extension(path, extensions.MODEL)
    if external_data is None:
        is_usual = file_format == formats.BINARY and not is_special(path)
        external_data = is_usual and bool(module.weight_files)
        external_data = external_data or _size(module) > INLINE_LIMIT
    if external_data and is_special(path):
        raise LegatoError(f"cannot write {path}: a model with external data needs a regular file")
    real = real_path(path)
    old = sidecars.held_by(real)
    # The model that was read may still need its files, unless it is the one being replaced.
    taken = {file for file, owner in module.weight_files.items() if owner != real}
    if old or external_data:
        taken |= sidecars.named_in(real.parent, but_for=[real])
    if external_data:
        return _save_with_data(module, path, old - taken, taken)
    with atomic_write(path) as file:
        file.write(formats.serialize(write_model(module), file_format))
    _discard_all(old - taken)


def _discard_all(stale: set[Path]) -> None:
    for file in stale:
        with contextlib.suppress(OSError):
            discard(file)


def _with_tensors_outside(
    module: Module, file: BinaryIO, external: list[onnx.TensorProto]
) -> onnx.ModelProto:
    """Large tensors go to `file`, and are listed in `external`."""
    proto = write_model(module, lambda *entry: _store_outside(file, external, *entry))
    for message in (*proto.functions, *proto.training_info):
        for tensor in tensors_within(message, sparse=False):
            array = Weights().array(tensor)
            clear_values(tensor)
            _store_outside(file, external, array, tensor)
    return proto


def _save_with_data(module: Module, path: Path, stale: set[Path], taken: set[Path]) -> None:
    """The `stale` files go with the old model, and other models name those that are `taken`.

    Two files cannot be replaced at once. So the new model first names its data by a name that is
    not in use, and takes over the usual name only when the old model and its data are gone.
    """
    real = real_path(path)
    usual = sidecars.usual_name(real)

    def is_free() -> bool:
        return usual not in taken and not os.path.lexists(usual)

    data = usual if is_free() else sidecars.fresh_name(real)
    external: list[onnx.TensorProto] = []

    def commit(location: Path) -> None:
        for tensor in external:
            tensor.external_data[0].value = location.name
        with atomic_write(path) as file:
            file.write(formats.serialize(proto, formats.format_of(path)))

    with atomic_write(data) as file:
        proto = _with_tensors_outside(module, file, external)
        if real.exists():
            file.flush()
            os.fsync(file.fileno())
    try:
        commit(data)
    except BaseException:
        data.unlink()
        raise
    _discard_all(stale)
    if not external:
        return data.unlink()
    if real.parent != real_path(path.parent):
        warn(f"{path} is a link, so its weights are beside {real}")
    if is_free():
        with atomic_write(usual) as file, data.open("rb") as copy:  # onnx refuses hard links
            shutil.copyfileobj(copy, file, _CHUNK)
        commit(usual)
        data.unlink()
    elif data != usual:
        warn(f"another model may need {usual.name}, so the weights of {path} are in {data.name}")


def _store_outside(
    file: BinaryIO, external: list[onnx.TensorProto], array: np.ndarray, proto: onnx.TensorProto
) -> None:
    if array.nbytes < _SMALLEST_EXTERNAL or array.dtype == object:
        return store_inline(array, proto)
    if array.dtype in dtypes.ORDINARY:
        little = np.ascontiguousarray(array if np.little_endian else array.byteswap())
        data = little.reshape(-1).view(np.uint8).data
    else:  # which may pack several elements into a byte
        data = memoryview(onnx.numpy_helper.from_array(array).raw_data)
    file.write(bytes(-file.tell() % _ALIGNMENT))
    proto.dims.extend(array.shape)
    proto.data_type, proto.data_location = dtypes.to_onnx(array.dtype), proto.EXTERNAL
    for key, value in {"location": "", "offset": file.tell(), "length": len(data)}.items():
        proto.external_data.add(key=key, value=str(value))
    external.append(proto)
    file.write(data)
