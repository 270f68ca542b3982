"""The methods, in order. Each replaces some of the layers that those before it have left."""

from collections.abc import Callable
from dataclasses import replace

from legato.convert.driver import Conversion, convert
from legato.editing.restoring.ties import retied
from legato.errors import LegatoError, UnsupportedError
from legato.ir import Module, dtypes
from legato.legalize.driver import legalized, require_fixed_shapes
from legato.legalize.targets.target import Target
from legato.lowerings.ranks import with_ranks_if_needed
from legato.quantized.formats import FORMATS
from legato.quantizer.blockwise.method import four_bit_weights
from legato.quantizer.integer.products import integer_products
from legato.quantizer.integer.stored import stored_bytes
from legato.quantizer.options import QuantizeOptions
from legato.quantizer.rewrite import Rewrite
from legato.quantizer.whole.biases import with_gemms
from legato.quantizer.whole.method import every_tensor

METHODS: dict[str, list[Callable[[Rewrite], None]]] = {
    "int8": [integer_products, every_tensor, stored_bytes],
    "int4": [four_bit_weights, stored_bytes],
}
OPSETS = {"int8": 13, "int4": 21}  # the oldest that can say the result
_WIDE_OPSET = 21  # which has codes of 16 bits, and Gelu as one op


def widths(options: QuantizeOptions, target: Target, has_data: bool) -> list[int]:
    """The bits of activations that are to be tried, in order. None are if they stay float."""
    if not has_data or options.weights != "int8" or options.activations == "float":
        return []
    has = [bits for bits in target.scheme.widths if bits == 8 or target.max_opset >= _WIDE_OPSET]
    if options.activations is None and has:
        return has if target.scheme.covers_all else has[:1]
    bits = 8 if options.activations == "int8" else 16
    if bits not in has:
        raise LegatoError(f"target '{target.name}' has no activations of {bits} bits")
    return [bits]


def prepared(module: Module, options: QuantizeOptions, target: Target, bits: list[int]) -> Module:
    """Typed and in float32, with its constants folded and its batch norms within their layers.

    If every node is to get pairs, it is legal already, so that all its tensors are calibrated.
    """
    covers_all = bool(bits) and target.scheme.covers_all
    needs_gelu = target.has("Gelu") and not target.has("Erf") and target.max_opset >= _WIDE_OPSET
    opset = _WIDE_OPSET if covers_all or needs_gelu or 16 in bits else OPSETS[options.weights]
    _refuse_quantized(module)
    stored = (x.stored for graph in module.graph.graphs() for x in graph.tensors())
    sizes = dict.fromkeys(dtypes.FLOATS, 0)
    for array in (array for array in stored if array is not None and array.dtype in sizes):
        sizes[array.dtype] += array.size
    how = Conversion(
        opset=max(module.opset, opset),
        dims=options.dims or None,
        simplify=True,
        fuse=True,
        inference=True,
    )
    if sum(sizes.values()) > 2 * sizes[dtypes.FLOAT32]:
        module = convert(module, Conversion(dtype=dtypes.FLOAT32))[0]
    module = with_ranks_if_needed(module, lambda each: convert(retied(each), how)[0])
    if covers_all:
        module = legalized(with_gemms(module), target)
    elif target.static_shapes:
        require_fixed_shapes(module, target)
    return replace(module, graph=module.graph.pruned())


def _refuse_quantized(module: Module) -> None:
    for node in module.graph.pruned().walk():
        if node.op in FORMATS:
            raise UnsupportedError(
                f"it is quantized already: {node.label} is a {node.op_type}; start from the float "
                "model, or make one by `legato convert --dequantize`"
            )
