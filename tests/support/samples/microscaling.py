"""Samples for `minqat.ops.microscaling`."""

import numpy as np

from minqat.ops.microscaling import MICRO_FORMATS
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _samples(rng):
    on, off = np.array(1, np.float32), np.array(0, np.float32)
    for format, layout in MICRO_FORMATS.items():
        ties = rng.integers(-255, 256, (9, layout.block)).astype(np.float32) / 8
        magnitudes = normal(rng, 82, layout.block) * (10.0 ** np.arange(-44, 38)[:, None]).astype(np.float32)
        odd = normal(rng, 7, layout.block)
        odd[0], odd[1], odd[2, 5], odd[3, 0], odd[4, -1], odd[5, 2] = 0, -0.0, np.nan, np.inf, -np.inf, -3.4e38
        grids = [sample_grid(scale) for scale in (1, 0.0013, 2e-38, 1.3e35)] if layout.has_tensor_scale else [None]
        for grid in grids:
            for x in (normal(rng, 2, 3, 96), ties, magnitudes, odd):
                yield Sample(x, grid, on, format=format, smooth=x is not odd)
        yield Sample(odd, grids[0], off, format=format, smooth=False)


SAMPLES["fake_microscaled"] = _samples
