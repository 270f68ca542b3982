"""The runtime and the generator of inputs, for a conversion that tries its result out."""

from collections.abc import Mapping

from legato.frontends.arrays import Arrays
from legato.ir import Module


class OwnRunner:
    """Its imports are late, since most conversions run nothing and the runtime loads slowly."""

    def run(self, module: Module, feeds: Arrays) -> Arrays:
        from legato.comparing.runners import Runtime

        return Runtime().run(module, feeds)

    def generate(self, module: Module, sizes: Mapping[str, int], variant: int) -> Arrays:
        from legato.inputs.generate import generate_inputs

        return generate_inputs(module, sizes, variant)
