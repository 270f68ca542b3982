"""What is trained: the choice of weights, a twin of the model to train, and the way back."""

import math
from collections.abc import Iterable
from dataclasses import replace

from legato.autodiff.aliases import find_aliases
from legato.autodiff.options import StepOptions, listed
from legato.autodiff.selection import Named, answers_to, choose_variables
from legato.autodiff.weights.inventory import Inventory
from legato.editing import lora
from legato.editing.restoring.separating import originals, separated
from legato.editing.restoring.ties import copies, retied
from legato.editing.weights import with_weights
from legato.errors import LegatoError, warn
from legato.ir import Arrays, Module, Output, dims
from legato.messages import some, suggestion
from legato.quantized.codes import Code
from legato.quantized.operands import quantized_operands
from legato.training import halves, quantized
from legato.training.dry_run import TrainedWeight
from legato.training.options import Adaptation
from legato.training.programs import Typed


class Trainee:
    """`working` computes `results` from float32 tensors with the names in `trained`.

    `earlier` holds the weights of a checkpoint whose run may have chosen others. What that run has
    learned stays: `inherited` is the part of it that the next checkpoint must hand on.
    """

    def __init__(
        self, model: Typed, results: Named, options: StepOptions, how: Adaptation, earlier: Arrays
    ) -> None:
        named = {*listed(options.wrt), *listed(options.freeze), *earlier}
        self.module = separated(model.module)
        self.originals = originals(model.module, self.module)
        if not how.lora:  # which leaves tied weights as they are
            self.module = retied(self.module, named)
        if self.module is not model.module:
            model = Typed(self.module)
            results = {name: model.named[name] for name in results}
        self.adapters, self.codes = list[lora.Adapter](), dict[str, Code]()
        stored = Inventory(self.module, model.graph, model.named, results.values())
        encoded = stored.add_quantized()
        weights = stored.weights
        chosen = choose_variables(model.graph, model.named, stored, options)
        self._aliases = find_aliases(model.graph, weights)
        for pattern in listed(options.freeze):
            if not self._matching(pattern, [*weights, *stored.frozen]):
                warn(f"--freeze '{pattern}' matches no weight, and so freezes nothing")
        self.inherited = self._inherit(earlier, model.named, stored.left_out(chosen))
        if self.inherited:
            model = Typed(self.module)
        if how.lora:
            chosen = self._adapted(chosen, weights, options, how)
        elif how.head in ("classify", "regress") and not any(map(is_head, chosen)):
            warn("the new head is frozen at random weights; add --wrt 'head.*'")
        self.working = self._working(model, results, chosen, options.seed)
        if stuck := [name for name in chosen if name in encoded and name not in self.codes]:
            remedy = "use --lora, or `legato convert --dequantize` first"
            warn(f"{some(stuck)} cannot be written back in this format, and stay frozen; {remedy}")
            chosen = {name: x for name, x in chosen.items() if name not in stuck}
        if not chosen:
            raise LegatoError("none of the chosen weights can be trained")

        def described(name: str, reason: str | None = None) -> TrainedWeight:
            if (x := chosen.get(name, model.named.get(name))) is None:
                return TrainedWeight("none", (), 0, reason)
            shape = x.static_shape if x.known_shape and dims.is_static(x.shape) else ()
            count = encoded.get(name, math.prod(shape))
            return TrainedWeight(str(x.known_dtype), shape, count, reason)

        self.trained = {name: described(name) for name in chosen}
        self.frozen = {name: described(name, why) for name, why in stored.left_out(chosen).items()}

    def _inherit(self, earlier: Arrays, named: Named, frozen: Iterable[str]) -> Arrays:
        """Puts into the model what an earlier run has learned, and this one would not."""
        if not earlier:
            return {}
        learned = {}
        for name in filter(named.__contains__, frozen):
            array = earlier.get(name, earlier.get(self.originals.get(name, name)))
            if array is not None and named[name].is_float and array.shape == named[name].shape:
                learned[name] = array
        untied = [name for name in copies(self.module) if name in earlier]
        remedy = "leave out --resume to start again from the model's own"
        if learned:
            what = f"the checkpoint's run has trained {some(list(learned))}"
            warn(f"{what}, which now stay frozen at the values that they have; {remedy}")
        if untied:
            warn(f"the checkpoint's run has cut the ties of {some(untied)}; {remedy}")
        self.module = with_weights(self.module, learned)
        return learned | {name: earlier[name] for name in untied}

    def _adapted(
        self, chosen: Named, weights: Named, options: StepOptions, how: Adaptation
    ) -> Named:
        """The adapters of the chosen linear layers, and the head."""
        frozen = {name for p in listed(options.freeze) for name in self._matching(p, weights)}
        head = {n: x for n, x in weights.items() if how.head and is_head(n) and n not in frozen}
        names = chosen.keys() - head.keys()
        rank, alpha = how.lora or 0, how.lora_alpha
        self.adapters = lora.adapters_for(self.module, names, rank, alpha, options.seed)
        added = {}
        for adapter in self.adapters:
            weight = str(adapter.layers[0].weight.name)
            for x in (adapter.a, adapter.b):
                added[str(x.name)], self._aliases[str(x.name)] = x, {weight, *self._aliases[weight]}
        return added | head

    def _working(self, model: Typed, results: Named, chosen: Named, seed: int) -> Module:
        module = lora.with_branches(self.module, self.adapters)
        is_quantized = any(map(quantized_operands, model.graph.walk()))
        has_halves = halves.has_halves(model.graph)
        if not is_quantized and not has_halves:
            return module
        # With functions inlined, and no output but the results, which so keep their names.
        typed = Typed(module) if self.adapters else model
        outputs = [Output(name, typed.named[name]) for name in results]
        module = replace(module, graph=replace(typed.graph, outputs=outputs).pruned())
        if is_quantized:
            module, self.codes = quantized.with_copies(module, chosen, seed)
        return halves.widened(module, chosen) if has_halves else module

    def _matching(self, pattern: str, names: Iterable[str]) -> list[str]:
        return [n for n in names if answers_to(pattern, {n, *self._aliases.get(n, ())})]

    def matching(self, flag: str, pattern: str) -> list[str]:
        """The trained weights that answer to a glob."""
        if not (names := self._matching(pattern, self.trained)):
            hint = suggestion(pattern, self.trained)
            raise LegatoError(f"{flag} '{pattern}' matches no trained weight{hint}")
        return names

    def written(self, state: Arrays) -> Module:
        """The user's model with a run's weights, in the file's own formats."""
        if self.adapters:
            return lora.with_updates(self.module, self.adapters, state)
        encoded = {name: code.encoded(state[name]) for name, code in self.codes.items()}
        return with_weights(self.module, state | encoded)


def is_head(name: str) -> bool:
    return name.startswith("head.")
