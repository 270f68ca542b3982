"""The kernels that steer a table through a Loop or an If."""

import numpy as np

from legato.runtime.codegen import Kernel


def jump(k: Kernel) -> None:
    k.jump()


def jump_unless(k: Kernel) -> None:
    with k.when(~k.pointer(bool)[0]):
        k.jump()


def next_round(k: Kernel) -> None:
    """Count a round, and jump if there is to be none."""
    counter, count, going = k.pointer(np.int64), k.pointer(np.int64), k.pointer(bool)
    counter[0] += 1
    with k.when(~going[0] | (counter[0] >= count[0])):
        k.jump()
