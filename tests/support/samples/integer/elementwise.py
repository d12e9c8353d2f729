"""Samples for `minqat.integer.ops.elementwise`."""

from minqat.integer.ops.elementwise import add_constants, multiply_constants, table_constants
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid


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


def _table_samples(rng):
    for function, bits, groups in (("elu", 8, 3), ("tanh", 16, 1), ("gelu", 12, 3), ("sigmoid", 2, 1)):
        source, out = random_grid(rng, bits, groups=groups), random_grid(rng, bits, 3, groups)
        yield Sample(
            random_codes(rng, source, 2, 3, 75), grids=[source], out=out, **table_constants(function, source, out)
        )


SAMPLES["int_table"] = _table_samples
