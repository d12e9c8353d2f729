"""Samples for `minqat.integer.ops.conv`."""

import itertools

from minqat.integer.ops.conv import avg_pool_constants, conv_constants
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.conv import CONVOLUTIONS, weight_shape
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.dense import random_weight
from tests.support.samples.pooling import POOLINGS


def conv_sample(rng, convolution, bits, weight_bits, affine=False, biased=True):
    """With the largest products too, in which a wrong sign or an overflow would show."""
    images, window, shape = convolution[0], convolution[3], weight_shape(*convolution)
    source, out = random_grid(rng, bits), random_grid(rng, bits, 12, rectified=weight_bits == 4)
    x, (codes, grid) = random_codes(rng, source, *images), random_weight(rng, weight_bits, *shape, affine=affine)
    x[0, 0], codes.reshape(-1, shape[-1])[0] = source.qmin, grid.qmin - 1
    bias = rng.uniform(-1, 1, shape[:-1]) * 0.01 ** (bits + weight_bits > 16) if biased else None
    constants = conv_constants(source, codes, grid, bias, out, window.taps)
    return Sample(x, grids=[source], out=out, **window._asdict(), **constants)


SAMPLES["int_conv"] = lambda rng: [
    conv_sample(rng, convolution, *kind)
    for convolution in CONVOLUTIONS
    for kind in ((8, 8), (8, 4, True, False), (16, 8, True), (16, 16))
]


def _max_pool_samples(rng):
    for (shape, window, _), bits in itertools.product(POOLINGS, (2, 16)):
        grid = random_grid(rng, bits)
        yield Sample(random_codes(rng, grid, *shape), grids=[grid], out=grid, **window._asdict())


SAMPLES["int_max_pool"] = _max_pool_samples


def _avg_pool_samples(rng):
    for (shape, window, counted), bits in itertools.product(POOLINGS, (8, 16)):
        source, out = random_grid(rng, bits), random_grid(rng, bits, 4, rectified=shape[0] == 3)
        constants = avg_pool_constants(source, window.sizes(shape, counted), out) | window._asdict()
        yield Sample(random_codes(rng, source, *shape), grids=[source], out=out, counted=counted, **constants)


SAMPLES["int_avg_pool"] = _avg_pool_samples
