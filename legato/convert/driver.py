"""The steps of a conversion, in order.

Those that run the model are imported late, since the runtime loads slowly.
"""

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from legato.convert import border, codes
from legato.convert.cache.ends import DecoderEnds
from legato.convert.cache.fixing import with_fixed_cache
from legato.convert.folding import simplified, with_sizes
from legato.convert.fuse.fuser import fused
from legato.convert.normalizing import Normalization, normalized
from legato.convert.precision import converter
from legato.convert.precision.delicate import Reasons, keeping_width, needing_float32
from legato.convert.samples import Samples
from legato.data.metadata import with_normalized_inputs
from legato.errors import LegatoError, UnsupportedError, warn
from legato.ir import Arrays, DType, Graph, Module, dtypes, schemas
from legato.ir.feeds import FeedCheck, require_known
from legato.legalize.driver import carry_out, plan
from legato.legalize.legality import Request
from legato.legalize.targets.target import BUILT_IN
from legato.lowerings import registry
from legato.lowerings.lowerer import Lowerer
from legato.vmap.inputs import with_samples

Kept = dict[str, list[str]]  # by reason, the nodes that stay in float32


@dataclass(frozen=True)
class Conversion:
    opset: int | None = None
    dims: Mapping[str, int] | None = None
    free: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    dtype: DType | None = None
    io_dtype: bool = False  # whether floating-point inputs and outputs take `dtype` too
    simplify: bool = False
    inputs: Arrays | None = field(default=None, compare=False)  # to measure on, for `dtype`
    keep: Sequence[str] | None = None
    start: Sequence[str] | None = None
    rename: Mapping[str, str] | None = None
    retype: Mapping[str, DType] | None = None
    fuse: bool = False
    dequantize: bool = False
    vmap: Sequence[str] | None = None
    inference: bool = False
    channels_last: Sequence[str] | None = None
    normalize: Mapping[str, Normalization] | None = None
    cache_length: int | None = None
    codes: bool = False  # whether `retype` gives a quantized input or output its codes

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in dtypes.FLOATS:
            choices = "float16, bfloat16, float32 or float64"
            raise LegatoError(f"cannot convert to {self.dtype}; choose {choices}")
        if self.io_dtype and self.dtype is None:
            raise LegatoError("--io-dtype needs --dtype")
        if self.codes and not self.retype:
            raise LegatoError("--codes needs --retype")
        if self.keep and self.dtype is None:
            raise LegatoError("--keep needs --dtype")
        if self.vmap and (self.channels_last or self.normalize or self.cache_length is not None):
            flags = "--channels-last, --normalize or --cache-length"
            raise LegatoError(f"--vmap moves the axes that {flags} go by; convert in two steps")
        for name, dtype in (self.retype or {}).items():
            if dtype not in dtypes.ORDINARY:
                raise LegatoError(f"cannot give '{name}' the type {dtype}")

    @property
    def folds(self) -> bool:
        """Whether it may fold constants, share equal nodes or drop an exporter's notes."""
        steps = self.dims, self.free, self.simplify, self.fuse, self.vmap, self.dtype is not None
        return any(steps) or self.cache_length is not None


def convert(source: Module, how: Conversion) -> tuple[Module, Kept]:
    module = border.cut(source, how.start or (), how.outputs or ())
    _refuse_unknown_ops(module.graph)
    if how.dtype is None and how == Conversion():  # NumPy takes None to equal float64
        return module, {}
    job = plan(module, BUILT_IN["onnx"], how.opset, only=())
    module = _prepared(module, job, how)
    if how.inference:
        from legato.autodiff.switches import InferenceMode

        module = replace(module, graph=InferenceMode(module).rebuild(module.graph))
    if how.dims:
        module = with_sizes(module, how.dims, _axes_of_cache(module.graph, how))
    if how.free:
        from legato.convert.free.freeing import with_free_axes

        module = with_free_axes(module, how.free)
    if how.dequantize:
        module = _dequantized(module)
    if how.simplify:
        module = simplified(module)
    if how.fuse:
        module = fused(border.unlisted(module, dtypes.FLOATS), job.opset)
    if how.vmap:
        module = with_samples(module, how.vmap)
    if how.dtype is None:
        module, kept = carry_out(module, job)[0], Kept()
    else:
        module, kept = _in_dtype(module, job, how, _samples(source.graph, module.graph, how))
    return _with_new_border(module, job, how), kept


def _prepared(module: Module, job: Request, how: Conversion) -> Module:
    """With its functions inlined and its weights apart, if a step will rewrite what they hold."""
    rewrites_weights = how.free or how.fuse or how.dequantize or how.dtype is not None
    if rewrites_weights and module.functions:
        module = carry_out(module, replace(job, inlines=True))[0]
    if rewrites_weights or how.simplify:
        module = replace(module, graph=module.graph.with_weights_apart())
    return module


def _axes_of_cache(graph: Graph, how: Conversion) -> Container[tuple[str | None, int]]:
    """Those that `--cache-length` sets, even if they have the name of the new tokens' axis."""
    return () if how.cache_length is None else DecoderEnds.of(graph).growing_axes().items()


def _dequantized(module: Module) -> Module:
    from legato.convert.dequantizing import dequantized

    module = dequantized(border.unlisted(module, dtypes.ORDINARY))
    if all(node.op != "QuantizeLinear" for node in module.graph.walk()):
        return module
    # One is left where an output is an integer.
    return carry_out(module, plan(module, BUILT_IN["primitives"], only=["QuantizeLinear"]))[0]


def _with_new_border(module: Module, job: Request, how: Conversion) -> Module:
    job = replace(job, opset=module.opset)
    if how.cache_length is not None:
        module = carry_out(with_fixed_cache(module, how.cache_length), job)[0]
    moved = _with_channels_first(module.graph, how.channels_last or ())
    if how.normalize:
        module = carry_out(normalized(module, how.normalize), job)[0]
    if moved:
        module = carry_out(module, job, functools.partial(border.ChannelsLast, wanted=moved))[0]
    if how.retype:
        if how.codes:
            codes.warn_of_casts(module.graph, how.retype, how.normalize or ())
        converter.require_narrow_ends(module, how.retype, "leave it out of --retype")
        retyping = codes.RetypingToCodes if how.codes else border.Retyping
        module = carry_out(module, job, functools.partial(retyping, wanted=how.retype))[0]
    if how.rename:
        module = replace(module, graph=border.renamed(module.graph, how.rename))
    records = {name: {"mean": x.mean, "std": x.std} for name, x in (how.normalize or {}).items()}
    return with_normalized_inputs(module, records, how.rename or {})


def _with_channels_first(graph: Graph, names: Sequence[str]) -> list[str]:
    done = [name for name in names if border.has_channels_last(graph, name)]
    for name in done:
        warn(f"'{name}' has its channels last already, and stays as it is")
    return [name for name in names if name not in done]


def _samples(source: Graph, cut: Graph, how: Conversion) -> Arrays:
    """For the graph as it is before its border changes."""
    changes = how.rename or {}, how.channels_last or (), how.normalize or {}
    samples = Samples(cut, how.inputs or {}, *changes).for_source()
    known = dict.fromkeys([*(str(x.name) for x in source.inputs), *(how.start or ())])
    require_known("input", samples, known)
    return samples


def _in_dtype(
    module: Module, job: Request, how: Conversion, samples: Arrays
) -> tuple[Module, Kept]:
    dtype = how.dtype
    assert dtype is not None

    def converted(typed: Module, wide: Reasons, io_dtype: bool = False) -> Module:
        opset = job.opset
        if how.opset is None and dtype == dtypes.BFLOAT16:  # which old opsets lack
            opset = converter.lowest_opset(typed, dtype, wide)
        builder = functools.partial(
            converter.Converter, dtype=dtype, io_dtype=io_dtype, wide=wide, exact=exact
        )
        return carry_out(typed, replace(job, opset=opset), builder)[0]

    if not how.io_dtype:
        module = border.unlisted(module, dtypes.FLOATS, samples)
    module = carry_out(module, job)[0]  # which gives it types
    graph, is_half = module.graph, dtype in dtypes.HALVES
    if how.io_dtype:
        remedy = "leave out --io-dtype, and give the others their type by --retype"
        converter.require_narrow_ends(module, converter.float_ends(graph, dtype), remedy)
    exact = {} if dtype == dtypes.FLOAT64 else keeping_width(graph, dtypes.FLOAT64, dtypes.FLOAT32)
    wide = _too_fine_for(dtype, graph) if is_half else {}
    wide |= converter.named(graph, how.keep or ())
    if is_half and how.inputs is not None:
        from legato.convert.precision.measuring import measured

        inputs = {str(x.name): x for x in graph.inputs}
        feeds = FeedCheck(inputs)({name: x for name, x in samples.items() if name in inputs})
        wide = measured(module, dtype, wide, feeds, converted)
    wide |= {node: f"it stays in float64, since {cause}" for node, cause in exact.items()}
    return converted(module, wide, how.io_dtype), _by_reason(graph, wide)


def _too_fine_for(half: DType, graph: Graph) -> Reasons:
    found: Reasons = {}
    for dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        found |= keeping_width(graph, dtype, half)
    return found | needing_float32(graph) | converter.unmovable(graph, half)


def _by_reason(graph: Graph, wide: Reasons) -> Kept:
    origins: dict[str, dict[str, None]] = {}
    for node in filter(converter.computes_floats, graph.walk()):
        if node in wide:
            origins.setdefault(wide[node], {})[node.origin] = None
    return {reason: list(names) for reason, names in origins.items()}


def _refuse_unknown_ops(graph: Graph) -> None:
    unknown = [
        f"{node.label}: {Lowerer.lacks_rule(node)}"
        for node in graph.walk()
        if not node.domain and not schemas.schema(node.op) and not registry.rules_for(node.op)
    ]
    if unknown:
        raise UnsupportedError("\n  ".join(unknown))
