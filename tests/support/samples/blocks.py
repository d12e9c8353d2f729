"""Samples for `minqat.ops.blocks`."""

import numpy as np
from ml_dtypes import bfloat16

from minqat.ops.blocks import BLOCK, BLOCK_FORMATS, encode_blocks
from tests.support.samples.common import SAMPLES, Sample, normal


def _samples(rng):
    ties = rng.integers(-16, 17, (6, 64)).astype(np.float32) / 2
    magnitudes = normal(rng, 53, BLOCK) * (10.0 ** np.arange(-44, 9)[:, None]).astype(np.float32)
    odd = normal(rng, 8, BLOCK)
    odd[0], odd[1], odd[2], odd[3, 5], odd[4, 20], odd[5, 31] = 0, -0.0, -3, np.nan, np.inf, -np.inf
    odd[6], odd[7, :3] = np.abs(odd[6]) - 7e4, (127, 0.49999997, -2.5)
    for format in BLOCK_FORMATS:
        for x in (normal(rng, 2, 3, 96), ties, magnitudes, odd):
            yield Sample(x, format=format, smooth=x is not odd)


def _encode_samples(rng):
    for sample in _samples(rng):
        yield from (sample, Sample(sample.inputs[0].astype(bfloat16), **sample.attrs))


SAMPLES["encode_blocks"] = _encode_samples


SAMPLES["decode_blocks"] = lambda rng: [Sample(encode_blocks(*s.inputs, **s.attrs), **s.attrs) for s in _samples(rng)]


SAMPLES["fake_blocks"] = lambda rng: [
    *(Sample(s.inputs[0], np.array(1, np.float32), smooth=s.smooth, **s.attrs) for s in _samples(rng)),
    Sample(normal(rng, 2, 64), np.array(0, np.float32), format="q4_0"),
]
