"""Samples for `minqat.ops.ranges`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _histogram_samples(rng):
    for shape, axes in (((137,), (0, 0)), ((3, 5, 19), (1, 2)), ((40, 3), (1, 2)), ((), (0, 0))):
        for due in (0, 1):
            yield Sample(np.asarray(np.round(normal(rng, *shape), 1)), np.array(due, np.float32), axes=axes)
    yield Sample(np.array([0, -0.0, 1e-20, 2**-32, 2**32, -1e12], np.float32), np.array(1, np.float32), axes=(0, 0))


SAMPLES["histogram"] = _histogram_samples


def _squared_errors_samples(rng):
    edges = np.sort(np.append(rng.standard_t(2, 37), [0.3, 0.3]))
    grids = np.geomspace(0.01, 3, 5), np.arange(-4.0, 1), np.arange(5.0, 100, 20)
    yield Sample(edges[:-1], edges[1:], rng.integers(1, 9, 38).astype(np.float64), *grids)


SAMPLES["tally"] = lambda rng: [Sample(np.round(normal(rng, 137), 1)), Sample(normal(rng, 1) - 50)]


SAMPLES["squared_errors"] = _squared_errors_samples


def _learned_grids_samples(rng):
    start = sample_grid(rng.uniform(0.1, 1, 19))
    yield Sample(normal(rng, 2, 19), start, None, None, pace=3.0, damping=1.0, symmetric=True)
    for channels, groups, symmetric in ((15, 3, True), (15, 1, False), (3, 3, False), (1, 1, False)):
        start = sample_grid(10 ** rng.uniform(-10, 0, channels), rng.integers(-8, 8, channels))
        inputs = normal(rng, 2, channels), start, normal(rng, 3, 5), sample_grid(rng.uniform(0.01, 0.1, groups))
        yield Sample(*inputs, pace=0.7, damping=0.3, symmetric=symmetric, smooth=False)


SAMPLES["learned_grids"] = _learned_grids_samples
