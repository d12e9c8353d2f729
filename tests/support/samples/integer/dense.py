"""Samples for `minqat.integer.ops.dense`."""

import math

import numpy as np

from minqat.formats.qparams import QParams
from minqat.integer.ops.dense import embedding_constants, linear_constants, scaling_constants, weighted_sum_constants
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid


def random_weight(rng, bits, *shape, affine=False):
    """Codes, and their grid."""
    limit = 2 ** (bits - 1) - 1
    scale = rng.uniform(0.5, 2, shape[:-1]) / limit / math.sqrt(shape[-1])
    zero_point = rng.integers(-limit, limit + 1, shape[:-1]) * affine
    return rng.integers(-limit, limit + 1, shape), QParams(scale, zero_point, -limit, limit)


# Weights so large that the CPU packs them in panels: with sums in int32, in runs of int32, and in int64.
_IN_PANELS = ((50,), (), 771, 192, 8, 8, 8), ((50,), (2,), 1025, 128, 16, 8, 16), ((2,), (), 1025, 128, 16, 16, 16)


def _linear_samples(rng):
    # (rows, groups, inputs, outputs, input bits, weight bits, output bits). Cases 4 to 6 overflow int32.
    for case, (rows, groups, inputs, outputs, *bits) in enumerate([
        ((2, 7), (), 19, 35, 8, 8, 8), ((53,), (3,), 32, 16, 8, 2, 4), ((5,), (3,), 1, 17, 16, 8, 8),
        ((1,), (), 7, 1, 4, 4, 16), ((3,), (), 1500, 5, 16, 8, 16), ((2,), (2,), 9, 19, 16, 16, 16),
        ((3,), (), 5, 3, 8, 16, 8), *_IN_PANELS,
    ]):  # fmt: skip
        source = random_grid(rng, bits[0], groups=groups[0] if groups and case != 2 else 1)
        out = random_grid(rng, bits[2], groups=math.prod(groups), rectified=case == 1)
        weight = random_weight(rng, bits[1], *groups, outputs, inputs, affine=case % 3 == 0)
        bias = None if case == 3 else rng.uniform(-1, 1, (*groups, outputs)) * 0.01 ** (sum(bits[:2]) > 24)
        x = random_codes(rng, source, *rows, *groups, inputs)
        yield Sample(x, grids=[source], out=out, **linear_constants(source, *weight, bias, out))


SAMPLES["int_linear"] = _linear_samples


def _embedding_samples(rng):
    for sizes, shape in (((5,), (3, 7)), ((2, 5, 3), (3, 7, 3))):
        out, weight = random_grid(rng, 8, 0.5), random_weight(rng, 4, sum(sizes), 19, affine=len(sizes) > 1)
        indices = rng.integers(-1, np.add(sizes, 1), shape, np.int32)
        yield Sample(indices, grids=[None], out=out, sizes=sizes, **embedding_constants(*weight, out))


SAMPLES["int_embedding"] = _embedding_samples


def _weighted_sum_samples(rng):
    for bits, groups in ((8, 3), (16, 1)):
        grids, out = [random_grid(rng, 16, 1), random_grid(rng, bits, groups=groups)], random_grid(rng, bits)
        inputs = random_codes(rng, grids[0], 2, 5, 3), random_codes(rng, grids[1], 2, 5, 3, 19)
        yield Sample(*inputs, grids=grids, out=out, **weighted_sum_constants(grids[0], grids[1], 3, out))


SAMPLES["int_weighted_sum"] = _weighted_sum_samples


def _matmul_samples(rng):
    for bits in (8, 16):
        left, right, out = random_grid(rng, bits), random_grid(rng, bits), random_grid(rng, bits, 40)
        constants = scaling_constants(left.scale * right.scale, 5 * left.reach * right.reach, out)
        yield Sample(
            random_codes(rng, left, 2, 3, 7, 5),
            random_codes(rng, right, 2, 3, 5, 19),
            grids=[left, right],
            out=out,
            **constants,
        )


SAMPLES["int_matmul"] = _matmul_samples


def _sum_samples(rng):
    for axis, bits in ((1, 8), (2, 16)):
        source, out = random_grid(rng, bits), random_grid(rng, bits, 20)
        constants = scaling_constants(source.scale, 19 * source.reach, out)
        yield Sample(random_codes(rng, source, 3, 5, 19), grids=[source], out=out, axis=axis, **constants)


SAMPLES["int_sum"] = _sum_samples
