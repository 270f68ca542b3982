"""Refuses a model that nests too deeply or expands too far, before any work is spent on it."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from legato.errors import ModelError, UnsupportedError
from legato.ir.limits import DEEPEST_NESTING, MOST_INLINED_NODES


class _Extent(NamedTuple):
    nodes: int  # once all calls are inlined
    depth: int


def require_within_limits(model: onnx.ModelProto) -> None:
    whole = _Measurer(model).measure(model.graph.node, 0)
    _require_depth(whole.depth)
    if model.functions and whole.nodes - len(model.graph.node) > MOST_INLINED_NODES:
        raise UnsupportedError(f"its functions expand to over {MOST_INLINED_NODES:,} nodes")


def _require_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise UnsupportedError(f"its subgraphs and functions nest over {DEEPEST_NESTING} deep")


class _Measurer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.called: dict[tuple[str, str, str], _Extent | None] = {}  # None while it is measured

    def measure(self, nodes: Iterable[onnx.NodeProto], level: int) -> _Extent:
        _require_depth(level)
        count = depth = 0
        for node in nodes:
            inner = [self.measure(a.g.node, level + 1) for a in node.attribute if a.HasField("g")]
            if (key := (node.domain, node.op_type, node.overload)) in self.functions:
                inner.append(self._call(key, level + 1))
            count += 1
            for extent in inner:
                count, depth = count + extent.nodes, max(depth, extent.depth + 1)
        return _Extent(count, depth)

    def _call(self, key: tuple[str, str, str], level: int) -> _Extent:
        if key not in self.called:
            self.called[key] = None
            self.called[key] = self.measure(self.functions[key].node, level)
        if (extent := self.called[key]) is None:
            raise ModelError(f"function '{key[1]}' calls itself, which ONNX does not allow")
        return extent
