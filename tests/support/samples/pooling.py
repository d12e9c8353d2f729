"""Samples for `minqat.ops.pooling`."""

import numpy as np

from minqat.ops.pooling import avg_pool, max_pool
from minqat.ops.windows import NO_MARGINS, Window
from tests.support.samples.common import SAMPLES, Sample, normal

# The images, the window, and the margins that a mean counts.
POOLINGS = [
    ((2, 6, 4, 3), Window((2, 2), (2, 2), NO_MARGINS, (1, 1)), NO_MARGINS),
    ((2, 5, 7, 19), Window((3, 3), (2, 1), (1, 1, 1, 1), (1, 1)), (1, 1, 1, 1)),
    ((3, 5, 4, 33), Window((3, 2), (1, 2), (2, 0, 1, 1), (1, 1)), NO_MARGINS),
    ((2, 1, 8, 5), Window((1, 3), (1, 2), (0, 1, 0, 2), (1, 1)), (0, 1, 0, 1)),  # the last window overhangs
    ((2, 6, 7, 2), Window((2, 3), (1, 3), (1, 2, 0, 3), (3, 2)), (1, 0, 0, 1)),
    ((1, 1, 1, 1), Window((1, 1), (1, 1), NO_MARGINS, (1, 1)), NO_MARGINS),
]


def _max_samples(rng):
    for shape, window, _ in POOLINGS:
        yield Sample(normal(rng, *shape) - 3, **window._asdict())  # below zero, which padding must not stand for
        tied = rng.choice(np.float32([-2, -1, -1, -np.inf, np.nan]), shape, p=[0.3, 0.2, 0.2, 0.25, 0.05])
        yield Sample(tied, smooth=False, **window._asdict())


SAMPLES["max_pool"] = _max_samples


def _max_backward_samples(rng):
    for sample in _max_samples(rng):
        y = max_pool(*sample.inputs, **sample.attrs)
        yield Sample(normal(rng, *y.shape), *sample.inputs, y, **sample.attrs)


SAMPLES["max_pool_backward"] = _max_backward_samples


SAMPLES["avg_pool"] = lambda rng: [
    Sample(normal(rng, *shape), counted=counted, **window._asdict()) for shape, window, counted in POOLINGS
]


SAMPLES["avg_pool_backward"] = lambda rng: [
    Sample(normal(rng, *avg_pool(*s.inputs, **s.attrs).shape), size=s.inputs[0].shape[1:3], **s.attrs)
    for s in SAMPLES["avg_pool"](rng)
]
