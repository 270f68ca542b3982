"""The inputs and outputs that a gradient graph adds to its model's."""

from collections.abc import Iterable

import numpy as np

from legato.autodiff.options import SUFFIX
from legato.errors import LegatoError
from legato.ir import Arrays, Builder, Tensor


class Names:
    """Hands out the new names, and refuses one that the model uses."""

    def __init__(self, taken: Iterable[str], suffix: str) -> None:
        self.taken, self.suffix = set(taken), suffix
        self.given: dict[str, str] = {}  # by the name that was wanted

    def claim(self, wanted: str) -> str:
        """A name such as `loss` has no suffix, but takes the user's own to avoid a clash."""
        name = wanted
        if name in self.taken and self.suffix != SUFFIX and not name.endswith(self.suffix):
            name += self.suffix
        if name in self.taken:
            raise LegatoError(f"the name '{name}' is taken already; choose another --suffix")
        self.taken.add(name)
        self.given[wanted] = name
        return name

    def renamed(self, arrays: Arrays) -> Arrays:
        """Those whose names were claimed, under the names that they got."""
        return {self.given[name]: array for name, array in arrays.items() if name in self.given}


def variable(g: Builder, name: str, default: np.ndarray) -> Tensor:
    """A new input that has an initializer."""
    x = g.input(name, default.dtype, default.shape)
    x.default = default
    return x


def step_counter(g: Builder, names: Names) -> Tensor:
    """How many steps came before this one. Dropout and Adam share it."""
    name = names.given.get("step")
    earlier = next((x for x in g.inputs if x.name == name), None)
    return variable(g, names.claim("step"), np.array(0, np.int64)) if earlier is None else earlier


def stored_value(x: Tensor) -> np.ndarray | None:
    """The array that the file holds for a tensor, be it behind an Identity or a Cast."""
    array = x.behind(("Identity", "Cast")).stored
    return None if array is None else array.astype(x.dtype, copy=False)
