"""What the tests of observers and quantizers share."""

import numpy as np

import minqat as mq
from minqat.formats.codes import Codes
from minqat.quant.observers import MSE, Entropy, MeanStd, MinMax, MovingAverage, Percentile

KINDS = (MinMax, MovingAverage, Percentile, MeanStd, Entropy, MSE)
HEAVY_TAILED = {
    "laplace": lambda rng, size: rng.laplace(0.3, 1, size),
    "student": lambda rng, size: rng.standard_t(3, size) + 0.5,
    "lognormal": lambda rng, size: rng.lognormal(0, 1.5, size),
    "rectified": lambda rng, size: np.maximum(rng.standard_t(4, size), 0),
    "cauchy": lambda rng, size: rng.standard_cauchy(size) - 2,
}


def squared_error(values, ends, bits, symmetric=False):
    codes = Codes(bits, symmetric=symmetric)
    grid = codes.fit(*ends)
    rounded = mq.fake_quantize(values, grid.scale, grid.zero_point, codes.qmin, codes.qmax)
    return np.square(rounded - values, dtype=np.float64).mean()


def assert_same_state(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], name)
