"""The observers that choose a range from a histogram, and may cut off its tails for a finer grid."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.formats.codes import Codes
from minqat.quant.observers import search
from minqat.quant.observers.observer import Observer
from minqat.quant.observers.seen import UNNAMED


class Percentile(Observer):
    """From the percentile 100 - `percent` to the percentile `percent`."""

    clips, _settings = True, ("percent",)

    def __init__(self, percent: float = 99.9, *, axis: int | None = None, name: str = UNNAMED) -> None:
        if not 50 <= percent <= 100:
            raise MinqatError(f"The percentile must be from 50 to 100, as in 99.9, not {percent}.")
        super().__init__(axis=axis, name=name)
        self.percent = percent

    def _choose(self, codes: Codes) -> Array:
        return self.statistics.percentile([100 - self.percent, self.percent])


class MeanStd(Observer):
    """So many standard deviations on each side of the mean, but never past the extremes."""

    clips, _settings = True, ("deviations",)

    def __init__(self, deviations: float = 3.0, *, axis: int | None = None, name: str = UNNAMED) -> None:
        if not 0 < deviations < math.inf:
            raise MinqatError(f"The number of deviations must be positive and finite, not {deviations}.")
        super().__init__(axis=axis, name=name)
        self.deviations = deviations

    def _choose(self, codes: Codes) -> Array:
        seen = self.statistics
        return np.clip(seen.mean + np.array([[-1], [1]]) * self.deviations * seen.std, *self._seen.ends)


class _Searching(Observer):
    clips, _settings = True, ("bits", "symmetric")
    _harm: ClassVar[search.Harm]

    def __init__(self, bits: int = 8, symmetric: bool = False, *, axis: int | None = None, name: str = UNNAMED) -> None:
        self._codes = Codes(bits, symmetric=symmetric)
        super().__init__(axis=axis, name=name)

    @property
    def bits(self) -> int:
        return self._codes.bits

    @property
    def symmetric(self) -> bool:
        return self._codes.symmetric

    def _choose(self, codes: Codes) -> Array:
        return np.array([search.best_range(each, codes, type(self)._harm) for each in self.statistics.buckets()]).T


class Entropy(_Searching):
    """The range whose grid loses least of the histogram's shape, by KL divergence. A quantizer's own bits win."""

    _harm = search.divergence


class MSE(_Searching):
    """The range whose grid has the least squared error. A quantizer's own bits win."""

    _harm = search.squared_error
