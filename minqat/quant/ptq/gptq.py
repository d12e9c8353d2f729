"""Rounding that compensates its error: GPTQ (Frantar et al., arXiv:2210.17323), in the form that needs no inverse.

A layer had the float weight W and input, and now gets another input x. With the weight W + E, its results are off by
E x - r, where r is what the earlier layers' rounding has lost. Let H = mean(x x') = L L', with L lower triangular, and
Z = mean(r x') / L'. Then the mean squared error is |E L - Z|**2, plus what no weight can change.

Column k of E L holds only columns k and later of E. So the columns are rounded from the last to the first, each to
the code that best cancels its own column of E L - Z. Arrays have a first axis for the layer's groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from minqat.core.op import Array

Rounding: TypeAlias = Callable[[Array], Array]  # of some columns of a weight, as (groups, columns, outputs)
WIDEST = 6144  # inputs whose moments are held together. A wider layer is compensated in parts
_BLOCK = 64
_DAMPING = 0.01  # of the inputs' energy, which pulls E towards 0. It makes a singular H regular
_SCARCITY = 1.5  # and this much more if there are only as many rows as inputs, so that they are not fitted by chance


class Moments:
    """Sums over the rows of a layer's input x, as (groups, rows, inputs), and of what its results have lost, r."""

    def __init__(self, x: Array, r: Array, run: int = 1) -> None:
        """A part is a whole number of `run`s."""
        (groups, _, inputs), self.rows = x.shape, 0
        width = -(-inputs // run // -(-inputs // WIDEST)) * run
        self.parts = [slice(start, min(start + width, inputs)) for start in range(0, inputs, width)]
        self._origin = x.mean(1, keepdims=True)  # sums are taken about this, which keeps their digits
        self._x, self._r = np.zeros((groups, 1, inputs)), np.zeros((groups, 1, r.shape[2]))
        self._xr = np.zeros((groups, inputs, r.shape[2]))
        self._xx = [np.zeros((groups, *[part.stop - part.start] * 2)) for part in self.parts]

    def add(self, x: Array, r: Array) -> None:
        x = x - self._origin
        self.rows += x.shape[1]
        self._x += x.sum(1, np.float64, keepdims=True)
        self._r += r.sum(1, np.float64, keepdims=True)
        self._xr += x.swapaxes(1, 2) @ r
        for part, total in zip(self.parts, self._xx):
            total += x[..., part].swapaxes(1, 2) @ x[..., part]

    @property
    def mean_input(self) -> Array:
        return self._origin + self._x / self.rows

    @property
    def mean_loss(self) -> Array:
        return self._r / self.rows

    def second(self, part: slice, centred: bool) -> tuple[Array, Array]:
        """mean(x x') and mean(x r') for a part of x. They are `centred` if a bias will take care of the means."""
        offset, mean = (each[..., part].swapaxes(1, 2) for each in (self._x / self.rows, self.mean_input))
        xx = self._xx[self.parts.index(part)] / self.rows
        xx -= offset * offset.swapaxes(1, 2)
        xr = self._xr[:, part] / self.rows - offset * self.mean_loss
        return (xx, xr) if centred else (xx + mean * mean.swapaxes(1, 2), xr + mean * self.mean_loss)

    @property
    def energy(self) -> Array:
        """(groups, inputs): mean(x**2)."""
        squares = np.concatenate([np.einsum("gii->gi", total) for total in self._xx], 1) / self.rows
        return np.maximum(squares - np.square(self._x / self.rows)[:, 0], 0) + np.square(self.mean_input)[:, 0]


class Factor(NamedTuple):
    """L and Z' for the weight's `columns`, in that order."""

    columns: Array
    lower: Array
    aim: Array

    @property
    def pivots(self) -> Array:
        """(groups, columns): what is left of a column's squared rounding error, once the others have made up for it."""
        return np.square(np.einsum("gii->gi", self.lower))


def factors(moments: Moments, centred: bool, keeps_order: bool = False) -> list[Factor]:
    """The inputs of most energy are rounded first, while most others are still free to make up for them."""
    found = []
    for part in moments.parts:
        xx, xr = moments.second(part, centred)
        energy = np.maximum(np.einsum("gii->gi", xx), 1e-6 * moments.energy[:, part])  # a constant input has noise
        order = np.arange(energy.shape[1]) if keeps_order else np.argsort(energy.sum(0), kind="stable")
        xx, energy = xx[:, order[:, None], order], energy[:, order]
        typical = np.where(energy.any(1), energy.mean(1), 1)[:, None]
        np.einsum("gii->gi", xx)[...] += (_DAMPING + _SCARCITY * len(order) / moments.rows) * (typical + energy) / 2
        lower = np.linalg.cholesky(xx)
        # Each part would make up for the same loss, so each takes its share.
        aim = _solved(lower, xr[:, order]) / len(moments.parts)
        found.append(Factor(order + part.start, lower.astype(np.float32), aim.astype(np.float32)))
    return found


def _solved(lower: Array, right: Array) -> Array:
    """By forward substitution, which NumPy lacks."""
    result = np.empty_like(right)
    for start in range(0, right.shape[1], _BLOCK):
        own = slice(start, start + _BLOCK)
        known = lower[:, own, :start] @ result[:, :start]
        result[:, own] = np.linalg.solve(lower[:, own, own], right[:, own] - known)
    return result


def compensated(weight: Array, parts: list[Factor], rounded: Rounding, run: int = 1) -> tuple[Array, Array]:
    """For a weight of (groups, inputs, outputs): the values to round in its place, and each output's |E L - Z|**2.

    Each `run` of columns is rounded at once, as a format with a scale for each block needs.
    """
    wanted, loss, block = np.empty_like(weight), np.zeros(weight.shape[::2]), run * max(1, _BLOCK // run)
    for columns, lower, aim in parts:
        original = weight[:, columns]
        errors, upper = np.zeros_like(original), lower.swapaxes(1, 2)
        for start in reversed(range(0, len(columns), block)):
            stop = min(start + block, len(columns))
            missing = aim[:, start:stop] - upper[:, start:stop, stop:] @ errors[:, stop:]
            for at in reversed(range(start, stop, run)):
                own, later = slice(at, at + run), slice(at + run, stop)
                rest = missing[:, at - start : at - start + run] - upper[:, own, later] @ errors[:, later]
                pivot = upper[:, own, own]
                values = original[:, own] + (rest / pivot if run == 1 else np.linalg.solve(pivot, rest))
                wanted[:, columns[own]], errors[:, own] = values, rounded(values) - original[:, own]
                loss += np.square(pivot @ errors[:, own] - rest).sum(1)
    return wanted, loss
