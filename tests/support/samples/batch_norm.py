"""Samples for `minqat.ops.batch_norm`."""

import numpy as np

from minqat.ops.batch_norm import batch_norm
from tests.support.samples.common import SAMPLES, Sample, normal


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
