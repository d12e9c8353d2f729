"""Samples for `minqat.ops.rounding`."""

import numpy as np

from minqat.ops.grid import PER_TENSOR, along, channel_layout
from tests.support.samples.common import CHANNEL_LAYOUTS, SAMPLES, Sample, normal, sample_grid


def _fake_quantize_samples(rng):
    for shape, axes in CHANNEL_LAYOUTS:
        channels = channel_layout(shape, axes)[1]
        grid = sample_grid(rng.uniform(0.05, 0.4, channels), rng.integers(-3, 4, channels))
        ties = (rng.integers(-12, 12, shape) + np.float32(0.5)).astype(np.float32) * along(grid, shape, axes)[0]
        for x in (normal(rng, *shape), ties, np.nextafter(ties, np.float32(0))):
            yield Sample(np.asarray(x), grid, axes=axes)
    yield Sample(normal(rng, 3, 7), sample_grid(0.1, on=0), axes=PER_TENSOR)


SAMPLES["fake_quantize"] = SAMPLES["pin"] = _fake_quantize_samples


SAMPLES["keep_where"] = lambda rng: [Sample(normal(rng, 5, 7), rng.integers(0, 2, (5, 7), np.uint8))]


SAMPLES["grid_gradient"] = lambda rng: [
    Sample(normal(rng, *np.shape(s.inputs[0])), *s.inputs, **s.attrs) for s in _fake_quantize_samples(rng)
]
