"""Samples for `minqat.ops.movement`."""

import numpy as np

from minqat.ops.movement import _with_size, take
from tests.support.samples.common import SAMPLES, Sample, normal

SAMPLES["reshape"] = lambda rng: [Sample(normal(rng, 3, 5, 2), shape=(-1, 10))]


SAMPLES["transpose"] = lambda rng: [
    Sample(normal(rng, 19, 5), axes=(1, 0)),
    Sample(normal(rng, 2, 3, 5, 17), axes=(0, 2, 1, 3)),
    Sample(normal(rng, 2, 3, 2, 3, 2), axes=(4, 2, 0, 3, 1)),
]


SAMPLES["channels_last"] = lambda rng: [Sample(normal(rng, 2, 19, 3, 5), axes=(0, 2, 3, 1))]


def take_samples(rng):
    for shape, axis, indices in (
        ((3, 5, 19), 1, [4, -1, 0, 0, 2, 4, -1]),
        ((2, 3, 7), 2, [6, 5, 4, 3, 2, 1, 0]),
        ((2, 3, 2, 33), 2, [1]),
        ((2, 4), 1, [-1, -1]),
        ((4, 3), 0, [3, 3, -1]),
    ):
        yield Sample(normal(rng, *shape), axis=axis, indices=np.array(indices))


SAMPLES["take"] = take_samples


SAMPLES["take_backward"] = lambda rng: [
    Sample(normal(rng, *take(*s.inputs, **s.attrs).shape), size=s.inputs[0].shape[s.attrs["axis"]], **s.attrs)
    for s in take_samples(rng)
]


SAMPLES["slice"] = lambda rng: [
    *(Sample(normal(rng, 5, 7, 19), axis=axis, start=1, stop=4) for axis in range(3)),
    Sample(rng.integers(-9, 2**31, (3, 7, 2), np.int32), axis=1, start=2, stop=7),
]


SAMPLES["pad"] = lambda rng: [Sample(normal(rng, 3, 5, 7), axis=axis, before=axis, after=2 - axis) for axis in range(3)]


SAMPLES["concat"] = lambda rng: [
    Sample(*(normal(rng, *_with_size((3, 5, 17), axis, size)) for size in (1, 4, 2)), axis=axis) for axis in range(3)
]


SAMPLES["broadcast"] = lambda rng: [
    Sample(normal(rng, 3, 1, 19), shape=(3, 5, 19)),
    Sample(normal(rng, 3, 1), shape=(3, 21)),
]


def _sum_samples(rng):
    for axes in ((0,), (1,), (2,), (0, 2), (0, 1), (0, 1, 2), ()):
        yield Sample(normal(rng, 3, 5, 19), axes=axes, keepdims=len(axes) == 2, mean=0 in axes)


SAMPLES["sum"] = _sum_samples
