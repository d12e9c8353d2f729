"""Models such as users bring, written in a line or two."""

import numpy as np

import minqat as mq
from minqat import nn


class Model(nn.Module):
    """`function(self, *inputs)` is its forward pass, and the rest are its attributes."""

    def __init__(self, function, **members):
        self.function = function
        vars(self).update(members)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def padding_mask(samples, steps, longest=None):
    """1 for a token and 0 for padding."""
    lengths = np.random.default_rng(1).integers(1, (longest or steps) + 1, (samples, 1))
    return (np.arange(steps) < lengths).astype(np.int64)


def relative_error(actual, expected):
    return np.sqrt(np.mean(np.square(actual - expected))) / np.std(expected)


def with_an_outlier():
    """Like a transformer's residual stream: one channel of `wide` is hundreds of times the rest, which matter."""
    mq.manual_seed(0)
    model = Model(
        lambda self, x: self.head(nn.tanh((y := self.wide(self.first(x)))[:, 1:] + y[:, :1] * 1e-4)),
        first=nn.Sequential(nn.Linear(16, 16), nn.Tanh()),
        wide=nn.Linear(16, 17),
        head=nn.Linear(16, 4),
    )
    model.wide.weight.assign(model.wide.weight.numpy() * np.where(np.arange(17), 1, 500)[:, None])
    return model
