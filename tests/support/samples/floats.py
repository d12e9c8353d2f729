"""Samples for `minqat.ops.floats`."""

import numpy as np

from minqat.ops.floats import FLOAT_FORMATS
from tests.support.samples.common import SAMPLES, Sample, normal


def _samples(rng):
    on = np.array(1, np.float32)
    for format, layout in FLOAT_FORMATS.items():
        any_bits = rng.integers(0, 2**32, 1001, np.uint32)
        ties = any_bits >> max(0, 22 - layout.mantissa_bits) << max(0, 22 - layout.mantissa_bits)
        ends = np.array([0, np.inf, -np.inf, np.nan, layout.largest, layout.smallest_normal / 3], np.float32)
        for x in (any_bits.view(np.float32), ties.view(np.float32), ends):
            yield Sample(x, None, on, format=format, smooth=False)
        grid = rng.uniform(0.001, 0.1, (5, 3)).astype(np.float32)
        yield Sample(normal(rng, 3, 19), grid, on, format=format)
    yield Sample(normal(rng, 3, 19), None, np.array(0, np.float32), format="f16")
    for format, layout in FLOAT_FORMATS.items():  # scales at which the format ends near one deviation
        grid = (rng.uniform(8, 12, (5, 3)) / layout.largest).astype(np.float32)
        yield Sample(10 * normal(rng, 3, 19), grid, on, format=format)


SAMPLES["fake_float"] = _samples
