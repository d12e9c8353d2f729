"""Samples for `minqat.integer.ops.normalize`."""

from typing import Any

import numpy as np

from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import Q15
from minqat.integer.ops.normalize import (
    attention_constants,
    layer_norm_constants,
    masked_softmax_constants,
    softmax_constants,
)
from tests.support.samples.common import SAMPLES, Sample
from tests.support.samples.integer.common import random_codes, random_grid


def _layer_norm_samples(rng):
    for bits, ending, groups in ((8, (19,), 1), (16, (3, 37), 3), (2, (2,), 1), (16, (1,), 1), (8, (32,), 5)):
        source, out = random_grid(rng, bits, groups=groups), random_grid(rng, max(4, bits), groups=groups)
        gain = rng.integers(-32767, 32768, ending), QParams(1 / 20000, 0, -32767, 32767)
        x = random_codes(rng, source, 2, 5, *ending)
        x[0, 0], x[0, 1] = 1, x[0, 1] % 2  # no variance, and nearly none
        constants = layer_norm_constants(source, *gain, rng.uniform(-1, 1, ending), 1e-5, out)
        yield Sample(x, grids=[source], out=out, **constants)


SAMPLES["int_layer_norm"] = _layer_norm_samples


def _softmax_samples(rng):
    for bits, span, width in ((8, 6, 9), (16, 90, 37), (16, 1, 1), (4, 1e6, 5)):
        source = random_grid(rng, bits, span)
        yield Sample(
            random_codes(rng, source, 5, width),
            grids=[source],
            out=Q15,
            **softmax_constants(source.scale, 2 * source.reach),
        )
    for bits, span, shape, mask_shape in (
        (16, 90, (2, 3, 5, 37), (2, 1, 1, 37)),
        (8, 6, (2, 7, 7), (7, 7)),
        (16, 1e-5, (3, 2, 17), (3, 2, 17)),  # steps so fine that a hidden score would still count
        (4, 1e6, (3, 4, 5), (3, 4, 1)),
    ):
        grids = [random_grid(rng, bits, span), random_grid(rng, 16, 4)]
        constants = masked_softmax_constants(*grids)
        # On both sides of each end of what is seen. The first row is all hidden.
        steps = rng.choice([-1, 1], mask_shape) * (constants["threshold"] + rng.integers(-1, 2, mask_shape))
        steps.reshape(-1, mask_shape[-1])[0] = 2**15
        mask = grids[1].place(np.asarray(steps))
        yield Sample(random_codes(rng, grids[0], *shape), mask, grids=grids, out=Q15, **constants)


SAMPLES["int_softmax"] = _softmax_samples


def _attention_samples(rng):
    for bits, heads, depth, queries, keys, causal, shared in (
        (8, 3, 5, 7, 19, True, True),
        (16, 2, 17, 5, 5, True, False),
        (4, 1, 3, 9, 2, False, False),
        (8, 4, 8, 3, 37, False, True),
    ):
        grids, out = [random_grid(rng, bits, 3) for _ in range(3)], random_grid(rng, bits, 3)
        shapes = (queries, heads * depth), (keys, heads * depth), (keys, depth if shared else heads * depth)
        options: dict[str, Any] = {"heads": heads, "shared_value": shared, "out": out}
        constants = attention_constants(grids, heads * depth, keys, **options)
        inputs = [random_codes(rng, grid, 2, *shape) for grid, shape in zip(grids, shapes)]
        yield Sample(*inputs, grids=grids, causal=causal, **options, **constants)


SAMPLES["int_attention"] = _attention_samples
