"""Samples for `minqat.integer.ops.images`."""

from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.images import patches_samples
from tests.support.samples.integer.common import random_codes, random_grid


def _patches_samples(rng):
    for sample in patches_samples(rng):
        grid = random_grid(rng, 16)
        yield Sample(random_codes(rng, grid, *sample.inputs[0].shape), grids=[grid], out=grid, **sample.attrs)


SAMPLES["int_patches"] = _patches_samples


def _row_max_samples(rng):
    for width, bits in ((1, 4), (4, 16), (19, 8)):
        grid = random_grid(rng, bits)
        yield Sample(random_codes(rng, grid, 3, 7, width), grids=[grid], out=grid)


SAMPLES["int_row_max"] = _row_max_samples
