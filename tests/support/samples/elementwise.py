"""Samples for `minqat.ops.elementwise`."""

import numpy as np

from minqat.ops.elementwise import UNARY
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _unary_inputs(name, rng):
    values = [3 * normal(rng, 3, 19), normal(rng, 1), np.linspace(-80, 20, 37, dtype=np.float32)]
    return [np.abs(x) + 0.1 for x in values] if name in ("log", "sqrt") else values[: 2 if name == "exp" else 3]


for _name in UNARY:
    SAMPLES[_name] = lambda rng, name=_name: [Sample(x) for x in _unary_inputs(name, rng)]
    SAMPLES[f"{_name}_backward"] = lambda rng, name=_name: [
        Sample(normal(rng, *x.shape), x) for x in _unary_inputs(name, rng)
    ]


def _glu_samples(rng):
    yield Sample(normal(rng, 3, 19), 3 * normal(rng, 3, 19), None)
    yield Sample(normal(rng, 3, 19), 3 * normal(rng, 3, 19), sample_grid(1 / 8))


SAMPLES["glu"] = _glu_samples


SAMPLES["glu_backward"] = lambda rng: [Sample(normal(rng, 3, 19), *sample.inputs) for sample in _glu_samples(rng)]
