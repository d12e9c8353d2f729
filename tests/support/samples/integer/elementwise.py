"""Samples for `minqat.integer.ops.elementwise`."""

import numpy as np

from minqat.formats.qparams import by_group
from minqat.integer.ops.elementwise import add_constants, divide_constants, multiply_constants, table_constants
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.movement import take_samples


def _operands(rng):
    for bits, shapes, groups in (
        (8, [(2, 3, 19), (2, 3, 19)], (3, 1, 3)),
        (16, [(2, 5, 17), (2, 1, 17)], (1, 1, 1)),
        (4, [(4, 3, 1), (7,)], (3, 1, 1)),
        (16, [(5,), ()], (1, 1, 1)),
    ):
        *grids, out = (random_grid(rng, bits, groups=count, rectified=bits == 4 and count == 1) for count in groups)
        yield [random_codes(rng, grid, *shape) for grid, shape in zip(grids, shapes)], grids, out


def _add_samples(rng):
    for inputs, grids, out in _operands(rng):
        for signs in ((1,), (1, 1), (1, -1)):
            used = grids[: len(signs)]
            yield Sample(*inputs[: len(signs)], grids=used, out=out, **add_constants(used, signs, out))


SAMPLES["int_add"] = _add_samples


SAMPLES["int_multiply"] = lambda rng: [
    Sample(*xs, grids=grids, out=out, **multiply_constants(grids, out)) for xs, grids, out in _operands(rng)
]


def _divide_samples(rng):
    for (a, b), grids, out in _operands(rng):
        near_zero = by_group(grids[1].zero_point) + rng.integers(-1, 2, b.shape)
        for divisors in (b, near_zero.astype(b.dtype)):
            yield Sample(a, divisors, grids=grids, out=out, **divide_constants(grids, out))
    # With no shift to round it away, the way in which a negative quotient is cut shows.
    *grids, out = (random_grid(rng, bits) for bits in (8, 4, 16))
    operands = [random_codes(rng, grid, 3, 37) for grid in grids]
    yield Sample(*operands, grids=grids, out=out, multiplier=np.array([-7]), shift=np.array([0]))


SAMPLES["int_divide"] = _divide_samples


def _take_samples(rng):
    for sample in take_samples(rng):
        if sample.attrs["axis"]:
            grid = random_grid(rng, 16)
            yield Sample(random_codes(rng, grid, *sample.inputs[0].shape), grids=[grid], out=grid, **sample.attrs)


SAMPLES["int_take"] = _take_samples


def _table_samples(rng):
    for function, bits, groups in (("elu", 8, 3), ("tanh", 16, 1), ("gelu", 12, 3), ("sigmoid", 2, 1)):
        source, out = random_grid(rng, bits, groups=groups), random_grid(rng, bits, 3, groups)
        yield Sample(
            random_codes(rng, source, 2, 3, 75), grids=[source], out=out, **table_constants(function, source, out)
        )
    for function, bits, arguments in (("clip", 8, (-0.5, 1.0)), ("leaky_relu", 16, (0.2, 1.0))):
        source, out = random_grid(rng, bits), random_grid(rng, bits, 3)
        constants = table_constants(function, source, out, arguments)
        yield Sample(random_codes(rng, source, 2, 75), grids=[source], out=out, **constants)


SAMPLES["int_table"] = _table_samples
