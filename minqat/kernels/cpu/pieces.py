"""Run a product a few samples at a time, so that the op which is fused into it finds its result in cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from minqat.core.op import Array

Then: TypeAlias = Callable[[slice], None]  # adds the calls of that op, on this range of the result's first axis
_PIECE_BYTES, _MOST_PIECES = 96 << 10, 64


def piece_of(y: Array, then: Then | None) -> int:
    """How many samples make a piece. All pieces are equal."""
    least = max(_PIECE_BYTES // y[0].nbytes, len(y) // _MOST_PIECES, 1) if then else len(y)
    return next((size for size in range(least, len(y) // 2 + 1) if len(y) % size == 0), len(y))


def in_pieces(run: Callable[[Array, Array], None], x: Array, y: Array, piece: int, then: Then | None) -> None:
    for start in range(0, len(y), piece):
        run(x[start : start + piece], y[start : start + piece])
        if then:
            then(slice(start, start + piece))
