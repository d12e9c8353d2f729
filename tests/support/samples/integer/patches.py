"""Samples for `minqat.integer.ops.patches`."""

from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid


def _patches_samples(rng):
    for shape, kernel, stride, padding, edge in (
        ((2, 3, 5, 7), (3, 3), (1, 1), (1, 1), False),
        ((3, 2, 7, 6), (2, 3), (3, 2), (0, 3), False),
        ((2, 19, 5, 4), (3, 2), (2, 1), (1, 1), True),
        ((1, 1, 1, 1), (1, 1), (1, 1), (0, 0), False),
    ):
        grid, window = random_grid(rng, 16), {"kernel": kernel, "stride": stride, "padding": padding, "edge": edge}
        yield Sample(random_codes(rng, grid, *shape), grids=[grid], out=grid, **window)


SAMPLES["int_patches"] = _patches_samples


def _row_max_samples(rng):
    for width, bits in ((1, 4), (4, 16), (19, 8)):
        grid = random_grid(rng, bits)
        yield Sample(random_codes(rng, grid, 3, 7, width), grids=[grid], out=grid)


SAMPLES["int_row_max"] = _row_max_samples
