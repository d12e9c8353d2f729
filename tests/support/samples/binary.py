"""Samples for `minqat.ops.binary`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal


def _binary_samples(rng):
    pairs = [((3, 19), (3, 19)), ((2, 5, 17), (2, 1, 17)), ((4, 1), (7,)), ((), (5,)), ((), ())]
    for left, right in [*pairs, ((2, 1, 3, 1, 2), (2, 1, 3, 1))]:
        away_from_zero = rng.uniform(0.5, 2, right) * rng.choice([-1, 1], right)
        yield Sample(normal(rng, *left), np.asarray(away_from_zero, np.float32))


SAMPLES.update(dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum"), _binary_samples))


def _off_zero_samples(rng):
    yield Sample(normal(rng, 3, 19), np.array(0.25, np.float32))
    yield Sample(np.rint(normal(rng, 2, 3, 19)), np.float32([[1], [2], [0]]), smooth=False)


SAMPLES["off_zero"] = _off_zero_samples
