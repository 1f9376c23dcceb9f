"""The one way that birchdb compiles a function."""

import inspect
import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])
_njit: Any = numba.njit  # Its stubs leave out some of its options.


def kernel(**options: Any) -> Callable[[Function], Function]:
    """Compile a function that Python calls: serial, without the GIL, and cached on disk."""

    def compile_lazily(function: Function) -> Function:
        dispatcher = _njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(
            function
        )
        try:
            dispatcher._cache = _KernelCache(function)
        except RuntimeError:  # No folder is writable.
            dispatcher._cache = _NoCache()
        return cast(Function, dispatcher)

    return compile_lazily


def subroutine(**options: Any) -> Callable[[Function], Function]:
    """Compile a function that only kernels call. Having no Python wrapper, it compiles faster."""
    return _njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def is_cached(function: Any, *arguments: Any) -> bool:
    """Whether a call of this kernel would need no compiling."""
    signature = tuple(map(numba.typeof, arguments))
    return function._cache.load_overload(signature, function.targetctx) is not None


class _KernelCache(FunctionCache):
    """numba's cache, made to notice edits to callees in other files, and writes that failed."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _TaggedFiles(self._cache_file)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return super()._index_key(sig, codegen), _source_digest(self._py_func.__module__)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # numba's own version first imports all that compiling needs, which is slow.
        rtsys.initialize(target_context)
        compiled = None
        with self._guard_against_spurious_io_errors():
            compiled = self._load_overload(sig, target_context)
        if compiled is None:
            _explain_wait("it takes some seconds, once after installing")
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        # A full disk costs the next process a compilation, and should not fail this one.
        with suppress(OSError):
            super().save_overload(sig, data)


class _TaggedFiles:
    """numba writes its index before the code, and reuses the names of outdated files.

    So the index can point at old code, and each file must itself say what it was compiled from.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def save(self, key: Any, code: Any) -> None:
        try:
            self._files.save(key, ((numba.__version__, key), code))
        except (EOFError, pickle.UnpicklingError):
            self.flush()

    def load(self, key: Any) -> Any:
        with suppress(EOFError, pickle.UnpicklingError):  # A power cut has left it short.
            if (found := self._files.load(key)) and found[0] == (numba.__version__, key):
                return found[1]
        return None


class _NoCache(NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _explain_wait(
            "every run must, since no folder is writable; "
            "set NUMBA_CACHE_DIR to a private one to keep the result"
        )


@cache
def _explain_wait(detail: str) -> None:
    logging.getLogger("birchdb").info("compiling for this machine; %s", detail)


@cache
def _source_digest(module_name: str) -> str:
    """A digest of a module, the birchdb modules whose functions it can reach, and their numbers."""
    modules: dict[str, ModuleType] = {}
    numbers = []  # An imported constant does not say where it came from.
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name in modules:
            continue
        modules[name] = sys.modules[name]
        for value in vars(modules[name]).values():
            home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
            if isinstance(home, str) and home.startswith("birchdb."):
                pending.append(home)
            elif isinstance(value, int | float):
                numbers.append(value)
    sources = (Path(inspect.getfile(modules[name])).read_bytes() for name in sorted(modules))
    return xxhash.xxh3_64_hexdigest(b"".join(sources) + repr(numbers).encode())
