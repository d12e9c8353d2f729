"""Which rows of a panel train a model, which validate it, and which test it."""

from __future__ import annotations

import dataclasses

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.forecast.tables.panel import Panel

TRAINING, VALIDATION, TEST = range(3)


@dataclasses.dataclass(frozen=True)
class TimeSplit:
    """70/10/20 by time. A saved model keeps its own, and one of release 0.1 has the defaults."""

    by_series: bool = False  # whether each series is cut by its own rows, even if the table has times
    least: int = 0  # the rows that validation and test each get, however short the table is

    def __post_init__(self) -> None:
        if type(self.least) is not int or not 0 <= self.least < 2**31:
            raise MinqatError(f"A part of the split cannot have {self.least!r} rows.")

    @staticmethod
    def choose(panel: Panel, lookback: int, horizon: int) -> TimeSplit:
        """Cutting all series at the same moments keeps the future out of training, but may leave some unchecked."""
        together, apart = TimeSplit(False, horizon), TimeSplit(True, horizon)
        whole = [_has_every_part(split.edges(panel), lookback, horizon) for split in (together, apart)]
        return apart if (whole[1] & ~whole[0]).any() else together

    def _cuts(self, length: int) -> list[int]:
        test = min(length * 8 // 10, length - self.least)
        return [max(0, min(length * 7 // 10, test - self.least)), max(0, test)]

    def edges(self, panel: Panel) -> Array:
        """(series, 4): the rows where the training, validation and test parts start, and where they end."""
        spans = [(start, stop) for start, stop, _ in panel.spans()]
        if self.by_series or not panel.columns.time:
            return np.array([[start, *start + np.array(self._cuts(stop - start)), stop] for start, stop in spans])
        periods = {(panel.times[start], stop - start): panel.times[start:stop] for start, stop in spans if start < stop}
        moments = np.unique(np.concatenate(list(periods.values())))
        cuts = moments[self._cuts(len(moments))]
        return np.array(
            [[start, *start + np.searchsorted(panel.times[start:stop], cuts), stop] for start, stop in spans]
        )

    def training(self, panel: Panel) -> Array:
        """(series, 2): the first training row, and the row after the last."""
        return self.edges(panel)[:, :2]


def _has_every_part(edges: Array, lookback: int, horizon: int) -> Array:
    return np.all(np.diff(edges) >= np.array([lookback + horizon, horizon, horizon]), axis=1)
