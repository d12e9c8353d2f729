"""Samples for `minqat.integer.ops.gru`."""

from minqat.formats.qparams import QParams
from minqat.integer.ops.gru import gru_constants
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.dense import random_weight


def gru_sample(rng, batch, steps, width, bits, stateful, gain=1):
    grids, out = [random_grid(rng, 16, 18), random_grid(rng, bits) if stateful else None], random_grid(rng, 16, 2)
    shapes = (batch, steps, 3 * width), (batch, width)
    inputs = [None if grid is None else random_codes(rng, grid, *shape) for grid, shape in zip(grids, shapes)]
    weight, grid = random_weight(rng, bits, 3 * width, width, affine=bits != 8)
    grid = QParams(gain * grid.scale, grid.zero_point, grid.qmin, grid.qmax)
    return Sample(*inputs, grids=grids, out=out, **gru_constants(grids, weight, grid, rng.normal(0, 1, width), out))


SAMPLES["int_gru"] = lambda rng: [
    gru_sample(rng, 3, 4, 5, 8, True),
    gru_sample(rng, 7, 3, 19, 4, False),
    gru_sample(rng, 1, 2, 32, 16, True),
    gru_sample(rng, 3, 2, 9, 8, True, gain=1e6),  # what the reset gate scales reaches its limit
]
