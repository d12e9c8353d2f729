"""The windows that convolution and pooling slide over images. Their ops take (batch, height, width, channels)."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from minqat.core.op import Array, Shape
from minqat.ops.common import require

Pair: TypeAlias = tuple[int, int]
Margins: TypeAlias = tuple[int, int, int, int]  # above, to the left, below, to the right
NO_MARGINS = 0, 0, 0, 0
MAX_TAPS = 2**26  # in all the windows of one image


class Window(NamedTuple):
    """An op holds these as its attrs. A *tap* is one place in a window."""

    kernel: Pair
    stride: Pair
    padding: Margins
    dilation: Pair

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def counts(self, images: Shape) -> Pair:
        """How many windows there are, down and across. It refuses one that does not fit."""
        require(len(images) == 4, f"The input must be (batch, height, width, channels), not {images}.")
        is_sound = list(map(len, self)) == [2, 2, 4, 2] and min(*self.kernel, *self.stride, *self.dilation) > 0
        require(is_sound and min(self.padding) >= 0, f"There can be no {self}.")
        padded = np.add(images[1:3], self.padding[:2]) + self.padding[2:]
        down, across = (
            (padded - np.multiply(self.dilation, np.subtract(self.kernel, 1)) - 1) // self.stride + 1
        ).tolist()
        fits = min(down, across, *images[1:]) > 0
        require(fits, f"A window of {self.kernel} does not fit images of {images[1:3]} with padding {self.padding}.")
        too_large = down * across * self.taps > MAX_TAPS or padded.max() > MAX_TAPS
        require(not too_large, f"The windows of one image would hold more than {MAX_TAPS:,} places.")
        return down, across

    def rounded_up(self, images: Shape) -> Window:
        """With more padding at the ends, for a last window that overhangs, unless that would start in the padding."""
        ends = []
        for axis, size in enumerate(images[1:3]):
            before, after, stride = self.padding[axis], self.padding[2 + axis], self.stride[axis]
            span = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            last = -((span - before - size - after) // stride) * stride  # where the last window starts
            ends.append(max(after, last + span - before - size) if last < before + size else after)
        return self._replace(padding=(*self.padding[:2], ends[0], ends[1]))

    def places(self, images: Shape, axis: int) -> Array:
        """(windows, taps) along one axis: the row or column that each reads. Padding lies outside the image."""
        starts = np.arange(self.counts(images)[axis]) * self.stride[axis] - self.padding[axis]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilation[axis]

    def sources(self, images: Shape) -> Array:
        """(windows, taps): the pixel that each reads, or -1 for padding."""
        rows, columns = self.places(images, 0)[:, None, :, None], self.places(images, 1)[None, :, None, :]
        inside = (rows >= 0) & (rows < images[1]) & (columns >= 0) & (columns < images[2])
        return np.where(inside, rows * images[2] + columns, -1).reshape(-1, self.taps).astype(np.int32)

    def sizes(self, images: Shape, counted: Margins = NO_MARGINS) -> Array:
        """For each window, how many of its taps lie on the image, or within the `counted` margins."""
        by_axis = [
            ((at := self.places(images, axis)) >= -counted[axis]) & (at < images[1 + axis] + counted[2 + axis])
            for axis in range(2)
        ]
        return np.outer(*[inside.sum(1) for inside in by_axis]).ravel()

    def gather(self, x: Array, fill: float = 0) -> Array:
        """(batch, windows, taps, channels). Only references lay all windows out like this."""
        pixels = x.reshape(len(x), -1, x.shape[3])
        return np.concatenate([pixels, np.full_like(pixels[:, :1], fill)], 1)[:, self.sources(x.shape)]

    def gather_some(self, x: Array, chosen: Array) -> Array:
        """(chosen, taps, channels), for windows that are counted through the whole batch."""
        sources = self.sources(x.shape)
        samples, windows = np.divmod(chosen, len(sources))
        taps = x.reshape(len(x), -1, x.shape[3])[samples[:, None], sources[windows]]
        taps[sources[windows] < 0] = 0
        return taps

    def scatter(self, g: Array, size: Pair) -> Array:
        """The gradient of `gather`: a pixel gets the sum over the taps that read it."""
        images = (len(g), *size, g.shape[3])
        pixels = np.zeros((len(g), math.prod(size) + 1, g.shape[3]), g.dtype)  # the last one stands for padding
        np.add.at(pixels.swapaxes(0, 1), self.sources(images), np.moveaxis(g, 0, 2))
        return pixels[:, :-1].reshape(images)


def without_padding(sources: Array) -> Array:
    """For a maximum, which is the same if the padding repeats a pixel of its own window."""
    return np.where(sources < 0, sources.max(1, keepdims=True), sources)
