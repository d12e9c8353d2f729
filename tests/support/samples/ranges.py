"""Samples for `minqat.ops.ranges`."""

import numpy as np

from tests.support.samples.common import CHANNEL_LAYOUTS, SAMPLES, Sample, normal


def _extremes_samples(rng):
    for shape, axes in CHANNEL_LAYOUTS:
        for offset, due in ((9, 1), (-9, 1), (0, 0)):
            yield Sample(np.asarray(normal(rng, *shape) + offset), np.array(due, np.float32), axes=axes)
        poisoned = normal(rng, *shape)
        poisoned.flat[poisoned.size // 2] = np.nan
        yield Sample(poisoned, np.array(1, np.float32), axes=axes)


SAMPLES["extremes"] = _extremes_samples


def _histogram_samples(rng):
    for shape, axes in (((137,), (0, 0)), ((3, 5, 19), (1, 2)), ((40, 3), (1, 2)), ((), (0, 0))):
        for due in (0, 1):
            yield Sample(np.asarray(np.round(normal(rng, *shape), 1)), np.array(due, np.float32), axes=axes)
    yield Sample(np.array([0, -0.0, 1e-20, 2**-32, 2**32, -1e12], np.float32), np.array(1, np.float32), axes=(0, 0))


SAMPLES["histogram"] = _histogram_samples


SAMPLES["tally"] = lambda rng: [Sample(np.round(normal(rng, 137), 1)), Sample(normal(rng, 1) - 50)]


def _squared_errors_samples(rng):
    edges = np.sort(np.append(rng.standard_t(2, 37), [0.3, 0.3]))
    grids = np.geomspace(0.01, 3, 5), np.arange(-4.0, 1), np.arange(5.0, 100, 20)
    yield Sample(edges[:-1], edges[1:], rng.integers(1, 9, 38).astype(np.float64), *grids)


SAMPLES["squared_errors"] = _squared_errors_samples
