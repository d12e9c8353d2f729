"""Samples for `minqat.ops.attention`."""

from minqat.ops.attention import attention
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _samples(rng):
    for heads, width, queries, keys, causal, shared in (
        (3, 5, 7, 19, True, True),
        (2, 17, 5, 5, True, False),
        (1, 3, 9, 2, False, False),
        (4, 8, 3, 37, False, True),
    ):
        inputs = [normal(rng, 2, steps, heads * width) for steps in (queries, keys)]
        inputs.append(normal(rng, 2, keys, width if shared else heads * width))
        for grid in (None, sample_grid(1 / 16)):
            yield Sample(*inputs, grid, heads=heads, causal=causal, shared_value=shared)


SAMPLES["attention"] = _samples


def _backward_samples(rng):
    for sample in _samples(rng):
        y, probabilities = attention(*sample.inputs, **sample.attrs)
        del sample.attrs["causal"]
        yield Sample(normal(rng, *y.shape), *sample.inputs, probabilities, **sample.attrs)


SAMPLES["attention_backward"] = _backward_samples
