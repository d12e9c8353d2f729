"""Samples for `minqat.ops.dense`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal

SAMPLES["matmul"] = lambda rng: [Sample(normal(rng, 2, 3, 7, 5), normal(rng, 2, 3, 5, 19))]


SAMPLES["weighted_sum"] = lambda rng: [Sample(normal(rng, 2, 5, 3), normal(rng, 2, 5, 3, 19))]


SAMPLES["weighted_sum_backward"] = lambda rng: [
    Sample(normal(rng, 2, 5, 19), normal(rng, 2, 5, 3), normal(rng, 2, 5, 3, 19))
]


def _embedding_samples(rng):
    yield Sample(rng.integers(0, 5, (3, 7), np.int32), normal(rng, 5, 19), sizes=(5,))
    yield Sample(rng.integers(0, (2, 5, 3), (3, 7, 3), np.int32), normal(rng, 10, 19), sizes=(2, 5, 3))
    yield Sample(np.array([[-1, 2], [2, 3]], np.int32), normal(rng, 5, 19), sizes=(2, 3), smooth=False)


SAMPLES["embedding"] = _embedding_samples


SAMPLES["embedding_backward"] = lambda rng: [
    Sample(normal(rng, *np.shape(s.inputs[0]), 19), s.inputs[0], **s.attrs) for s in _embedding_samples(rng)
]
