"""Samples for `minqat.ops.lstm`."""

from minqat.ops.lstm import lstm
from tests.support.samples.common import SAMPLES, Sample, normal, sample_grid


def _samples(rng):
    # Coarse grids whose scales share no multiple, so that a missed site shows and no value sits on a tie.
    coarse = [sample_grid(0.29), sample_grid(0.127), sample_grid(0.171), sample_grid(0.053, 2)]
    for batch, steps, width, stateful in ((3, 4, 5, True), (7, 3, 19, False), (1, 1, 32, True)):
        state = [normal(rng, batch, width) if stateful else None for _ in range(2)]
        inputs = [2 * normal(rng, batch, steps, 4 * width), *state, normal(rng, 4 * width, width) / width**0.5]
        yield Sample(*inputs, None, None, None, None)
        yield Sample(*inputs, *coarse)
    # Narrow gates, and a first cell that is large enough to pass both its own grid and that of the tanh's input.
    narrow = [sample_grid(0.29), sample_grid(0.087), sample_grid(0.371), sample_grid(0.031, 2)]
    state = normal(rng, 4, 19), 8 * normal(rng, 4, 19)
    yield Sample(2 * normal(rng, 4, 1, 76), *state, normal(rng, 76, 19) / 4, *narrow)


SAMPLES["lstm"] = _samples


def _backward_samples(rng):
    for sample in _samples(rng):
        hiddens, cell, *raw = lstm(*sample.inputs)
        g, g_cell = normal(rng, *hiddens.shape), normal(rng, *cell.shape)
        for arriving in ((g, g_cell), (g, None), (None, g_cell)):
            yield Sample(*arriving, *sample.inputs[2:4], *raw, *sample.inputs[4:])


SAMPLES["lstm_backward"] = _backward_samples
