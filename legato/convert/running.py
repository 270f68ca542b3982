"""What a conversion needs of the layers above it, to try a model out."""

from typing import Protocol

from legato.frontends.arrays import Arrays
from legato.ir import Module


class Trier(Protocol):
    def run(self, module: Module, feeds: Arrays) -> Arrays:
        """The outputs by name, from Legato's runtime."""
