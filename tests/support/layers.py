"""Small models that between them hold each layer whose integer form needs format version 2."""

import functools

import numpy as np

import minqat as mq
from minqat import nn

_RNG = np.random.default_rng(0)
STEPS, IMAGES = (_RNG.standard_normal(shape, np.float32) for shape in ((24, 6, 8), (24, 3, 9, 7)))
SEEN = (np.arange(6) < np.arange(24)[:, None] % 7).astype(np.int64)  # of some samples, no step is


class Model(nn.Module):
    """`function(*inputs, *parts)`."""

    def __init__(self, function, *parts):
        self.function, self.parts = function, list(parts)

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def _side_by_side(*layers):
    return Model(lambda x, *parts: tuple(part(x) for part in parts), *layers)


def _gated(x, stem, grouped, squeeze):
    y = stem(x)
    return y + grouped(y) * squeeze(y)


def _each_channel(x, layers, gru):
    """Axis 0 of these layers is a multiple of the batch."""
    return layers(x.reshape(-1, 1, 9, 7)).reshape(len(x), -1), gru(x.reshape(-1, 9, 7))[1].reshape(len(x), -1)


def _attended(x, seen, attention):
    heads = x.reshape(len(x), 6, 2, 4).transpose(0, 2, 1, 3)
    mixed = nn.scaled_dot_product_attention(heads, heads, heads, seen[:, None, None])
    return attention(x, key_padding_mask=1 - nn.as_mask(seen)), mixed


def _stateful(x, gru, stack):
    return *gru(x, nn.tanh(x[:, 0, :5])), *stack(x)


# By name: a function that makes the model, and its inputs.
MODELS = {
    "activations": lambda: (
        _side_by_side(
            *(nn.GELU("none"), nn.Hardsigmoid(), nn.Hardswish(), nn.Softplus(), nn.Mish(), nn.LeakyReLU(0.2)),
            *(nn.ReLU6(), nn.Hardtanh(0.3, 0.9), nn.erf, nn.LogSoftmax(), nn.RMSNorm(8), nn.normalize),
        ),
        [3 * STEPS],
    ),
    "sequences": lambda: (
        nn.Sequential(
            *(nn.Conv1d(6, 8, 4, padding="same", dilation=3), nn.BatchNorm(8), nn.LeakyReLU()),
            *(nn.MaxPool1d(3, 2, ceil_mode=True), nn.Conv1d(8, 16, 2, groups=8), nn.Upsample(scale_factor=2)),
            _side_by_side(nn.AvgPool1d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool1d(2), nn.AdaptiveAvgPool1d(4)),
        ),
        [STEPS],
    ),
    "gated images": lambda: (
        nn.Sequential(
            Model(
                _gated,
                nn.Sequential(nn.Conv2d(3, 6, 3, (2, 1), 1), nn.BatchNorm(6), nn.ReLU6()),
                nn.Conv2d(6, 6, (3, 2), padding="same", groups=6),
                nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid()),
            ),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.Flatten(),
        ),
        [IMAGES],
    ),
    "resized images": lambda: (
        _side_by_side(
            nn.Sequential(lambda x: nn.pad(x, (1, 2, 0, 1), "reflect"), nn.Conv2d(3, 2, 2), nn.Upsample((4, 11))),
            nn.Sequential(nn.MaxPool2d(2, 3, 1, dilation=3, ceil_mode=True), lambda x: nn.pad(x, (0, 1, 0, 0, 1, 1))),
            nn.Sequential(nn.AdaptiveMaxPool2d((2, 3)), lambda x: nn.flip(x, 1)),
        ),
        [IMAGES],
    ),
    "each channel": lambda: (
        Model(
            _each_channel,
            nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
            nn.GRU(7, 3),
        ),
        [IMAGES],
    ),
    "gru": lambda: (Model(_stateful, nn.GRU(8, 5), nn.GRU(8, 3, 2, bidirectional=True)), [STEPS]),
    "lstm": lambda: (Model(lambda x, lstm: lstm(x)[0], nn.LSTM(8, 3, 2, bidirectional=True)), [STEPS]),
    "attention": lambda: (Model(_attended, nn.Attention(8, 2, causal=True)), [STEPS, SEEN]),
    "masks": lambda: (
        Model(
            lambda x, seen: (nn.masked_mean(x, seen), nn.softmax(nn.masked_fill(x, seen[..., None], -np.inf))),
        ),
        [STEPS, SEEN],
    ),
    "division": lambda: (
        Model(lambda x, a: (a(x) / (abs(x) + 1), x / (1 + nn.amax(abs(x), 1, True))), nn.Linear(8, 8, groups=6)),
        [STEPS],
    ),
    "class token": lambda: (
        Model(lambda x, token: nn.concat([nn.expand_as(token, x[:, :1]), x], 1), nn.Parameter(STEPS[:1, :1])),
        [STEPS],
    ),
}
RECIPES = {
    "w8a8": mq.Recipe(),
    "w4a16": mq.Recipe(weight_bits=4, activation_bits=16, weight_symmetric=False),
    "by channel": mq.Recipe(activation_per_channel=True),
}


@functools.cache
def calibrated(name, recipe):
    """The prepared model on `numpy`, and inputs for it, some of which lie beyond what it was calibrated on."""
    mq.manual_seed(0)
    model, inputs = MODELS[name]()
    prepared = mq.prepare(model.to("numpy").eval(), tuple(inputs), RECIPES[recipe])
    mq.calibrate(prepared, [tuple(inputs)])
    return prepared, [np.concatenate([inputs[0][:1] * 9, inputs[0][1:]]), *inputs[1:]]


def converted(name, recipe="w8a8"):
    prepared, inputs = calibrated(name, recipe)
    return mq.convert(prepared), inputs


def results_of(model, inputs):
    results = model(*inputs)
    return results if isinstance(results, tuple) else (results,)
