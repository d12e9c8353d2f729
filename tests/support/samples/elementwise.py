"""Samples for `minqat.ops.elementwise`."""

import numpy as np

from minqat.ops.elementwise import UNARY
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _binary_samples(rng):
    pairs = [((3, 19), (3, 19)), ((2, 5, 17), (2, 1, 17)), ((4, 1), (7,)), ((), (5,)), ((), ())]
    for left, right in [*pairs, ((2, 1, 3, 1, 2), (2, 1, 3, 1))]:
        away_from_zero = rng.uniform(0.5, 2, right) * rng.choice([-1, 1], right)
        yield Sample(normal(rng, *left), np.asarray(away_from_zero, np.float32))


def _glu_samples(rng):
    yield Sample(normal(rng, 3, 19), 3 * normal(rng, 3, 19), None)
    yield Sample(normal(rng, 3, 19), 3 * normal(rng, 3, 19), sample_grid(1 / 8), smooth=False)


SAMPLES["glu"] = _glu_samples


SAMPLES["glu_backward"] = lambda rng: [Sample(normal(rng, 3, 19), *sample.inputs) for sample in _glu_samples(rng)]


SAMPLES.update(dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum"), _binary_samples))


def _unary_inputs(name, rng):
    values = [3 * normal(rng, 3, 19), normal(rng, 1), np.linspace(-80, 20, 37, dtype=np.float32)]
    return [np.abs(x) + 0.1 for x in values] if name in ("log", "sqrt") else values[: 2 if name == "exp" else 3]


for _name in UNARY:
    SAMPLES[_name] = lambda rng, name=_name: [Sample(x) for x in _unary_inputs(name, rng)]
    SAMPLES[f"{_name}_backward"] = lambda rng, name=_name: [
        Sample(normal(rng, *x.shape), x) for x in _unary_inputs(name, rng)
    ]
