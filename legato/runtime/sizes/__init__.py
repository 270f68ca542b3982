"""Sizes that a plan does not know. A `Size` is an int, a `dims.Expr` or a `Deferred`.

While a plan is made, each symbol has the value that it has in the run at hand.

- `+`, `-`, `*` and `//` build expressions, and `==` means provably equal.
- `<`, `bool` and `int` answer by those values, and record a guard: the plan serves only sizes that
  give the same answer. So `int`, `range` and NumPy tie it to one size.
- What only affects speed should read `typical`, or put the choice off by `larger` and `smaller`.
"""

from legato.runtime.sizes.arithmetic import (
    Size,
    ceil_div,
    common_factor,
    divides,
    floor_div,
    is_fixed,
    larger,
    quotient,
    round_up,
    smaller,
)
from legato.runtime.sizes.guards import Guards, actual, typical
