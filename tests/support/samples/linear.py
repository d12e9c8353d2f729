"""Samples for `minqat.ops.linear`."""

from tests.support.samples.common import SAMPLES, Sample, normal

_LINEAR_SIZES = [((5,), 7, 3), ((2, 13), 19, 35), ((1,), 1, 17), ((), 4, 1), ((67, 5), 9, 16)]  # rows, in, out


def _linear_samples(rng, *groups):
    for rows, inputs, outputs in _LINEAR_SIZES:
        bias = normal(rng, *groups, outputs) if outputs != 3 else None
        yield Sample(normal(rng, *rows, *groups, inputs), normal(rng, *groups, outputs, inputs), bias)


SAMPLES["linear"] = _linear_samples
SAMPLES["grouped_linear"] = lambda rng: _linear_samples(rng, 3)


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
