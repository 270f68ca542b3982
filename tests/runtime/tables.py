"""Offset tables with any entries, for kernels that the planner only ever gives a `Nest`."""

import numpy as np


class OffsetTable(np.ndarray):
    @property
    def factors(self):
        """As those of a `Nest`, if all steps were like the first."""
        return [(self.size, int(self[1] - self[0]))]


def table(offsets):
    return np.ascontiguousarray(offsets, np.int64).view(OffsetTable)
