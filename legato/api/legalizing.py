"""What `Model.legalize` does: for a target, in parts, or against an engine."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from legato.editing.carrying import carrying
from legato.editing.restoring.separating import separated
from legato.errors import LegatoError, LegatoWarning, UnsupportedError
from legato.ir import Module
from legato.legalize.driver import carry_out, in_parts, plan
from legato.legalize.legality import Request
from legato.legalize.report import Legalization
from legato.legalize.targets.target import Target
from legato.legalize.targets.target_file import find_target, target_names
from legato.lowerings.ranks import with_ranks_if_needed
from legato.messages import Names, listed
from legato.progress import Progress

if TYPE_CHECKING:
    from legato.api.model import Location
    from legato.engines.process import Engine
    from legato.probing.fitting import Part


@dataclass(frozen=True)
class LegalizeOptions:
    """The flags of `legato legalize`, in the order of `Model.legalize`."""

    target: Location | None = None
    only: Names = None
    keep: Names = None
    opset: int | None = None
    dims: Mapping[str, int] | None = None
    engine: Location | None = None
    inputs: Mapping[str, Any] | None = None
    split: bool = False
    engine_python: Location | None = None
    time_limit: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        settings = (self.inputs, self.engine_python, self.time_limit, self.rtol, self.atol)
        if self.engine is None and any(setting is not None for setting in settings):
            raise LegatoError(
                "--input, --engine-python, --time-limit, --rtol and --atol go with --engine"
            )


class Legalizing:
    """One model and one set of options. Making it checks them, and rewrites nothing."""

    def __init__(self, module: Module, options: LegalizeOptions) -> None:
        self.module, self.options = module, options
        self._only, self._keep = listed(options.only), listed(options.keep) or ()
        self._falls_back = False  # whether the engine's CPU gets the nodes that stay illegal
        if options.engine is None:
            target = "primitives" if options.target is None else options.target
            self.request = self._request(find_target(target))

    def whole(self, progress: Progress) -> tuple[Module, Legalization]:
        if self.options.engine is None:
            return self._carried_out(self.request)
        [(_, module)], report = self._fitted(self.options.engine, progress)
        return module, report

    def parts(self, progress: Progress) -> tuple[dict[str, Module], Legalization]:
        """By name, in the order in which they run."""
        if self.options.engine is None:
            modules, report = self._in_parts(self.request)
        else:
            modules, report = self._fitted(self.options.engine, progress)
        width = max(2, len(str(len(modules) - 1)))
        named = {
            f"{number:0{width}}-{'device' if is_on_device else 'host'}": module
            for number, (is_on_device, module) in enumerate(modules)
        }
        return named, report

    def _fitted(self, name: Location, progress: Progress) -> tuple[list[Part], Legalization]:
        from legato.comparing.difference import Tolerance, coarsest
        from legato.conformance.compare import telling_inputs
        from legato.litert.engine import engine_named
        from legato.probing.fitting import Judge, fit, with_any_sources

        source, options = self.module, self.options
        engine = engine_named(name, options.engine_python, options.time_limit)
        tolerance = Tolerance(options.rtol, options.atol)
        with engine:
            start = find_target(_shipped_for(engine) if options.target is None else options.target)
            tolerance = replace(tolerance, precision=coarsest([start.computes_in]))
            if options.target is None and not self._can_be_legal(start):
                start = with_any_sources(start)
            self._falls_back = engine.falls_back and not self._can_be_legal(start)
            trials = telling_inputs(source, options.inputs, engine.time_limit)
            judges = [Judge(engine, tolerance, feeds) for feeds in trials]
            return fit(source, self._for_target, start, judges, progress)

    def _in_parts(self, request: Request) -> tuple[list[Part], Legalization]:
        with carrying(self.module) as carrier:
            modules, report = in_parts(_with_known_gelu(self.module, request), request)
            return [(is_on_device, carrier.recorded(m)) for is_on_device, m in modules], report

    def _request(self, target: Target) -> Request:
        return plan(self.module, target, self.options.opset, self._only, self._keep)

    def _can_be_legal(self, target: Target) -> bool:
        try:
            with warnings.catch_warnings(action="ignore", category=LegatoWarning):
                self._for_target(target)
        except UnsupportedError:
            return False
        return True

    def _for_target(self, target: Target) -> tuple[list[Part], Legalization]:
        request = self._request(target)
        if self.options.split:
            return self._in_parts(request)
        module, report = self._carried_out(replace(request, splits=self._falls_back))
        return [(True, module)], report

    def _carried_out(self, request: Request) -> tuple[Module, Legalization]:
        """Equal weights get arrays of their own only if the rewrite would merge them."""
        module, report, has_merged = self._attempt(request)
        if has_merged:
            self.module = separated(self.module)
            with warnings.catch_warnings(action="ignore", category=LegatoWarning):  # as before
                module, report, _ = self._attempt(request)
        return module, report

    def _attempt(self, request: Request) -> tuple[Module, Legalization, bool]:
        with carrying(self.module) as carrier:
            source = _with_known_gelu(self.module, request)
            module, report = with_ranks_if_needed(source, lambda m: carry_out(m, request))
            return carrier.recorded(module), report, bool(carrier.merged(module))


def _with_known_gelu(module: Module, request: Request) -> Module:
    """With a spelled-out Gelu as one node, if the target has that and lacks its Erf."""
    target, is_free = request.target, request.only is None and "Erf" not in request.keep
    if not (is_free and target.computes_in and target.has("Gelu") and not target.has("Erf")):
        return module
    from legato.convert.fuse.fuser import fused

    has_erf = any(node.op == "Erf" for node in module.graph.walk())
    return fused(module, request.opset, only="Gelu") if has_erf else module


def _shipped_for(engine: Engine) -> str:
    release = ".".join(engine.version.split(".")[:2])
    names = (f"{engine.name}-{release}", engine.name) if engine.is_built_in else ()
    return next((name for name in names if name in target_names()), "onnx")
