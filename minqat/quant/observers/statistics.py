"""Statistics of a stream of values, in bounded memory: extremes, moments and a histogram.

A value's bucket is the top 16 bits of its float32: the sign, the exponent and 7 bits of mantissa. So there is
no range to choose and nothing to rebin, counts merge exactly, and no bucket is wider than 1/128 of the values
in it. Only the buckets that hold something are kept, of 65,536 for each channel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.formats.arrays import run_op
from minqat.ops.ranges import KEY_SHIFT, KEYS, LOWEST_KEY, row_moments

_BUCKETS = 1 << 16  # numbered in the order of their values
_ZERO = _BUCKETS // 2  # the bucket of zero, whichever its sign
_CHUNK = 1 << 18  # values taken at a time, which bounds the temporary arrays


def _bucket_of(negative: Array, key: Array) -> Array:
    return np.where(negative, _ZERO - key, _ZERO + key)


_BUCKET_OF_TOP = _bucket_of(*np.divmod(np.arange(_BUCKETS, dtype=np.int32), _ZERO))


class Buckets(NamedTuple):
    """One channel's values, in order: `counts[i]` of them lie from `starts[i]` to `stops[i]`."""

    starts: Array
    stops: Array
    counts: Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """What an observer has seen. Each figure is a scalar, or a vector with an entry for each channel."""

    _moments: Array  # (5, channels): count, mean, summed squared deviations, minimum, maximum
    _places: Array  # channel * _BUCKETS + bucket, rising
    _counts: Array
    _by_channel: bool

    @staticmethod
    def of(values: Array, by_channel: bool) -> Statistics:
        """Of values laid out as (outer, channels, inner). If one is not finite, neither is the mean."""
        outer, channels, inner = values.shape
        if channels == 1 and values.dtype == np.float32 and values.flags.c_contiguous and values.size < 2**31:
            # The kernel makes no temporary arrays, so it can take everything at once.
            return dataclasses.replace(Statistics._of_rows(values.reshape(1, -1)), _by_channel=by_channel)
        together, rows = max(1, _CHUNK // (outer * inner)), max(1, _CHUNK // inner)

        def of_block(block: Array) -> Statistics:
            chunks = (
                block[:, row : row + rows, column : column + _CHUNK].reshape(len(block), -1)
                for row in range(0, outer, rows)
                for column in range(0, inner, _CHUNK)
            )
            return functools.reduce(Statistics.merged, map(Statistics._of_rows, chunks))

        firsts = range(0, channels, together)
        blocks = [of_block(values.swapaxes(0, 1)[first : first + together]) for first in firsts]
        moments = np.hstack([block._moments for block in blocks])
        places = np.hstack([first * _BUCKETS + block._places for first, block in zip(firsts, blocks)])
        return Statistics(moments, places, np.hstack([block._counts for block in blocks]), by_channel)

    @staticmethod
    def _of_rows(rows: Array) -> Statistics:
        rows = np.ascontiguousarray(rows)
        if len(rows) == 1:
            figures, counts = run_op("tally", rows[0], work=rows.size if rows.dtype == np.float32 else 0)
            places = np.flatnonzero(counts > 0)
            return Statistics(figures, places, counts[places].astype(np.int64), True)
        buckets = np.sort(_BUCKET_OF_TOP.take(rows.astype(np.float32, copy=False).view(np.uint32) >> KEY_SHIFT))
        return Statistics(row_moments(rows), *_runs((np.arange(len(rows))[:, None] * _BUCKETS + buckets).ravel()), True)

    @staticmethod
    def of_summaries(ends: Array, histogram: Array, sums: Array, by_channel: bool) -> Statistics:
        """From the extremes and the outputs of the `histogram` op, whose first bucket stands for zero."""
        found = np.flatnonzero(histogram.ravel() > 0)
        channel, negative, key = np.unravel_index(found, (len(histogram), 2, KEYS))
        places = channel * _BUCKETS + _bucket_of(negative, np.where(key, key + LOWEST_KEY, 0))
        counts = histogram.ravel()[found].astype(np.int64)
        count, (total, squares) = np.bincount(channel, counts), sums.astype(np.float64)
        moments = np.array([count, total / count, np.maximum(squares - total**2 / count, 0), *ends])
        return Statistics(moments, *_tallied(places, counts), by_channel)

    def merged(self, other: Statistics) -> Statistics:
        count, mean, spread, low, high = self._moments
        added, its_mean, its_spread, its_low, its_high = other._moments
        gap, share = its_mean - mean, added / (count + added)
        pooled = count + added, mean + gap * share, spread + its_spread + gap**2 * count * share
        moments = np.array([*pooled, np.minimum(low, its_low), np.maximum(high, its_high)])
        places, counts = np.append(self._places, other._places), np.append(self._counts, other._counts)
        return Statistics(moments, *_tallied(places, counts), self._by_channel)

    def _shaped(self, figures: Array) -> Array:
        return figures.copy() if self._by_channel else figures.T[0].T

    @property
    def count(self) -> int:
        """How many values each channel has had."""
        return int(self._moments[0, 0])

    @property
    def mean(self) -> Array:
        return self._shaped(self._moments[1])

    @property
    def std(self) -> Array:
        """The standard deviation, with NumPy's divisor: the count."""
        return self._shaped(np.sqrt(self._moments[2] / self.count))

    @property
    def min(self) -> Array:
        return self._shaped(self._moments[3])

    @property
    def max(self) -> Array:
        return self._shaped(self._moments[4])

    def percentile(self, percent: ArrayLike) -> Array:
        """As `numpy.percentile`, from the two nearest ranks. Each of them is found to within 1/128 of its value."""
        percents = np.asarray(percent, np.float64)
        if not ((percents >= 0) & (percents <= 100)).all():
            raise MinqatError(f"A percentile must be from 0 to 100, not {percents}.")
        rank = percents / 100 * (self.count - 1)
        figures = []
        for starts, stops, counts in self.buckets():
            ranks, totals = np.stack([np.floor(rank), np.ceil(rank)]), np.cumsum(counts)
            at = np.minimum(np.searchsorted(totals, ranks, "right"), len(totals) - 1)
            below, above = stops[at] - (stops - starts)[at] * np.maximum(totals[at] - ranks - 0.5, 0) / counts[at]
            figures.append(below + (above - below) * (rank % 1))
        return self._shaped(np.stack(figures, -1))

    def buckets(self) -> list[Buckets]:
        """Each channel's histogram. The two extremes are known exactly, so each has a bucket of no width."""
        channel, signed_key = self._places // _BUCKETS, self._places % _BUCKETS - _ZERO
        keys = np.abs(signed_key) + np.array([[0], [1]])
        edges = np.sign(signed_key) * (keys << KEY_SHIFT).astype(np.int32).view(np.float32)
        starts, stops = np.clip(np.sort(edges, 0), *self._moments[3:, channel])
        bounds = np.searchsorted(channel, range(self._moments.shape[1] + 1))
        histograms = []
        for begin, end, (low, high) in zip(bounds, bounds[1:], self._moments[3:].T):
            counts = np.concatenate([[1], self._counts[begin:end], [1]])
            counts[1] -= 1
            counts[-2] -= 1  # negative if there was only one value, and dropped like an empty bucket
            sides = [np.concatenate([[low], side[begin:end], [high]]) for side in (starts, stops)]
            histograms.append(Buckets(*[column[counts > 0] for column in (*sides, counts)]))
        return histograms

    @staticmethod
    def state_of(statistics: Statistics | None, channels: int) -> dict[str, Array]:
        if statistics is None:
            return {"moments": np.zeros((5, channels)), "buckets": np.zeros((0, 2), np.int64)}
        buckets = np.stack([statistics._places, statistics._counts], 1).astype(np.int64)
        return {"moments": statistics._moments.copy(), "buckets": buckets}

    @staticmethod
    def from_state(state: Mapping[str, Array], channels: int, by_channel: bool) -> Statistics | None:
        moments, buckets = np.array(state["moments"], np.float64), np.array(state["buckets"], np.int64)
        if moments.shape == (5, channels) and buckets.shape[1:] == (2,) and np.isfinite(moments).all():
            places, counts = buckets.T
            if not len(buckets):
                return None
            in_order = (np.diff(places, prepend=-1, append=channels * _BUCKETS) > 0).all() and (counts > 0).all()
            if in_order and np.array_equal(np.bincount(places // _BUCKETS, counts), moments[0]):
                return Statistics(moments, places, counts, by_channel)
        raise MinqatError("The observer's saved histogram is damaged: it does not agree with its moments.")

    def __repr__(self) -> str:
        figures = (f"{name}={getattr(self, name)}" for name in ("count", "mean", "std", "min", "max"))
        return f"Statistics({', '.join(figures)})"


def _runs(ordered: Array) -> tuple[Array, Array]:
    """Each value once, and how often it occurs."""
    firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    return ordered[firsts], np.diff(firsts, append=len(ordered))


def _tallied(places: Array, counts: Array) -> tuple[Array, Array]:
    """Each place once and in order, with the sum of its counts."""
    order = np.argsort(places, kind="stable")
    ordered, totals = places[order], np.cumsum(counts[order])
    lasts = np.flatnonzero(np.append(ordered[1:] != ordered[:-1], True))
    return ordered[lasts], np.diff(totals[lasts], prepend=0)
