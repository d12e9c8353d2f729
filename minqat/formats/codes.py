"""The codes of a grid, before it has a scale: their bits, their sign, and whether zero is in the middle."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.formats.qparams import QParams
from minqat.ops.grid import choose_grid


@dataclass(frozen=True)
class Codes:
    """Which codes a grid has. A symmetric grid gives up the lowest, so that zero is its middle."""

    bits: int = 8
    signed: bool = True
    symmetric: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int | np.integer) or not 2 <= self.bits <= 16:
            raise MinqatError(f"A grid has 2 to 16 bits, not {self.bits!r}.")

    @property
    def qmax(self) -> int:
        return 2 ** (int(self.bits) - self.signed) - 1

    @property
    def qmin(self) -> int:
        return self.qmax - 2 ** int(self.bits) + 1 + self.symmetric

    @property
    def middle(self) -> int:
        return 0 if self.signed else 2 ** (int(self.bits) - 1)

    @property
    def dtype(self) -> np.dtype[np.integer]:
        return np.dtype(f"{'i' if self.signed else 'u'}{1 if self.bits <= 8 else 2}")

    def fit(self, low: ArrayLike, high: ArrayLike) -> QParams:
        """The finest grid for values from `low` to `high`, which may have an entry for each channel."""
        with np.errstate(over="ignore"):
            ends = np.array([low, high], np.float32)
        if not np.isfinite(ends).all():
            raise MinqatError("The range is beyond float32, in which scales are kept.")
        scale, zero_point = choose_grid(ends[0], ends[1], self.qmin, self.qmax, self.symmetric)
        return QParams(scale, zero_point, self.qmin, self.qmax)

    def with_scale(self, scale: ArrayLike, zero_point: ArrayLike) -> QParams:
        """A caller's own parameters, once they are checked."""
        qparams = QParams.checked(scale, zero_point, self.qmin, self.qmax)
        if self.symmetric and (qparams.zero_point != self.middle).any():
            raise MinqatError(f"The zero point of this symmetric grid must be {self.middle}.")
        return qparams
