"""The generator from which new modules draw their weights and their dropout's seeds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_generator = np.random.default_rng(0)
_override: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)


def manual_seed(seed: int) -> None:
    """Seed the initial weights and the dropout of the modules that are built from now on. The default is 0."""
    global _generator
    _generator = np.random.default_rng(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Build modules from this seed, and leave the caller's generator, and other threads', as they were."""
    token = _override.set(np.random.default_rng(seed))
    try:
        yield
    finally:
        _override.reset(token)


def generator() -> np.random.Generator:
    return _override.get() or _generator
