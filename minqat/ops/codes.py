"""Real quantization of a piece of an array, for storage."""

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.ops.rounding import codes_of


def runs(start: int, stop: int, run: int, scales: int) -> tuple[Array, Array]:
    """Runs of `run` values take the scales in turn. For those that meet a span: each one's scale, and its length."""
    numbers = np.arange(start // run, (stop - 1) // run + 1)
    return numbers % scales, np.minimum(stop, (numbers + 1) * run) - np.maximum(start, numbers * run)


def encode_integers(x: Array, grid: Array, *, start: int, run: int) -> Array:
    """The int32 codes of a vector without NaN, which lies from `start` on in such runs."""
    owners, lengths = runs(start, start + x.size, run, grid.shape[1])
    scale, zero_point, qmin, qmax, _ = np.repeat(grid[:, owners], lengths, axis=1)
    return np.clip(codes_of(x, scale, zero_point), qmin, qmax).astype(np.int32)  # clamp first, then cast


define(
    "encode_integers",
    encode_integers,
    infer=lambda x, grid, start, run: Spec(x.shape, np.dtype(np.int32)),
    exact=True,
    host_only=True,
)
