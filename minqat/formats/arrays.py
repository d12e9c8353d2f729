"""Plain arrays on their way into a format: what is wrong with them, and working through a large one in pieces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from minqat.core.device import CPU, NUMPY
from minqat.core.errors import MinqatError, as_array
from minqat.core.op import Array, Spec
from minqat.core.tape import setting
from minqat.core.tensor import Operand, Tensor, call_all

PIECE = 2**18  # values at a time, which stay in cache. It is whole blocks, and whole bytes at any bit width.
KERNEL_WORTH = 2**16  # smaller arrays go through the reference, which has the same bits and needs no Numba


def spans(size: int) -> Iterator[slice]:
    return (slice(start, min(size, start + PIECE)) for start in range(0, size, PIECE))


def widened(values: Array) -> Array:
    """Contiguous values as aligned float32."""
    if values.dtype.name == "bfloat16":  # the top half of a float32: faster than a cast
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        return np.require(values, np.float32, "A")


def pieces(values: Array) -> Iterator[tuple[slice, Array]]:
    """The values in C order as float32, without a float32 copy of them all."""
    flat = np.ravel(values)
    return ((span, widened(flat[span])) for span in spans(flat.size))


def block_peaks(values: Array, block: int) -> Array:
    """The largest magnitude of each `block` consecutive values, a power of two of them. NaN is kept."""
    peaks = np.empty(values.size // block, np.float32)
    for span, piece in pieces(values):
        magnitudes = np.abs(piece)
        while magnitudes.size * block > piece.size:  # by pairs, since NumPy is slow to reduce short rows
            magnitudes = np.maximum(magnitudes[::2], magnitudes[1::2])
        peaks[span.start // block : span.stop // block] = magnitudes
    return peaks


def run_op(name: str, *arrays: Array, work: int, **attrs: Any) -> Any:
    """An op on contiguous host arrays, outside any graph. `work` is the size of the job that it is part of."""
    device = CPU if work >= KERNEL_WORTH else NUMPY
    with setting(graph=None):
        results = call_all(name, *[Tensor.wrap(a, Spec(a.shape, a.dtype), device) for a in arrays], **attrs)
    return results[0].data if len(results) == 1 else [result.data for result in results]


def real_array(values: Operand) -> Array:
    """Floats as they are, and whole numbers as float32."""
    array = as_array(values, "The array")
    if not np.can_cast(array.dtype, np.float64):
        raise MinqatError(f"Only real numbers can be quantized, not {array.dtype}.")
    return array.astype(np.float32) if array.dtype.kind in "biu" else array


def flaw(values: Array) -> str | None:
    """Why no format can hold these values, if none can."""
    if not values.size:
        return "The array is empty."
    for _, piece in pieces(values):
        if not np.isfinite(piece).all():
            if np.isnan(values).any():
                return "The array holds NaN."
            return f"The array holds {'an infinite value' if np.isinf(values).any() else 'a value beyond float32'}."
    return None


def refuse(values: Array, otherwise: str = "") -> NoReturn:
    raise MinqatError(flaw(values) or otherwise)
