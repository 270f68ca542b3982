"""Turns the function that writes a kernel into machine code, once."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import llvmlite.binding as llvm

from legato.runtime.codegen import cache, cpu
from legato.runtime.codegen.abi import Kernel
from legato.runtime.codegen.listing import Listing
from legato.runtime.codegen.memory import Pointer
from legato.runtime.codegen.vector import INT64

Write = Callable[..., None]


@dataclass(frozen=True)
class Compiled:
    """A kernel's machine code, which stays loaded for the life of the process."""

    write: Write
    spec: tuple[Hashable, ...]
    address: int

    @property
    def name(self) -> str:
        return self.write.__name__

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Hashable, ...]]:
        return kernel, (self.write, *self.spec)

    def ir(self) -> str:
        return str(_optimize(_trace(self.write, self.spec, self.name)))

    def assembly(self) -> str:
        return _machine().emit_assembly(_optimize(_trace(self.write, self.spec, self.name)))


_lock = threading.RLock()
_loaded: dict[tuple[Write, str], Compiled] = {}
_log = logging.getLogger("legato.compiler")

if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation that is half done
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def kernel(write: Write, *spec: Hashable) -> Compiled:
    """The code that `write(k, *spec)` writes. The spec's `repr` must say all there is to it."""
    identity = write, repr(spec)
    with _lock:
        if identity not in _loaded:
            _loaded[identity] = Compiled(write, spec, _load(write, spec))
        return _loaded[identity]


def _load(write: Write, spec: tuple[Hashable, ...]) -> int:
    description = f"{write.__module__}.{write.__qualname__}{spec!r}"
    if "<" in write.__qualname__:  # a closure or a lambda: only its code tells it from another
        description += _trace(write, spec, "kernel")
    key = cache.KERNELS.key(description, write.__code__.co_filename)
    symbol = f"kernel_{key}"
    if address := _engine().get_function_address(symbol):
        return address
    if (code := cache.KERNELS.read(key)) is None:
        code = _compile(write, spec, symbol)
        cache.KERNELS.write(key, code)
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _engine().get_function_address(symbol)


def _compile(write: Write, spec: tuple[Hashable, ...], symbol: str) -> bytes:
    _log.info("compiling %s", write.__name__)
    code = _machine().emit_object(_optimize(_trace(write, spec, symbol)))
    _log.debug("compiled %s", write.__name__)
    return code


def _trace(write: Write, spec: tuple[Hashable, ...], symbol: str) -> str:
    code = Listing()
    args, tile = Pointer(code, "%args", INT64), Pointer(code, "%tile", INT64)
    with code.define(f'@"{symbol}"', [args, tile]):
        write(Kernel(code, args, tile), *spec)
        code.do("ret void")
    return str(code)


def _optimize(text: str) -> llvm.ModuleRef:
    """Kernels are written already vectorized and unrolled, so a little tidying is enough."""
    module = llvm.parse_assembly(text)
    module.data_layout = str(_machine().target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))
    return module


_machine = functools.cache(cpu.target_machine)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), cpu.target_machine())
