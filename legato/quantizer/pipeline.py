"""The methods, in order. Each replaces some of the layers that those before it have left."""

from collections.abc import Callable
from dataclasses import replace

from legato.convert.driver import Conversion, convert
from legato.editing.restoring.ties import retied
from legato.errors import UnsupportedError
from legato.ir import Module, dtypes
from legato.lowerings.ranks import with_ranks_if_needed
from legato.quantized.formats import FORMATS
from legato.quantizer.blockwise.method import four_bit_weights
from legato.quantizer.integer.products import integer_products
from legato.quantizer.integer.stored import stored_bytes
from legato.quantizer.options import QuantizeOptions
from legato.quantizer.rewrite import Rewrite

METHODS: dict[str, list[Callable[[Rewrite], None]]] = {
    "int8": [integer_products, stored_bytes],
    "int4": [four_bit_weights, stored_bytes],
}
OPSETS = {"int8": 13, "int4": 21}  # the oldest that can say the result


def prepared(module: Module, options: QuantizeOptions) -> Module:
    """Typed and in float32, with its constants folded and its batch norms within their layers."""
    _refuse_quantized(module)
    stored = (x.stored for graph in module.graph.graphs() for x in graph.tensors())
    sizes = dict.fromkeys(dtypes.FLOATS, 0)
    for array in (array for array in stored if array is not None and array.dtype in sizes):
        sizes[array.dtype] += array.size
    how = Conversion(
        opset=max(module.opset, OPSETS[options.weights]),
        dims=options.dims or None,
        simplify=True,
        fuse=True,
        inference=True,
    )
    if sum(sizes.values()) > 2 * sizes[dtypes.FLOAT32]:
        module = convert(module, Conversion(dtype=dtypes.FLOAT32))[0]
    module = with_ranks_if_needed(module, lambda each: convert(retied(each), how)[0])
    return replace(module, graph=module.graph.pruned())


def _refuse_quantized(module: Module) -> None:
    for node in module.graph.pruned().walk():
        if node.op in FORMATS:
            raise UnsupportedError(
                f"it is quantized already: {node.label} is a {node.op_type}; start from the float "
                "model, or make one by `legato convert --dequantize`"
            )
