"""Compile kernels on first use, and keep them on disk. Sizes are arguments, so a new shape compiles nothing."""

from __future__ import annotations

import functools
import hashlib
import inspect
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature
from numpy.typing import DTypeLike

from minqat.kernels.cpu.lanes import ARGUMENT_TYPES

MAX_ARGUMENTS = 24
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child would never see another thread finish compiling
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


@functools.cache
def _source_digest() -> str:
    """Numba's cache notices changes to a kernel's own file only, and not to the helpers it inlines."""
    kernels = Path(__file__).parents[1]
    sources = sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class _Notice(event.Listener):
    """Says once why the program seems to stand still."""

    given = False

    def on_start(self, _: object) -> None:
        if not self.given:
            self.given = True
            logging.getLogger("minqat").info("Compiling kernels as they are needed. Later runs reuse them.")

    def on_end(self, _: object) -> None:
        pass


_notice = _Notice()


class _LeanCache(FunctionCache):
    """Numba readies its whole compiler before it opens its cache, which takes 60 MB and half a second."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _compile(function: Callable[..., None], signature: Any, cache: bool = True) -> Any:
    # A kernel allocates nothing, so it needs none of Numba's runtime.
    compiled: Any = CFunc(
        function, normalize_signature(signature), locals={}, options={"error_model": "numpy", "_nrt": False}
    )
    try:
        compiled._cache = _LeanCache(function) if cache else compiled._cache
        with event.install_listener("numba:compile", _notice):
            compiled.compile()
    except (RuntimeError, OSError):  # no folder can be written to, or the disk is full
        if not cache:
            raise
        return _compile(function, signature, cache=False)
    return compiled


class Kernel:
    """A function of pointers and whole numbers, compiled when first needed and then cached on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        # The arguments whose dtypes it is compiled for.
        self.generic = [
            index
            for index, name in enumerate(self.annotations)
            if name == "Codes" or (name == "Items" and self.annotations.index(name) == index)
        ]
        self._compiled: dict[tuple[np.dtype[Any], ...], Any] = {}
        assert len(self.annotations) <= MAX_ARGUMENTS

    def compiled(self, *dtypes: DTypeLike) -> Any:
        if (key := tuple(np.dtype(each) for each in dtypes)) not in self._compiled:
            pointers = {at: types.CPointer(from_dtype(dtype)) for at, dtype in zip(self.generic, key, strict=True)}
            arguments = [
                ARGUMENT_TYPES.get(name) or pointers[self.annotations.index(name) if name == "Items" else at]
                for at, name in enumerate(self.annotations)
            ]
            # The name picks the cache file. Kernels made by one factory differ in what they close over.
            closed = [
                getattr(cell.cell_contents, "__name__", cell.cell_contents) for cell in self.function.__closure__ or ()
            ]
            name = "_".join(map(str, [self.function.__name__, *closed, *key, _source_digest()]))
            with _compiling:
                self.function.__qualname__ = name.replace(" ", "_")
                self._compiled.setdefault(key, _compile(self.function, types.void(*arguments)))
        return self._compiled[key]
