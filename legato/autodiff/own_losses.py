"""A loss that is a user's function: what its parameters ask for, and the types of its inputs."""

import contextlib
import inspect
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from legato.autodiff.losses import class_axis
from legato.errors import LegatoError, ModelError
from legato.ir import Dim, Expr, Graph, Node, Tensor, dims, dtypes, needed, traits
from legato.lowerings.lowerer import Lowerer
from legato.lowerings.registry import about_rule
from legato.lowerings.validity import check_types

Function = Callable[..., Any]
LabelType = tuple[dtypes.DType, Sequence[Dim]]

_TYPE = re.compile(r"\s*(?:\w+\.)?(?P<dtype>\w+)\s*(?:\[(?P<shape>[\w\s,]+)\])?\s*")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Declared(NamedTuple):
    """What a parameter's annotation says: `int`, `float`, `bool` or a type like "int64[n, 5]"."""

    dtype: dtypes.DType | None = None
    shape: tuple[Dim, ...] | None = None  # after the batch

    def types(self, y: Tensor, shapes: Iterable[Sequence[Dim]]) -> list[LabelType]:
        """The types that it leaves of `shapes`. Without a dtype, that of `y`."""
        dtype = y.dtype if self.dtype is None else self.dtype
        allowed = shapes if self.shape is None else [(*y.shape[:1], *self.shape)]
        return [(dtype, shape) for shape in dict.fromkeys(map(tuple, allowed))]


class Parameters(NamedTuple):
    """Those of a function, after the builder and the output."""

    labels: Declared | None  # None if it takes none
    tensors: dict[str, str]  # for each that is named after an input or an output, that one's name
    further: dict[str, Declared]  # the others, which become inputs

    def further_types(self, y: Tensor) -> dict[str, LabelType]:
        """Unless it is declared otherwise, each has a float for each sample."""
        return {name: each.types(y, [y.shape[:1]])[0] for name, each in self.further.items()}


def read_parameters(function: Function, graph: Graph, scored: Container[str]) -> Parameters:
    """The third is for the labels, unless it is named after an input or another output."""
    names = [*(x.name for x in graph.inputs if x.default is None), *(y.name for y in graph.outputs)]
    ends = {re.sub(r"\W", "_", name): name for name in names if name}
    ends |= {name: name for name in names if name}
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return Parameters(Declared(), {}, {})
    if any(each.kind is each.VAR_POSITIONAL for each in parameters[:3]):
        return Parameters(Declared(), {}, {})
    labels, rest = None, parameters[2:]
    is_positional = rest and rest[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    if is_positional and (rest[0].name not in ends or ends[rest[0].name] in scored):
        labels = _declared(rest.pop(0))
    rest = [each for each in rest if each.kind in _BY_NAME]
    required = [each for each in rest if each.name not in ends and each.default is each.empty]
    return Parameters(
        labels,
        {each.name: ends[each.name] for each in rest if each.name in ends},
        {each.name: _declared(each) for each in required},
    )


def _declared(parameter: inspect.Parameter) -> Declared:
    """Any other annotation, such as `Tensor`, says nothing."""
    note = parameter.annotation
    text = note.strip("'\"") if isinstance(note, str) else getattr(note, "__name__", "")
    parts = _TYPE.fullmatch(text)
    if parts is None or not re.fullmatch(r"bool_?|u?int\d*|float\d*", parts["dtype"]):
        return Declared()
    try:
        dtype = None if parts["dtype"] == "float" else np.dtype(parts["dtype"])
    except TypeError:
        raise LegatoError(f"the parameter '{parameter.name}' has the unknown type {text}") from None
    dtype = dtypes.INT64 if parts["dtype"] == "int" else dtype
    if parts["shape"] is None:
        return Declared(dtype)
    sizes = [size.strip() for size in parts["shape"].split(",")[1:]]
    return Declared(dtype, tuple(int(n) if n.isdecimal() else dims.named(n) for n in sizes))


def called(
    function: Function,
    parameters: Parameters,
    y: Tensor,
    labels: Tensor | None,
    by_name: Mapping[str, Tensor],
) -> Tensor:
    """Its scalar. Within it, operands of different dtypes are promoted."""
    positional = [] if parameters.labels is None else [labels]
    with about_rule(function), y.g.promoting(y.dtype):
        value = function(y.g, y, *positional, **by_name)
    if not isinstance(value, Tensor) or not value.is_float or value.known_shape not in ((), (1,)):
        name = getattr(function, "__name__", "function")
        raise LegatoError(f"the loss {name}() must return a float scalar, not {value!r}")
    return value.reshape()


def tried_labels(
    function: Function, parameters: Parameters, y: Tensor, named: Mapping[str, Tensor]
) -> tuple[LabelType, bool]:
    """The type of labels that suits a function best, and whether it reads them.

    Of the types that it works with, that is the first that needs the fewest promotions.
    """
    kinds, found = _label_types(parameters.labels or Declared(), y), []
    others = parameters.further_types(y)
    others |= {key: (named[x].dtype, named[x].shape) for key, x in parameters.tensors.items()}
    for kind in kinds:
        g: Any = _Trial(y.g.module)  # type: ignore[attr-defined]
        scores = g.input(None, dtypes.accumulator(y.dtype), y.shape)
        labels, by_name = g.stand_in(kind), {key: g.stand_in(each) for key, each in others.items()}
        with contextlib.suppress(LegatoError):
            value = called(function, parameters, scores, labels, by_name)
            found.append((g.promotions, kind, labels in needed(g.nodes, [value])[1]))
            if not g.promotions:
                break
    return min(found, key=lambda each: each[0])[1:] if found else (kinds[0], True)


def _label_types(declared: Declared, y: Tensor) -> list[LabelType]:
    """The likeliest first."""
    classes = dims.replaced(y.shape, class_axis(y, None)) if y.rank > 1 else y.shape
    last = y.shape[:-1] if y.rank > 1 else y.shape
    shapes = [classes, y.shape, last, y.shape[:1]]
    if declared.dtype is not None and declared.dtype not in dtypes.FLOATS:
        return declared.types(y, shapes)
    like, *floats = declared.types(y, [y.shape, *shapes])
    integers = Declared(dtypes.INT64).types(y, shapes) if declared == Declared() else []
    return [like, *floats, *integers]


class _Trial(Lowerer):
    """It refuses at once the nodes that only a run would."""

    promotions = 0

    def stand_in(self, kind: LabelType) -> Tensor:
        dtype, shape = kind
        return self.input(
            None, dtypes.accumulator(dtype) if dtype in dtypes.FLOATS else dtype, shape
        )

    def promoted(self, x: Tensor, dtype: dtypes.DType) -> Tensor:
        self.promotions += x.dtype != dtype
        return super().promoted(x, dtype)

    def attach(self, node: Node) -> None:
        check_types(node)
        if node.op in traits.ELEMENTWISE:
            shapes = [x.shape[::-1] for x in node.inputs if x is not None]
            for sizes in zip(*filter(None, shapes)):
                if any(isinstance(n, Expr) for n in sizes) and {
                    n for n in sizes if isinstance(n, int)
                } - {1}:
                    raise ModelError("a free size meets a fixed one")
        super().attach(node)
