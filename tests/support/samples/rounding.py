"""Samples for `minqat.ops.rounding`."""

import numpy as np

from minqat.ops.grid import PER_TENSOR, along, channel_layout
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid

_SAMPLE_LAYOUTS = [((37,), (0, 0)), ((3, 5, 19), (1, 2)), ((4, 21), (1, 2)), ((2, 3, 32), (0, 2)), ((), (0, 0))]


def _fake_quantize_samples(rng):
    for shape, axes in _SAMPLE_LAYOUTS:
        channels = channel_layout(shape, axes)[1]
        grid = sample_grid(rng.uniform(0.05, 0.4, channels), rng.integers(-3, 4, channels))
        ties = (rng.integers(-12, 12, shape) + np.float32(0.5)).astype(np.float32) * along(grid, shape, axes)[0]
        for x in (normal(rng, *shape), ties, np.nextafter(ties, np.float32(0))):
            yield Sample(np.asarray(x), grid, axes=axes, smooth=False)
    yield Sample(normal(rng, 3, 7), sample_grid(0.1, on=0), axes=PER_TENSOR)


SAMPLES["fake_quantize"] = _fake_quantize_samples


SAMPLES["keep_where"] = lambda rng: [Sample(normal(rng, 5, 7), rng.integers(0, 2, (5, 7), np.uint8))]


SAMPLES["grid_gradient"] = lambda rng: [
    Sample(normal(rng, *np.shape(s.inputs[0])), *s.inputs, **s.attrs) for s in _fake_quantize_samples(rng)
]


def _extremes_samples(rng):
    for shape, axes in _SAMPLE_LAYOUTS:
        for offset, due in ((9, 1), (-9, 1), (0, 0)):
            yield Sample(np.asarray(normal(rng, *shape) + offset), np.array(due, np.float32), axes=axes)
        poisoned = normal(rng, *shape)
        poisoned.flat[poisoned.size // 2] = np.nan
        yield Sample(poisoned, np.array(1, np.float32), axes=axes)


SAMPLES["extremes"] = _extremes_samples


def _weight_grids_samples(rng):
    on = np.array(1, np.float32)
    for channels, groups, symmetric in ((15, 3, True), (15, 1, False), (3, 3, False), (1, 1, True)):
        weight, bias = normal(rng, 3, 5, 19), normal(rng, 3, 5)
        weight[0, 0], weight[0, 1], bias[0, 1] = 0, 0, 0
        weight[1] *= 1e-9
        grid = sample_grid(rng.uniform(0.01, 0.1, groups))
        attrs = {"channels": channels, "qmin": -7 if symmetric else -8, "qmax": 7, "symmetric": symmetric}
        yield Sample(weight, bias, grid, on, **attrs)
        yield Sample(weight, None, None, on, **attrs)


SAMPLES["weight_grids"] = _weight_grids_samples
