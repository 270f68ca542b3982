"""An array is a weight on evidence. Any other is frozen, for a reason that the user is told."""

from collections.abc import Mapping

import numpy as np

from legato.autodiff.weights import exporters, values
from legato.autodiff.weights.exporters import Export
from legato.autodiff.weights.record import read_record
from legato.autodiff.weights.roles import Role, Roles
from legato.ir import Graph, Module, Tensor, dtypes

Verdicts = dict[Tensor, str | None]  # why each array is frozen, and None for a weight

BUFFER, CONSTANT, MASK, COMPUTED = "buffer", "constant", "mask", "computed table"
RUNNING, ENCODING, SETTING = "running statistic", "quantization scale", "setting"
STATISTIC = "mean or deviation"
# Whatever the exporter says, an array with none but these roles cannot be learned.
_BARRING = {
    Role.STATISTIC: RUNNING,
    Role.ENCODING: ENCODING,
    Role.MASK: MASK,
    Role.LOSS: "part of the loss",
    Role.SETTING: SETTING,
}
# With these, it takes a parameter's name.
_DOUBTFUL = {
    Role.VARIANCE: STATISTIC,
    Role.STANDARDIZATION: STATISTIC,
    Role.ANGLES: "rotary table",
    Role.MASK_INPUT: MASK,
    Role.INNER_NORM: CONSTANT,
}
_KINDS = {"PARAMETER": None, "BUFFER": BUFFER, "CONSTANT_TENSOR": CONSTANT}


def stored_floats(graph: Graph) -> dict[Tensor, np.ndarray]:
    """At any depth, those of Constant nodes first, and without the empty ones."""
    tensors = (x for each in graph.graphs() for x in each.tensors())
    arrays = {x: x.stored for x in sorted(tensors, key=lambda x: x.node is None)}
    return {
        x: a for x, a in arrays.items() if a is not None and a.size and a.dtype in dtypes.FLOATS
    }


def judge(module: Module, graph: Graph | None = None) -> Verdicts:
    """Of each stored array of floats. `graph` may be a replay of the module's that keeps names."""
    graph = graph or module.graph
    arrays, evidence = stored_floats(graph), _Evidence(module, graph)
    verdicts = {x: evidence.reason(x, array) for x, array in arrays.items()}
    # Paddle and TorchScript hold weights in Constant nodes, which then count like initializers.
    if not any(x.node is None for x in _own_weights(verdicts)):
        evidence.trusts_nodes, evidence.trusts_literals = True, not _own_weights(verdicts)
        verdicts = {x: evidence.reason(x, array) for x, array in arrays.items()}
    return verdicts


def _own_weights(verdicts: Mapping[Tensor, str | None]) -> list[Tensor]:
    """Without those that training adds."""
    weights = (x for x, reason in verdicts.items() if reason is None)
    return [
        x for x in weights if not str(x.name).startswith("head.") and ".lora_" not in str(x.name)
    ]


class _Evidence:
    def __init__(self, module: Module, graph: Graph) -> None:
        self.export, self.roles = Export(module), Roles(graph)
        record = read_record(module)
        self.recorded = dict.fromkeys(record.trained) | record.frozen
        self.trusts_nodes = self.trusts_literals = False

    def reason(self, x: Tensor, array: np.ndarray) -> str | None:
        """The surest evidence goes first."""
        name, kind = str(x.name), self.export.kind(x)
        if name in self.recorded:
            return self.recorded[name]
        if x.name is None or (not array.ndim and kind is None and not self._is_named(x)):
            return CONSTANT
        roles = self.roles.of(x)
        if kind == "PARAMETER" and Role.LOSS in roles:  # as a learned weight of a task is
            return None
        if roles <= _BARRING.keys():
            return next((_BARRING[role] for role in _BARRING if role in roles), SETTING)
        if values.is_sine_table(array):
            return "sine table"
        if kind in _KINDS:
            return _KINDS[str(kind)]
        if exporters.is_literal_name(name) and not self.trusts_literals:
            return CONSTANT
        if exporters.is_buffer_name(name):
            return BUFFER
        reasons = [self._in_role(role, x, array) for role in Role if role in roles]
        return None if None in reasons else reasons[0]

    def _is_the_modules(self, x: Tensor) -> bool:
        """Whether it is a parameter or a buffer of a traced module, or was folded from one."""
        return self.export.is_traced and x.node is None

    def _is_named(self, x: Tensor) -> bool:
        """Whether its author has named it, as no number of a formula is."""
        name = str(x.name)
        is_attribute = self._is_the_modules(x) and not exporters.is_generated_name(name)
        return is_attribute or exporters.is_module_path(name) or exporters.is_variable_name(name)

    def _in_role(self, role: Role, x: Tensor, array: np.ndarray) -> str | None:
        name = str(x.name)
        if role in _BARRING:
            return _BARRING[role]
        if role is Role.OPERAND:
            return COMPUTED if self._is_fixed_operand(name, array) else None
        if role is Role.TABLE:
            return MASK if values.is_mask(array) else None
        if values.bars_some(array):
            return MASK
        if role is Role.SCORES and not values.is_vector(array) and values.is_regular(array):
            return COMPUTED  # GPT-2 and its kin call theirs `bias`
        if exporters.is_parameter_name(name):
            return None
        if array.size == 1 and self._is_named(x):  # a temperature divides, and a gate multiplies
            return STATISTIC if role is Role.VARIANCE else None
        if role in _DOUBTFUL:
            return _DOUBTFUL[role]
        if exporters.is_variable_name(name):
            return None
        if role is Role.PREPARATION and values.is_vector(array):
            return "scaling of an input"
        return self._by_elements(role, x, array)

    def _is_fixed_operand(self, name: str, array: np.ndarray) -> bool:
        if values.is_count(array):  # of bins, whose product with probabilities is an expectation
            return True
        is_named = exporters.is_parameter_name(name) or exporters.is_variable_name(name)
        return not is_named and (values.is_pooling(array) or values.is_one_filter(array))

    def _by_elements(self, role: Role, x: Tensor, array: np.ndarray) -> str | None:
        """Where weights and constants play the same role."""
        name, is_in_layer = str(x.name), role in (Role.AFFINE, Role.NORM)
        if x.node is not None and not (is_in_layer or self.trusts_nodes):
            return CONSTANT
        if not values.is_uniform(array):
            return COMPUTED if not is_in_layer and values.is_regular(array) else None
        # Equal elements are how a bias or a scale begins, and also what a formula fills in.
        if role is Role.STATE:
            return "first state"
        if self._is_the_modules(x) or (role is Role.AFFINE and array.size > 1):
            return None
        if role is Role.SCORES and not values.is_vector(array):
            return MASK
        is_literal = exporters.is_generated_name(name) or (array.size == 1 and "/" in name)
        return CONSTANT if is_literal else None
