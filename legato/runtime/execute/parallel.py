"""The one parallel region. Importing this module imports numba, and compiles or loads it."""

import contextlib
import io
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from legato.runtime.codegen import cache


@intrinsic
def _call(typing_context: Any, function: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        address, *words = arguments
        type = ir.FunctionType(ir.VoidType(), [word.type for word in words])
        builder.call(builder.inttoptr(address, type.as_pointer()), words)
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.int64), generate


def _call_on_all(function: int, args: int, tiles: int, tile_bytes: int, threads: int) -> None:
    for worker in numba.prange(threads):
        _call(function, args, tiles + numba.int64(worker) * tile_bytes)  # type: ignore[call-arg]


class _QuickCache(FunctionCache):
    """Before it loads a function, numba imports all that it could compile, and SciPy for that.

    It also compiles its allocator. That is over half of its time and memory, and the region, which
    allocates nothing, needs none of it.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return super().load_overload(sig, target_context.subtarget(refresh=lambda: None))


def _compiled(cached: bool) -> Any:
    options: dict[str, Any] = {"parallel": True, "nogil": True, "_nrt": False}
    region: Any = numba.njit(**options)(_call_on_all)
    if cached:
        region._cache = _QuickCache(_call_on_all)
    region.compile("void(int64, int64, int64, int64, int64)")
    region.disable_compile()
    return region


def _through_cache() -> Any:
    """numba wants a writable folder and trusts what it finds there.

    So it gets a temporary one, whose files are kept as one checked entry of Legato's cache.
    """
    key = cache.KERNELS.key(repr((numba.__version__, sys.version, __file__)))
    config: Any = numba.config
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:
        if stored := cache.KERNELS.read(key):
            zipfile.ZipFile(io.BytesIO(stored)).extractall(folder)
        before, config.CACHE_DIR = config.CACHE_DIR, folder
        try:
            region = _compiled(cached=True)
        finally:
            config.CACHE_DIR = before
        if not region.stats.cache_hits:
            with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
                for file in Path(folder).rglob("*.nb?"):
                    archive.write(file, file.relative_to(folder))
            cache.KERNELS.write(key, packed.getvalue())
        return region
    return _compiled(cached=False)


_region = _through_cache()


def pool_size() -> int:
    return numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]


def run(function: int, args: int, tiles: int, tile_bytes: int, threads: int) -> None:
    """Call a kernel on `threads` of numba's threads, each with its own tile."""
    before = numba.get_num_threads()
    if before == threads:
        return _region(function, args, tiles, tile_bytes, threads)
    numba.set_num_threads(threads)
    try:
        return _region(function, args, tiles, tile_bytes, threads)
    finally:
        numba.set_num_threads(before)
