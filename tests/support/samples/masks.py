"""Samples for `minqat.ops.masks`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal

SAMPLES["mask"] = lambda rng: [
    Sample(rng.integers(0, 2, (3, 2, 19), np.int32)),
    Sample(np.array([1, -1, 0, 2], np.int32)),
]


def _hide_samples(rng):
    for shape in ((2, 3, 5, 19), (2, 1, 1, 19), (5, 19), (2, 3, 5, 1)):
        yield Sample(normal(rng, 2, 3, 5, 19), rng.choice(np.float32([0, 0, 0.5, -0.5, 0.51, -1, 2]), shape))


SAMPLES["hide"] = SAMPLES["hide_backward"] = _hide_samples
