"""Samples for `minqat.ops.codes`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _samples(rng):
    for start, run, scales in ((0, 101, 1), (7, 19, 3), (40, 1, 5), (7, 1, 37), (2**33, 32, 4)):
        grid = sample_grid(rng.uniform(0.05, 0.4, scales), rng.integers(-3, 4, scales))
        ties = (rng.integers(-12, 12, 101).astype(np.float32) + 0.5) * grid[0, 0]
        for x in (normal(rng, 101), ties, np.array([3e9, -np.inf, np.inf], np.float32)):
            yield Sample(x, grid, start=start, run=run)


SAMPLES["encode_integers"] = _samples
