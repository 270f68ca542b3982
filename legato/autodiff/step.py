"""Gradient graphs: the model, with new inputs for the seeds and new outputs for the gradients."""

from dataclasses import replace

from legato.autodiff import optimizers
from legato.autodiff.cuts import report_cuts
from legato.autodiff.division import Division, Total
from legato.autodiff.driver import Differentiator
from legato.autodiff.forward import Forward
from legato.autodiff.operands import settled, with_parameters
from legato.autodiff.options import StepOptions, listed
from legato.autodiff.parts import WHOLE, Part
from legato.autodiff.precision import in_bfloat16
from legato.autodiff.recomputing import with_recomputation
from legato.autodiff.selection import Named, choose_results, choose_variables
from legato.autodiff.signature import Names, step_counter, stored_value, variable
from legato.autodiff.submodules import module_results
from legato.autodiff.switches import TrainingMode
from legato.autodiff.terms import Term, read_terms, require_heeded
from legato.autodiff.total import Operands, Terms
from legato.autodiff.weights.inventory import Inventory
from legato.autodiff.weights.record import read_record
from legato.errors import LegatoError
from legato.host.memory import collector_paused
from legato.ir import Graph, Module, Output, Tensor, computed_from_inputs, needed

Mapping = dict[Tensor, Tensor]


class StepGraph:
    """The forward and backward passes in one builder, to which more can be added.

    With an optimizer, the tensors in `variables` are inputs of the graph. `gradients` lacks those
    that cannot influence the result. `next` holds the state inputs and their values after the step.
    `totals` are the sums over the whole batch that a `part` needs.
    """

    @collector_paused()
    def __init__(self, module: Module, options: StepOptions, part: Part = WHOLE) -> None:
        terms = read_terms(options)
        require_heeded(terms, options)
        self.module, self.options = module, options
        self.rates: dict[str, str] = {}  # for `optimizers.updates`
        self.names = Names(module.graph.by_name(), options.suffix)
        forward = self.forward = self._forward_pass(part)
        graph = forward.build()
        if tracked := {str(x.name) for x in forward.next}.intersection(listed(options.wrt)):
            raise LegatoError(
                f"'{min(tracked)}' is a running statistic, which training only tracks"
            )
        terms, of = self._results(terms, graph)
        named = forward.named | self._by_module_path()
        stored = Inventory(module, graph, named, of.values())
        wrt = choose_variables(graph, named, stored, options)
        self.frozen = stored.left_out(wrt)
        self.terms = [settled(term, graph, forward.named, options, wrt.values()) for term in terms]
        operands = [Operands.of(term, graph, forward.named, options, part) for term in self.terms]
        ends = [y for each in operands for y in each.tensors] or list(of.values())
        graph = forward.graph_with(ends)

        self.of = list(of)
        g = self.g = Differentiator(module)
        mapping, originals = self._record(graph, ends, wrt)
        self.variables = {name: originals[x] for name, x in wrt.items()}
        self.next = {mapping[x]: mapping[y] for x, y in forward.next.items()}
        if "step" in self.names.given:
            step = step_counter(g, self.names)
            self.next[step] = step + 1
        self.outputs = [y._replace(tensor=mapping[y.tensor]) for y in graph.outputs]

        computed = computed_from_inputs(graph) - {*graph.inputs}
        self._inner = {name: originals[x] for name, x in wrt.items() if x in computed}

        self.scored = {name: mapping[y] for name, y in of.items()}
        seeded, self.totals = dict(self.scored), list[Total]()
        if terms:
            logits = (name for term in self.terms if term.is_settled for name in term.of)
            self.scored |= {name: mapping[named[name]] for name in logits}
            seeded = {"loss": self._loss([each.mapped(mapping) for each in operands], part)}
        self._forward_nodes = set(g.nodes)
        cotangents = g.backward(g.nodes, self._seeds(seeded))
        twins = {name: mapping[x] for name, x in wrt.items()}
        self.gradients = {name: cotangents[x] for name, x in twins.items() if x in cotangents}
        report_cuts(graph.nodes, of, wrt, wrt.keys() - self.gradients.keys(), read_record(module))

    def _forward_pass(self, part: Part) -> Forward:
        module, options = self.module, self.options
        if not options.training:
            return Forward(module, self.names, part)
        return TrainingMode(module, self.names, options.seed, not options.freeze_statistics, part)

    def _results(self, terms: list[Term], graph: Graph) -> tuple[list[Term], Named]:
        """The terms with the names of their labels, and the float tensors that they read."""
        named, patterns = self.forward.named, self.options.of
        of, bound = {} if terms else choose_results(graph, named, patterns), []
        for term in terms:
            results = choose_results(graph, named, term.of or patterns)
            prefix = f"{next(iter(results))}_" if len(terms) > 1 else ""
            term = with_parameters(term, graph, results)
            bound.append(replace(term, labels_name=term.labels_name or f"{prefix}labels"))
            read = {name: named[name] for name in term.reads.values()}
            of |= results | {n: y for n, y in read.items() if y.is_float and y not in graph.inputs}
        return bound, of

    def _loss(self, operands: list[Operands], part: Part) -> Tensor:
        g = self.g
        division = Division(g, self.names, g.varying) if part.is_shared else None
        with g.on_behalf_of("loss"), g.recording():
            loss = Terms(g, self.options, self.names).total(self.terms, operands, division)
        self.totals = division.totals if division else []
        self.outputs.append(Output(self.names.claim("loss"), loss))
        return loss

    def _by_module_path(self) -> Named:
        """The results of the modules that `--wrt` names."""
        paths = [path for path in listed(self.options.wrt) if path not in self.forward.named]
        if not paths or self.options.optimizer:
            return {}
        results = module_results(self.module.graph, self.forward.twins)
        return {path: results[path] for path in paths if path in results}

    def _record(self, graph: Graph, ends: list[Tensor], wrt: Named) -> tuple[Mapping, Mapping]:
        """Emit the forward pass. Each of `wrt` maps to a watched twin, and then to itself."""
        originals: Mapping = {}
        g, watched = self.g, {x: name for name, x in wrt.items()}
        mapping = g.adopt_inputs(graph)
        if self.options.optimizer:
            mapping |= {x: self._as_input(name, x, mapping) for x, name in watched.items()}
        g.replay(replace(graph, nodes=[], outputs=[]), mapping)

        def watch(tensors: list[Tensor]) -> None:
            for x in filter(watched.__contains__, tensors):
                originals[x], mapping[x] = mapping[x], g.watch(mapping[x])

        watch([*graph.inputs, *graph.initializers])
        path = set(needed(graph.nodes, ends)[0])
        for node in graph.nodes:
            if not any(y in mapping for y in node.results()):
                with g.recording(node in path):
                    g.replay_node(node, mapping)
            watch(node.results())
        return mapping, originals

    def _as_input(self, name: str, x: Tensor, inputs: Mapping) -> Tensor:
        if x in inputs:
            inputs[x].value = None
            return inputs[x]
        if (value := stored_value(x)) is None:
            remedy = "leave it out of --wrt, or leave out --optimizer"
            raise LegatoError(f"'{name}' is computed, so no optimizer can change it; {remedy}")
        return variable(self.g, name, value)

    def _seeds(self, results: Named) -> list[tuple[Tensor, Tensor]]:
        g = self.g

        def seed(name: str, y: Tensor) -> Tensor:
            if not y.rank:
                return g.const(1, y.dtype)
            return g.input(self.names.claim(name + self.options.suffix), y.dtype, y.shape)

        return [(y, seed(name, y)) for name, y in results.items()]

    def summary(self) -> str:
        tensors = self.variables.values()
        count = f"{len(tensors)} tensor{'s' * (len(tensors) != 1)}"
        is_static = all(x.is_static for x in tensors)
        return f"{count} of {sum(int(x.size) for x in tensors):,} elements" if is_static else count

    @collector_paused()
    def whole(self) -> Module:
        """With the gradients as outputs, or with the optimizer's updates."""
        g, options, outputs = self.g, self.options, list(self.outputs)
        if options.optimizer:
            by_weight = {self.variables[name]: dx for name, dx in self.gradients.items()}
            # As in PyTorch, a weight that has no gradient is left alone and does not decay.
            unchanged = {x: x for x in self.variables.values()}
            updates = optimizers.updates(g, by_weight, options, self.names, self.rates)
            self.next = unchanged | self.next | updates
        else:
            outputs += self._derivatives()
            present = {y.name for y in outputs}
            outputs += [Output(name, x) for name, x in self._inner.items() if name not in present]
        return self.finish(outputs)

    def _all_gradients(self) -> list[Tensor]:
        """In the order of the variables, with zeros for those that cannot influence the result."""
        found, g = self.gradients, self.g
        return [
            found[name] if name in found else g.zeros_like(x) for name, x in self.variables.items()
        ]

    def _derivatives(self) -> list[Output]:
        g, options, outputs = self.g, self.options, []
        limited = optimizers.clipped(g, [*self.gradients.values()], options.clip_norm)
        gradients = dict(zip(self.gradients, limited))
        for name, x in self.variables.items():
            with g.on_behalf_of(f"{name}/grad"):
                dx = gradients[name] if name in gradients else g.zeros_like(x)
            outputs.append(Output(self.names.claim(name + options.suffix), dx))
        return outputs

    def _graph(self, outputs: list[Output]) -> Graph:
        graph = self.g.finish(outputs, self.module.graph)
        return with_recomputation(graph, self._forward_nodes) if self.options.recompute else graph

    def finish(self, outputs: list[Output]) -> Module:
        """The result mixes opsets and may hold Legato's own marks, so it must be legalized."""
        state = [Output(self.names.claim(f"{x.name}_next"), y) for x, y in self.next.items()]
        return self.module_of(self._graph([*outputs, *state]))

    def module_of(self, graph: Graph) -> Module:
        module = replace(self.module, graph=graph)
        return in_bfloat16(module) if self.options.precision == "bfloat16" else module
