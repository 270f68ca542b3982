"""Parses a binary model without its large weights, which are copied straight to another file.

Protocol buffers would hold each weight three times: as read, as parsed, and as an array. So this
follows the wire format down to the `raw_data` of the main graph's initializers, and leaves all
else to the parser. Those tensors come out as external data at `LOCATION`.
"""

import math
import mmap
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from legato.ir import dtypes

LOCATION = "\0"  # no file has that name
SMALLEST_WEIGHT, SMALLEST_TOTAL = 2**15, 2**23  # bytes that are worth a mapping

_CHUNK = 2**20
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # the wire types
_ITEMSIZES = {dtypes.to_onnx(dtype): np.dtype(dtype).itemsize for dtype in dtypes.ORDINARY}


def parse(
    path: Path, open_spool: Callable[[], BinaryIO]
) -> tuple[onnx.ModelProto, np.ndarray] | None:
    """The model, and a mapping of the spool. None if it is small, or if anything goes wrong.

    The ordinary parser then reads it, or says why it cannot.
    """
    try:
        if sys.byteorder != "little" or (size := path.stat().st_size) < SMALLEST_TOTAL:
            return None
        with path.open("rb") as file, open_spool() as spool:
            model = _Parser(file, spool).model(range(size))
            spool.flush()
            data = np.asarray(np.memmap(spool, np.uint8, "r")) if spool.tell() else np.empty(0)
            return model, data
    except (DecodeError, OSError):
        return None


class _Parser:
    """A message may be merged piece by piece. Each is a range of the file."""

    def __init__(self, file: BinaryIO, spool: BinaryIO) -> None:
        self._file, self._spool = file, spool

    def model(self, whole: range) -> ModelProto:
        model = ModelProto()
        for graph in self._merge_around(model, whole, ModelProto.GRAPH_FIELD_NUMBER):
            for part in self._merge_around(model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
                self._tensor(model.graph.initializer.add(), part)
        return model

    def _tensor(self, tensor: TensorProto, whole: range) -> None:
        raw = list(self._merge_around(tensor, whole, TensorProto.RAW_DATA_FIELD_NUMBER))
        size = math.prod(tensor.dims) * _ITEMSIZES.get(tensor.data_type, 0)
        is_plain = not (tensor.data_location or tensor.external_data or tensor.HasField("segment"))
        if not is_plain or tensor.HasField("raw_data") or [len(x) for x in raw] != [size]:
            tensor.ParseFromString(self._read(whole))
            return
        offset = self._spool.seek(-self._spool.tell() % mmap.PAGESIZE, 1)
        for start in range(0, size, _CHUNK):
            self._spool.write(self._read(raw[0][start : start + _CHUNK]))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": LOCATION, "offset": offset, "length": size}.items():
            tensor.external_data.add(key=key, value=str(value))

    def _merge_around(self, message: Message, whole: range, number: int) -> Iterator[range]:
        """Merge all but the large fields of that number, whose contents it yields in their turn."""
        merged = start = whole.start
        while start < whole.stop:
            key, content = self._field(start)
            if content.stop > whole.stop:
                raise DecodeError
            if key == (number, _DELIMITED) and len(content) >= SMALLEST_WEIGHT:
                message.MergeFromString(self._read(range(merged, start)))
                yield content
                merged = content.stop
            start = content.stop
        message.MergeFromString(self._read(range(merged, whole.stop)))

    def _field(self, start: int) -> tuple[tuple[int, int], range]:
        """Its number and wire type, and its content."""
        self._file.seek(start)
        _, wire_type = key = divmod(self._varint(), 8)
        if wire_type == _DELIMITED:
            length = self._varint()
        elif wire_type == _VARINT:
            self._varint()
            length = 0
        elif not (length := _FIXED_BYTES.get(wire_type, 0)):
            raise DecodeError
        return key, range(self._file.tell(), self._file.tell() + length)

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            byte = int.from_bytes(self._file.read(1) or b"\x80")
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise DecodeError

    def _read(self, part: range) -> bytes:
        self._file.seek(part.start)
        if len(data := self._file.read(len(part))) < len(part):
            raise DecodeError
        return data
