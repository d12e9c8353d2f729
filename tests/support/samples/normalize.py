"""Samples for `minqat.ops.normalize`."""

from minqat.ops.normalize import layer_norm, softmax
from tests.support.samples.common import SAMPLES, Sample, normal


def _layer_norm_samples(rng):
    for ending in ((19,), (3, 32), (2,), (2, 37)):
        yield Sample(normal(rng, 5, *ending) + 3, normal(rng, *ending), normal(rng, *ending), epsilon=1e-2)


SAMPLES["layer_norm"] = _layer_norm_samples


def _layer_norm_backward_samples(rng):
    for sample in _layer_norm_samples(rng):
        y, moments = layer_norm(*sample.inputs, **sample.attrs)
        yield Sample(normal(rng, *y.shape), *sample.inputs[:2], moments)


SAMPLES["layer_norm_backward"] = _layer_norm_backward_samples


SAMPLES["softmax"] = lambda rng: [Sample(3 * normal(rng, 5, width) - 200) for width in (1, 9, 37)]


SAMPLES["softmax_backward"] = lambda rng: [
    Sample(normal(rng, 5, width), softmax(normal(rng, 5, width))) for width in (1, 9, 37)
]
