"""Samples for `minqat.ops.dynamic`."""

import dataclasses

import numpy as np

from minqat.core.op import Array
from tests.support.samples.common import SAMPLES, Sample, normal


@dataclasses.dataclass(eq=False)
class _SampleWeight:
    codes: Array
    scale: Array
    zero_point: Array
    shape: tuple[int, ...]


def _dynamic_samples(rng):
    # (rows, groups, inputs, outputs, weight bits). The last two overflow int32.
    cases = [
        ((2, 31), None, 19, 35, 8),
        ((5,), 3, 32, 16, 4),
        ((), None, 1, 1, 2),
        ((7,), 2, 9, 3, 16),
        ((7,), None, 700, 5, 15),
    ]
    for case, (rows, groups, inputs, outputs, bits) in enumerate(cases):
        leading, shape = () if groups is None else (groups,), ((groups or 1) * outputs, inputs)
        codes, each = rng.integers(2 ** (bits - 1), 2**bits, shape), shape[:1] if case % 2 else ()
        zero_point = rng.integers(0, 2**bits, each) * (case < 3)
        weight = _SampleWeight(codes, rng.uniform(0.01, 0.1, each).astype(np.float32), np.asarray(zero_point), shape)
        x = normal(rng, *rows, *leading, inputs)
        if rows:
            flat = x.reshape(-1, inputs)
            flat[0], flat[1], flat[2, 0], flat[3, -1], flat[4] = 0, 1, np.nan, np.inf, rng.integers(-9, 9, inputs) / 2
            flat[4, :2] = -128, 127  # a scale of 1, which makes ties of the rest
        yield Sample(x, None if case == 1 else normal(rng, *leading, outputs), weight=weight, groups=groups)


SAMPLES["dynamic_linear"] = _dynamic_samples


SAMPLES["code_product"] = lambda rng: [
    Sample(
        rng.integers(-limit, limit, (7, 19), np.int16),
        weight=rng.integers(-2 * limit, 2 * limit, (35, 19)),
        dtype=dtype,
    )
    for limit, dtype in ((128, np.int32), (2**15, np.int64))
]
