"""What exporters say of the arrays that they store: in so many words, or by the names they give."""

import re
from typing import Any

import onnx

from legato.ir import Graph, Module, Node, Tensor

_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FX_NODE = "pkg.torch.onnx.fx_node"  # the call that a node came from, with its arguments
_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules around a node, outermost first, then its name
_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'", re.MULTILINE)

# What PyTorch, Keras and Paddle call the parameters of their layers.
_PARAMETER = re.compile(
    r"(^|[./_])(weight|bias|gamma|beta|gain|kernel)(_\w+|\d*)(:\d+)?$"
    r"|(^|\.)[wWb]$|^[wWb]\d+$|\.[wb]_0$"
)
# What they call the arrays that they keep beside those.
_BUFFER = re.compile(
    r"(^|[./_])(running_(mean|var)|moving_(mean|variance)|inv_freq|(cos|sin)_cached?|buffer"
    r"|(?<!log_)std|eps|epsilon|mask)(:\d+)?$|(^|\.)((pixel|img|image|input|output|x|y)_)?mean$"
)
_GENERATED = re.compile(
    r"^(_v_|val_|value_)?\d+$|^(onnx::|p2o\.|auto\.|ortshared_)|(?i:const)|cst\d*$|tmp_\d+$"
    r"|_output(_\d+)*$|[./](ones|zeros|[fF]ill|full)(_like)?(_\d+)?(:\d+)?$"
)
# What PyTorch's older exporter and Legato call a Constant node's result, wherever it is stored now,
# and what TensorFlow calls a constant operand.
_LITERAL = re.compile(r"(^|/)Constant(_\d+)?_output(_\d+)*$|/[xy]:\d+$")
_PATH = re.compile(r"(\w+\.)+[A-Za-z]\w*|.*(temperature|logit_scale|logit_bias)|weight|bias|gain")


def is_parameter_name(name: str) -> bool:
    return bool(_PARAMETER.search(name)) and not is_buffer_name(name)


def is_variable_name(name: str) -> bool:
    """Whether it was a variable of TensorFlow, as weights are, and moving statistics too."""
    return "ReadVariableOp" in name


def is_buffer_name(name: str) -> bool:
    return bool(_BUFFER.search(name))


def is_generated_name(name: str) -> bool:
    return bool(_GENERATED.search(name))


def is_literal_name(name: str) -> bool:
    return bool(_LITERAL.search(name))


def is_module_path(name: str) -> bool:
    """Whether it reads as an attribute of a module, as `blocks.0.gate` does."""
    return bool(_PATH.fullmatch(name)) and not is_generated_name(name)


def _note(owner: Any, key: str) -> str | None:
    entries = () if owner is None else owner.metadata_props
    return next((entry.value for entry in entries if entry.key == key), None)


def folded_from(x: Tensor) -> list[str] | None:
    """The names of all that PyTorch's default exporter has computed an array from."""
    names = _note(x.declared, _FOLDED_FROM)
    return None if names is None else re.findall(r"'([^']*)'", names)


def noting_sources(names: list[str]) -> onnx.ValueInfoProto:
    """The declaration of a new array, from which `folded_from` reads these names."""
    note = onnx.StringStringEntryProto(key=_FOLDED_FROM, value=repr(names))
    return onnx.ValueInfoProto(metadata_props=[note])


def modules_around(node: Node) -> list[str]:
    """The paths that the default exporter has noted on a node, outermost first."""
    return re.findall(r"'([^']*)'", _note(node.proto, _SCOPES) or "")[:-1]


def module_of(node: Node) -> str | None:
    return next(reversed(modules_around(node)), None)


def callee(node: Node) -> str:
    """The function from whose call the default exporter made a node, if it says so."""
    found = re.search(r"target=([\w.]+)", _note(node.proto, _FX_NODE) or "")
    return found[1] if found else ""


def arguments_of(node: Node) -> list[str]:
    """The tensors that were passed to that call."""
    return re.findall(r"%(\w+)", _note(node.proto, _FX_NODE) or "")[1:]


class Export:
    """What a file tells of the PyTorch module that it was exported from, if any."""

    def __init__(self, module: Module) -> None:
        entries = _ENTRY.findall(_note(module.graph.header, _SIGNATURE) or "")
        self.targets = {argument: target for argument, _, target in entries}
        self.kinds = {target: kind for _, kind, target in entries}
        is_default = entries or any((n.name or "").startswith("node_") for n in module.graph.nodes)
        # The older exporter's initializers are parameters and buffers, and never its own constants.
        self.is_traced = module.header.producer_name == "pytorch" and not is_default

    def sources(self, x: Tensor) -> list[str]:
        """The parameter or the buffer that an array is, or those that were folded into it."""
        names = [str(x.name)] if x.name in self.kinds else folded_from(x) or ()
        return [name for name in names if name in self.kinds]

    def is_parameter(self, name: str) -> bool:
        return self.kinds.get(name) == "PARAMETER"

    def absent(self, graph: Graph) -> list[str]:
        """The parameters and buffers that no array stands for."""
        held = {name for each in graph.graphs() for x in each.tensors() for name in self.sources(x)}
        return [name for name in self.kinds if name not in held]

    def kind(self, x: Tensor) -> str | None:
        """PARAMETER, BUFFER or CONSTANT_TENSOR, if the default exporter says so."""
        if kind := self.kinds.get(str(x.name)) or _note(x.declared, _KIND):
            return kind
        if not self.kinds:
            return None
        if (sources := folded_from(x)) is None:
            return None if x.node is None else "CONSTANT_TENSOR"
        found = {self.kinds.get(name) for name in sources}
        return next((kind for kind in ("PARAMETER", "BUFFER") if kind in found), "CONSTANT_TENSOR")
