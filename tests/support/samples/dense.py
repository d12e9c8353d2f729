"""Samples for `minqat.ops.dense`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal

_LINEAR_SIZES = [((5,), 7, 3), ((2, 13), 19, 35), ((1,), 1, 17), ((), 4, 1), ((67, 5), 9, 16)]  # rows, in, out


SAMPLES["linear_backward_input"] = lambda rng: [
    Sample(normal(rng, *rows, *groups, outputs), normal(rng, *groups, outputs, inputs))
    for rows, inputs, outputs in _LINEAR_SIZES
    for groups in ((), (3,))
]


SAMPLES["linear_backward_weight"] = lambda rng: [
    Sample(normal(rng, *rows, *groups, outputs), normal(rng, *rows, *groups, inputs), grouped=bool(groups))
    for rows, inputs, outputs in _LINEAR_SIZES
    for groups in ((), (3,))
]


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


def _linear_samples(rng, *groups):
    for rows, inputs, outputs in _LINEAR_SIZES:
        bias = normal(rng, *groups, outputs) if outputs != 3 else None
        yield Sample(normal(rng, *rows, *groups, inputs), normal(rng, *groups, outputs, inputs), bias)


SAMPLES["linear"] = _linear_samples
SAMPLES["grouped_linear"] = lambda rng: _linear_samples(rng, 3)
