"""Samples for `minqat.integer.ops.lstm`."""

from minqat.integer.ops.lstm import lstm_constants
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.dense import random_weight


def _samples(rng):
    for batch, steps, width, bits, stateful in ((3, 4, 5, 8, True), (7, 3, 19, 4, False), (1, 2, 32, 16, True)):
        grids = [random_grid(rng, 16, 18), *(random_grid(rng, n) if stateful else None for n in (bits, 16))]
        out, cell = random_grid(rng, bits, 2), random_grid(rng, 16, 3)
        shapes = (batch, steps, 4 * width), (batch, width), (batch, width)
        inputs = [None if grid is None else random_codes(rng, grid, *shape) for grid, shape in zip(grids, shapes)]
        weight = random_weight(rng, bits, 4 * width, width, affine=bits != 8)
        yield Sample(*inputs, grids=grids, out=out, cell_grid=cell, **lstm_constants(grids, *weight, out, cell))


SAMPLES["int_lstm"] = _samples
