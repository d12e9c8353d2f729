"""Which values of an array share a scale, and how a large array is worked through in pieces."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from minqat.core.device import CPU, NUMPY
from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape, Spec
from minqat.core.tape import setting
from minqat.core.tensor import Tensor, call_all, checked_axis
from minqat.nn.layers import require_positive
from minqat.ops.codes import runs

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


def run_op(name: str, *arrays: Array, work: int, **attrs: Any) -> Any:
    """An op on contiguous host arrays, outside any graph. `work` is the size of the job that it is part of."""
    device = CPU if work >= KERNEL_WORTH else NUMPY
    with setting(graph=None):
        results = call_all(name, *[Tensor.wrap(a, Spec(a.shape, a.dtype), device) for a in arrays], **attrs)
    return results[0].data if len(results) == 1 else [result.data for result in results]


def require_rows(shape: Shape, size: int, what: str) -> None:
    if not shape or shape[-1] % size:
        raise MinqatError(f"Rows of {shape[-1] if shape else 1} values do not divide into {what} of {size}.")


@dataclass(frozen=True)
class Granularity:
    """One scale for the array, one for each index of `axis`, or one for each `group_size` values of a row."""

    shape: Shape
    axis: int | None = None
    group_size: int | None = None

    @classmethod
    def checked(cls, shape: Shape, axis: int | None, group_size: int | None) -> Self:
        if group_size is None:
            if not isinstance(axis, int | np.integer | None):
                raise MinqatError(f"The axis must be a whole number or None, not {axis!r}.")
            return cls(shape, None if axis is None else checked_axis(axis, shape))
        if axis is not None:
            raise MinqatError("Groups run along the last axis. Give an axis or a group size, not both.")
        require_positive(group_size=group_size)
        require_rows(shape, group_size, "groups")
        return cls(shape, None, int(group_size))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def scale_shape(self) -> Shape:
        if self.group_size is not None:
            return (*self.shape[:-1], self.shape[-1] // self.group_size)
        return () if self.axis is None else (self.shape[self.axis],)

    @property
    def scales(self) -> int:
        return math.prod(self.scale_shape)

    @property
    def run(self) -> int:
        """How many consecutive values share a scale. The runs take the scales in turn, over and over."""
        return self.group_size or math.prod(self.shape[0 if self.axis is None else self.axis + 1 :])

    def spread(self, parameters: Array, span: slice) -> Array:
        """The scale or zero point of each value in a span, as an array that broadcasts against it."""
        if parameters.size == 1:
            return parameters.reshape(1)
        if (period := self.scales * self.run) <= PIECE:
            start, stop = span.start % period, span.start % period + span.stop - span.start
            return np.tile(np.repeat(parameters, self.run), -(-stop // period))[start:stop]
        owners, lengths = runs(span.start, span.stop, self.run, self.scales)
        return np.repeat(parameters.reshape(-1)[owners], lengths)

    @np.errstate(invalid="ignore")
    def ranges(self, values: Array) -> tuple[Array, Array]:
        """The least and greatest value under each scale, widened to zero. NaN is kept. There must be values."""
        boxes, due = np.ravel(values).reshape(-1, self.scales, self.run), np.ones((), np.float32)
        steps = [max(1, PIECE // size) for size in (self.scales * self.run, self.run, 1)]
        reach = np.zeros((2, self.scales), np.float32)
        for corner in itertools.product(*[range(0, size, step) for size, step in zip(boxes.shape, steps)]):
            box = tuple(slice(start, start + step) for start, step in zip(corner, steps))
            found = run_op("extremes", widened(boxes[box]), due, work=values.size, axes=(1, 2))
            reach[:, box[1]] = np.maximum(reach[:, box[1]], found)
        return -reach[0], reach[1]
