"""Samples for `minqat.ops.gru`."""

import numpy as np

from minqat.ops.gru import gru
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _samples(rng):
    # Coarse grids whose scales share no multiple, so that a missed site shows and no value sits on a tie.
    coarse = [sample_grid(0.29), sample_grid(0.127), sample_grid(0.053, 2)]
    for batch, steps, width, stateful in ((3, 4, 5, True), (7, 3, 19, False), (1, 1, 32, True)):
        hidden = normal(rng, batch, width) if stateful else None
        weights = normal(rng, 3 * width, width) / width**0.5, normal(rng, width)
        inputs = 2 * normal(rng, batch, steps, 3 * width), hidden, *weights
        yield Sample(*inputs, None, None, None)
        yield Sample(*inputs, *coarse)
    # Gates so narrow that the sigmoids pass their grid too.
    narrow = [sample_grid(0.29), sample_grid(0.087), sample_grid(0.031, 2)]
    yield Sample(2 * normal(rng, 4, 1, 57), normal(rng, 4, 19), normal(rng, 57, 19) / 4, normal(rng, 19), *narrow)


SAMPLES["gru"] = _samples


def _backward_samples(rng):
    for sample in _samples(rng):
        (projected, first, *weights), grids = sample.inputs[:4], sample.inputs[4:]
        hiddens, *saved = gru(*sample.inputs)
        first = np.zeros_like(hiddens[:, 0]) if first is None else first
        history = np.concatenate([first[:, None], hiddens[:, :-1]], 1)
        yield Sample(normal(rng, *hiddens.shape), projected, history, *weights, *saved, *grids)


SAMPLES["gru_backward"] = _backward_samples
