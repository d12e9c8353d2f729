"""Samples for `minqat.ops.weight_grids`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _weight_grids_samples(rng):
    on = np.array(1, np.float32)
    for channels, groups, symmetric in ((15, 3, True), (15, 1, False), (3, 3, False), (1, 1, True)):
        weight, bias = normal(rng, 3, 5, 19), normal(rng, 3, 5)
        weight[0, 0], weight[0, 1], bias[0, 1] = 0, 0, 0
        weight[1] *= 1e-9
        grid = sample_grid(rng.uniform(0.01, 0.1, groups))
        attrs = {"channels": channels, "qmin": -7 if symmetric else -8, "qmax": 7, "symmetric": symmetric}
        yield Sample(weight, bias, grid, on, **attrs)
        yield Sample(weight, None, None, on, **attrs)


SAMPLES["weight_grids"] = _weight_grids_samples


def _learned_grids_samples(rng):
    start = sample_grid(rng.uniform(0.1, 1, 19))
    yield Sample(normal(rng, 2, 19), start, None, None, pace=3.0, damping=1.0, symmetric=True)
    for channels, groups, symmetric in ((15, 3, True), (15, 1, False), (3, 3, False), (1, 1, False)):
        start = sample_grid(10 ** rng.uniform(-10, 0, channels), rng.integers(-8, 8, channels))
        inputs = normal(rng, 2, channels), start, normal(rng, 3, 5), sample_grid(rng.uniform(0.01, 0.1, groups))
        yield Sample(*inputs, pace=0.7, damping=0.3, symmetric=symmetric)
    # Biases so large that their floor holds up some scales of an ordinary size.
    start = sample_grid(rng.uniform(0.1, 1, 15), rng.integers(-8, 8, 15))
    inputs = normal(rng, 2, 15), start, 1e7 * normal(rng, 3, 5), sample_grid(0.02)
    yield Sample(*inputs, pace=0.7, damping=0.3, symmetric=False)


SAMPLES["learned_grids"] = _learned_grids_samples
