"""What the samples of all ops share."""

import numpy as np

SAMPLES = {}  # by the op's name: a function from a random generator to its samples
# Shapes, each with the range of axes that its channels run over.
CHANNEL_LAYOUTS = [((37,), (0, 0)), ((3, 5, 19), (1, 2)), ((4, 21), (1, 2)), ((2, 3, 32), (0, 2)), ((), (0, 0))]


class Sample:
    """Arguments for one call of an op."""

    def __init__(self, *inputs, smooth=True, **attrs):
        self.inputs, self.attrs = inputs, attrs
        self.smooth = smooth  # false at NaN, infinity or a kink, where finite differences say nothing


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def sample_grid(scale, zero_point=0, bits=4, on=1):
    rows = np.broadcast_arrays(np.ravel(scale), zero_point, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, on)
    return np.array(rows, np.float32)
