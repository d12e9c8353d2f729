"""What an observer has seen, and how that is saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minqat.core.errors import MinqatError, NotFiniteError
from minqat.core.op import Array
from minqat.core.reports import Summaries
from minqat.core.tensor import Operand
from minqat.formats.arrays import real_array
from minqat.ops.grid import axis_range, channel_layout
from minqat.quant.observers.statistics import Statistics

FORMAT, VERSION = "minqat observer", 1
UNNAMED = "The observed tensor"


def finite(ends: Array, name: str) -> Array:
    if not np.isfinite(ends).all():
        raise NotFiniteError(f"{name} holds {'NaN' if np.isnan(ends).any() else 'infinity'}, so it has no range.")
    if np.abs(ends).max() > np.finfo(np.float32).max:
        raise MinqatError(f"{name} has a range beyond float32, in which scales are kept.")
    return ends


def require_values(size: int, name: str) -> None:
    if not size:
        raise MinqatError(f"{name} is empty, so it has no range.")


def combined(calls: Sequence[Summaries]) -> Summaries:
    """The summaries that one call on all these calls' values would have given."""
    if len(calls) == 1:
        return calls[0]
    ends, *tallies = zip(*calls)
    return [np.max(ends, 0), *[np.array(tally, np.float64).sum(0) for tally in tallies]]


class Seen(NamedTuple):
    batches: int
    ends: Array  # (2, channels): the low and the high end of each
    statistics: Statistics | None = None

    @staticmethod
    def in_values(values: Operand, axis: int | None, name: str) -> Seen:
        array = real_array(values)
        array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
        array = array.reshape(channel_layout(array.shape, axis_range(axis, array.shape)))
        require_values(array.size, name)
        with np.errstate(all="ignore"):
            statistics = Statistics.of(array, axis is not None)
        is_finite = np.isfinite(statistics.mean).all()  # otherwise the values themselves tell NaN from infinity
        ends = [statistics.min, statistics.max] if is_finite else [array.min((0, 2)), array.max((0, 2))]
        return Seen(1, finite(np.array(ends, np.float64).reshape(2, -1), name), statistics)

    @staticmethod
    def in_summaries(summaries: Summaries, axis: int | None, name: str) -> Seen:
        """From the output of the `extremes` op and, if they follow, those of `histogram`."""
        ends = finite(summaries[0] * np.array([[-1.0], [1.0]]), name)
        if len(summaries) == 1:
            return Seen(1, ends)
        _, counts, sums = summaries
        finite(sums, f"{name}, once squared,")
        return Seen(1, ends, Statistics.of_summaries(ends, counts, sums, axis is not None))

    def state(self, channels: int) -> dict[str, Array]:
        ends = self.ends.copy() if self.batches else np.zeros((2, channels))
        return {"batches": np.array(self.batches), "ends": ends, **Statistics.state_of(self.statistics, ends.shape[1])}

    @staticmethod
    def from_state(state: Mapping[str, Array], axis: int | None, needs_statistics: bool, owner: str) -> Seen:
        if missing := sorted(NOTHING.state(1).keys() - state.keys()):
            raise MinqatError(f"The observer's state has no tensor named {' or '.join(missing)}.")
        batches, ends = np.ravel(state["batches"]), np.array(state["ends"], np.float64)
        fits = ends.ndim == 2 and len(ends) == 2 and ends.size and (axis is not None or ends.size == 2)
        fits = fits and batches.size == 1 and batches[0] >= 0
        if not fits or (finite(ends, "The saved state")[0] > ends[1]).any():
            raise MinqatError(f"The saved state does not fit {owner}: it needs a low and a high for each channel.")
        statistics = Statistics.from_state(state, ends.shape[1], axis is not None)
        if needs_statistics and batches[0] and statistics is None:
            raise MinqatError(f"The saved state has no histogram, which {owner} needs. It is another kind's.")
        return Seen(int(batches[0]), ends, statistics)


NOTHING = Seen(0, np.zeros((2, 1)))
