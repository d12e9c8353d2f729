"""Samples for `minqat.ops.images`."""

import numpy as np
from minqat.ops.images import batch_norm, patches

from tests.support.samples.common import SAMPLES, Sample, normal


def patches_samples(rng):
    for shape, kernel, stride, padding, edge in (
        ((2, 3, 5, 7), (3, 3), (1, 1), (1, 1), False),
        ((3, 2, 7, 6), (2, 3), (3, 2), (0, 3), False),
        ((2, 19, 5, 4), (3, 2), (2, 1), (1, 1), True),
        ((1, 1, 1, 1), (1, 1), (1, 1), (0, 0), False),
    ):
        yield Sample(normal(rng, *shape), kernel=kernel, stride=stride, padding=padding, edge=edge)


SAMPLES["patches"] = patches_samples


SAMPLES["patches_backward"] = lambda rng: [
    Sample(normal(rng, *patches(*s.inputs, **s.attrs).shape), size=s.inputs[0].shape[2:], **s.attrs)
    for s in patches_samples(rng)
]


def _row_max_samples(rng):
    yield from (Sample(normal(rng, 3, 7, width)) for width in (1, 4, 19))
    tied = rng.integers(-2, 1, (21, 4)).astype(np.float32)
    tied[0, 1:3] = np.nan
    yield Sample(tied, smooth=False)


SAMPLES["row_max"] = _row_max_samples


SAMPLES["row_max_backward"] = lambda rng: [
    Sample(normal(rng, *s.inputs[0].shape[:-1]), *s.inputs) for s in _row_max_samples(rng)
]


def _batch_norm_samples(rng):
    for shape in ((5, 3, 4, 5), (7, 19), (2, 1, 37)):
        for training in (0, 1):
            gain, bias, running = normal(rng, shape[1]), normal(rng, shape[1]), normal(rng, 2, shape[1]) ** 2
            yield Sample(normal(rng, *shape) + 3, gain, bias, running, np.array(training, np.float32), epsilon=1e-2)


SAMPLES["batch_norm"] = _batch_norm_samples


def _batch_norm_backward_samples(rng):
    for sample in _batch_norm_samples(rng):
        y, moments = batch_norm(*sample.inputs, **sample.attrs)
        yield Sample(normal(rng, *y.shape), *sample.inputs[:2], moments, sample.inputs[4], **sample.attrs)


SAMPLES["batch_norm_backward"] = _batch_norm_backward_samples
