"""Search for the range whose grid does a histogram the least harm, by squared error or by KL divergence."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minqat.core.op import Array
from minqat.formats.arrays import run_op
from minqat.formats.codes import Codes
from minqat.quant.observers.statistics import Buckets

# (buckets, scale, least, most) -> the harm of each candidate. A candidate is a row of the last three, and its
# grid is scale times the whole numbers from least to most.
Harm = Callable[[Buckets, Array, Array, Array], Array]


def squared_error(buckets: Buckets, scale: Array, least: Array, most: Array) -> Array:
    columns = [np.ascontiguousarray(np.ravel(column), np.float64) for column in (*buckets, scale, least, most)]
    return run_op("squared_errors", *columns, work=int(buckets.counts.sum()))


def divergence(buckets: Buckets, scale: Array, least: Array, most: Array) -> Array:
    """KL(P, Q), times the count, by the method of TensorRT's entropy calibration.

    P is the histogram with what is clipped piled on the outermost bucket that is kept. Q spreads each code's
    own values evenly over the occupied buckets that round to it.
    """
    middles, counts = (buckets.starts + buckets.stops) / 2, buckets.counts
    widths = np.maximum(buckets.stops - buckets.starts, np.abs(middles) / 256)  # the extremes have none
    totals = np.concatenate([[0], np.cumsum(counts)])
    harms = np.full(len(scale), np.inf)
    for candidate, codes in enumerate(np.rint(middles / scale)):
        begin, end = np.searchsorted(codes, [least[candidate, 0], most[candidate, 0] + 1])
        if begin < end:
            kept, room = counts[begin:end], widths[begin:end]
            code = (codes[begin:end] - codes[begin]).astype(np.intp)
            q = np.bincount(code, kept)[code] * room / np.bincount(code, room)[code]
            p = kept.astype(np.float64)
            p[0] += totals[begin]
            p[-1] += totals[-1] - totals[end]
            harms[candidate] = p @ np.log(p / q)
    return harms


def best_range(histogram: Buckets, codes: Codes, harm: Harm) -> tuple[float, float]:
    """The (low, high), within the extremes, of least harm. Among equals the widest wins.

    Harm has more than one valley when there are outliers, so coarse sweeps come first: of both ends together,
    then of each. Ever finer lattices around the best pair follow.
    """
    lowest, highest = histogram.starts[0], histogram.stops[-1]
    nonzero = histogram.starts + histogram.stops != 0  # zero is on every grid
    if lowest == highest or not nonzero.any():
        return lowest, highest
    buckets = Buckets(*[column[nonzero] for column in histogram])
    limits = np.maximum([-lowest, highest], 0)

    def best_of(reaches: Array) -> Array:
        """A row of `reaches` says how far a candidate goes below zero and above it."""
        reaches = np.array(sorted(set(map(tuple, np.minimum(reaches, limits).tolist())), reverse=True))
        grids = codes.fit(-reaches[:, 0], reaches[:, 1])
        scale, zero_point = grids.scale[:, None], grids.zero_point[:, None].astype(np.float64)
        harms = harm(buckets, scale, codes.qmin - zero_point, codes.qmax - zero_point)
        return reaches[np.argmax(harms <= harms.min() + 1e-9 * abs(harms.min()))]

    magnitudes = np.maximum(-buckets.starts, buckets.stops)
    median = np.quantile(magnitudes, 0.5, weights=buckets.counts, method="inverted_cdf")
    sweep = np.geomspace(limits.max(), median / 2, 32)[:, None]
    best = best_of(sweep * [1, 1])
    two_ends = limits.all() and not codes.symmetric
    for moving in np.eye(2, dtype=bool) if two_ends else ():
        best = best_of(np.vstack([best, np.where(moving, sweep, best)]))
    line = np.linspace(-1, 1, 5 if two_ends else 17)
    lattice = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2) if two_ends else line[:, None] * [1, 1]
    span = max(float(sweep[0, 0] / sweep[1, 0]), 1.25)
    while span > 1.005:
        best = best_of((best if two_ends else best.max()) * span**lattice)
        span **= 0.5 if two_ends else 0.25
    return float(np.clip(-best[0], lowest, highest)), float(np.clip(best[1], lowest, highest))
