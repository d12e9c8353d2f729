"""Samples for `minqat.ops.elementwise`."""

import numpy as np

from minqat.ops.elementwise import PARAMETRIC, UNARY
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _unary_inputs(name, rng):
    values = [3 * normal(rng, 3, 19), normal(rng, 1), np.linspace(-80, 20, 37, dtype=np.float32)]
    return [np.abs(x) + 0.1 for x in values] if name in ("log", "sqrt") else values[: 2 if name == "exp" else 3]


for _name in UNARY:
    SAMPLES[_name] = lambda rng, name=_name: [Sample(x) for x in _unary_inputs(name, rng)]
    SAMPLES[f"{_name}_backward"] = lambda rng, name=_name: [
        Sample(normal(rng, *x.shape), x) for x in _unary_inputs(name, rng)
    ]


def _parametric_samples(rng, name):
    for arguments in {"clip": [(0.0, 6.0), (-0.3, 0.1), (1e-9, 3e38)], "leaky_relu": [(0.01, 1.0), (-2.0, 0.5)]}[name]:
        yield Sample(4 * normal(rng, 3, 19), arguments=arguments)
        yield Sample(np.float32([*arguments, 0, np.nan]), arguments=arguments, smooth=False)


for _name in PARAMETRIC:
    SAMPLES[_name] = lambda rng, name=_name: _parametric_samples(rng, name)
    SAMPLES[f"{_name}_backward"] = lambda rng, name=_name: [
        Sample(normal(rng, *s.inputs[0].shape), *s.inputs, **s.attrs) for s in _parametric_samples(rng, name)
    ]


def _glu_samples(rng):
    yield Sample(normal(rng, 3, 19), 3 * normal(rng, 3, 19), None)
    yield Sample(normal(rng, 3, 19), 3 * normal(rng, 3, 19), sample_grid(1 / 8))


SAMPLES["glu"] = _glu_samples


SAMPLES["glu_backward"] = lambda rng: [Sample(normal(rng, 3, 19), *sample.inputs) for sample in _glu_samples(rng)]
