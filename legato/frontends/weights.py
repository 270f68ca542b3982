"""Stored tensors as arrays. External data is mapped, not read."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from legato.errors import ModelError
from legato.frontends import formats
from legato.frontends.ledger import note_input
from legato.host.mapping import mapped
from legato.ir import dtypes

_LARGEST_DENSIFIED = 2**33  # elements


def tensors_within(message: Message, sparse: bool = True) -> Iterator[onnx.TensorProto]:
    """Wherever they sit. With `sparse`, the values and indices of sparse tensors too."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif sparse or not isinstance(message, onnx.SparseTensorProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for part in [value] if isinstance(value, Message) else value:
                    yield from tensors_within(part, sparse)


def clear_values(proto: onnx.TensorProto) -> None:
    """Leave only its name and notes."""
    for field, _ in proto.ListFields():
        if field.name not in ("name", "doc_string", "metadata_props"):
            proto.ClearField(field.name)


class Weights:
    """Reads the tensors of the model at `path`, or of one that has no file."""

    def __init__(
        self, path: Path | None = None, mapped: dict[str, np.ndarray] | None = None
    ) -> None:
        """`mapped` has the bytes of locations that need not be looked for."""
        self.path = path
        self.files: dict[Path, Path] = {}  # as `Module.weight_files`
        self._mapped = mapped or {}

    def array(self, proto: onnx.TensorProto | onnx.SparseTensorProto) -> np.ndarray:
        name = proto.values.name if isinstance(proto, onnx.SparseTensorProto) else proto.name
        try:
            if min(proto.dims, default=0) < 0:
                raise ValueError(f"its shape is {list(proto.dims)}")
            if isinstance(proto, onnx.SparseTensorProto):
                return self._densified(proto)
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(proto)
            return numpy_helper.to_array(proto)
        except (LookupError, OverflowError, TypeError, ValueError) as error:
            raise ModelError(f"tensor '{name}' is damaged: {error}") from error

    def embed(self, message: Message) -> None:
        """Read in the external data of a part of the model that is kept as a message."""
        for proto in tensors_within(message):
            if proto.data_location == proto.EXTERNAL:
                array = self.array(proto)
                clear_values(proto)
                proto.MergeFrom(numpy_helper.from_array(array))

    def _densified(self, proto: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.array(proto.values), self.array(proto.indices)
        if math.prod(proto.dims) > _LARGEST_DENSIFIED:
            raise ModelError(f"the sparse tensor '{proto.values.name}' is too large to fill in")
        dense = np.zeros(tuple(proto.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def _external(self, proto: onnx.TensorProto) -> np.ndarray:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, offset = entries["location"], int(entries.get("offset", 0))
        dtype, shape = dtypes.from_onnx(proto.data_type), tuple(proto.dims)
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        data, ordinary = self._mapped[location], dtype in dtypes.ORDINARY
        stored = int(entries.get("length", len(data) - offset))
        length = math.prod(shape) * dtype.itemsize if ordinary else stored
        if offset < 0 or offset + length > len(data):
            what = (
                formats.impostor(data[:256].tobytes())
                or f"too short for '{proto.name}'; fetch it again"
            )
            raise ModelError(f"the weights file '{location}' is {what}")
        if stored < length:
            raise ValueError(f"it has {stored} bytes where its shape needs {length}")
        data = data[offset : offset + length]
        if ordinary:
            return data.view(dtype).reshape(shape)
        packed = onnx.TensorProto(dims=shape, data_type=proto.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _map(self, location: str) -> np.ndarray:
        file = self._locate(location)
        note_input(file)
        try:
            return mapped(file)
        except OSError as error:
            raise ModelError(
                f"cannot read the weights file '{location}': {error.strerror}"
            ) from None

    def _locate(self, location: str) -> Path:
        """A model may only name files in its own folder, be that the given one or the real one."""
        if self.path is None:
            raise ModelError(f"its weights are in '{location}', so load it by its path")
        if Path(location).anchor or ".." in location.replace("\\", "/").split("/"):
            cause = "is not within the model's folder; export the model again beside its weights"
            raise ModelError(f"the weights file '{location}' {cause}")
        folders = [self.path.parent.resolve(), self.path.resolve().parent]
        for file in (folder / location for folder in folders):
            if os.path.isfile(file):
                if any(file.resolve().is_relative_to(folder) for folder in folders):
                    self.files[file.resolve()] = self.path.resolve()
                    return file
                cause = "links out of the model's folder; put a copy of it there"
                raise ModelError(f"the weights file '{location}' {cause}")
        raise ModelError(f"the weights file '{location}' is missing; keep it beside the model")
