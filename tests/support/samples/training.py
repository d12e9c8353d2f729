"""Samples for `minqat.ops.training`."""

import numpy as np

from tests.support.samples.common import SAMPLES, Sample, normal

SAMPLES["dropout"] = lambda rng: [
    Sample(
        normal(rng, 3, 37),
        np.array(rate, np.float32),
        rng.integers(0, 2**31, 2, np.int32),
        np.array([draw * 7], np.int32),
        draw=draw,
    )
    for draw, rate in enumerate((0.3, 0.9, 0))
]


def _cross_entropy_samples(rng):
    yield Sample(3 * normal(rng, 5, 19) + 100, rng.integers(0, 19, 5, np.int32))
    yield Sample(normal(rng, 5, 3), np.array([0, 3, -1, 2, 1], np.int32), smooth=False)


SAMPLES["cross_entropy"] = _cross_entropy_samples


SAMPLES["cross_entropy_backward"] = lambda rng: [
    Sample(normal(rng, 5), *sample.inputs) for sample in _cross_entropy_samples(rng)
]


def _clip_factor_samples(rng):
    for max_norm, loss, last in ((1, None, 0), (np.inf, 2, 0), (1, np.inf, 0), (1, 2, np.nan), (99, 2, np.inf)):
        scalars = [None if value is None else np.array(value, np.float32) for value in (max_norm, loss, last)]
        yield Sample(*scalars[:2], normal(rng, 3, 19), normal(rng, 700), scalars[2])


SAMPLES["clip_factor"] = _clip_factor_samples


def _update_samples(rng, moments: int, settings: list[float]):
    for factor in (0.5, np.nan):
        arrays = [normal(rng, 3, 19), *(normal(rng, 3, 19) ** 2 for _ in range(moments)), normal(rng, 3, 19)]
        yield Sample(*arrays, np.array(factor, np.float32), np.array(settings, np.float32))


SAMPLES["sgd"] = lambda rng: _update_samples(rng, 1, [0.1, 0.01, 0.9])


SAMPLES["adam"] = lambda rng: _update_samples(rng, 2, [0.1, 0.01, 0.1, 0.01, 1e-3, 2, 3])
