"""Random small models whose sizes reach each of the C export's kernels, and that are long enough to run in parts."""

import random
from unittest import mock

import numpy as np

import minqat as mq
from minqat import nn
from minqat.export.c import schedule
from minqat.export.c.tasks import Pace
from tests.support.layers import Model

RECIPES = [
    {"io_bits": 8},
    {},
    {"io_bits": 8, "weight_bits": 4},
    {"weight_bits": 3, "weight_symmetric": False, "activation_bits": 5, "io_bits": 6},
    {"weight_bits": 2, "activation_symmetric": True},
    {"weight_symmetric": False, "activation_bits": 16},
    {"weight_bits": 16, "weight_symmetric": False, "activation_bits": 16},
    {"io_bits": 8, "activation_per_channel": True},
]


def paced(lines, tile_bytes=64):
    """Within this, exports cut every layer into parts of so many lines."""
    return mock.patch.object(schedule, "_PACES", [Pace(lines, 0, tile_bytes)])


def _windowed(rng, x):
    axes, channels = x.ndim - 2, x.shape[1]
    kernel = [rng.randint(1, min(3, size)) for size in x.shape[2:]]
    stride, padding = [rng.choice([1, 1, 2]) for _ in kernel], [rng.randint(0, size // 2) for size in kernel]
    if rng.random() < 0.3:
        return getattr(nn, f"{rng.choice(['MaxPool', 'AvgPool'])}{axes}d")(kernel, stride, padding)
    groups = rng.choice([1, 1, channels, channels, 2 - channels % 2])
    outputs = channels * rng.choice([1, 1, 2]) if groups > 1 else rng.choice([3, 4, 8, 16])
    dilation, padding = (2, [size + 1 for size in kernel]) if rng.random() < 0.2 else (1, padding)
    conv = getattr(nn, f"Conv{axes}d")(channels, outputs, kernel, stride, padding, dilation, groups=groups)
    return nn.Sequential(conv, rng.choice([nn.ReLU(), nn.ReLU6(), nn.Hardswish(), lambda y: y]))


def _image_block(rng, x):
    conv = getattr(nn, f"Conv{x.ndim - 2}d")(x.shape[1], x.shape[1], rng.choice([1, 3]), padding="same")
    blocks = [
        lambda x, conv: x + conv(nn.relu(conv(x))),
        lambda x, conv: x * nn.sigmoid(conv(x.mean(tuple(range(2, x.ndim)), keepdims=True))),
        lambda x, conv: nn.concat([x, conv(x)], 1),
        lambda x, conv: nn.concat([conv(x)[:, :, 1:], x], 2) if x.shape[2] > 1 else x,
        lambda x, conv: conv(nn.pad(nn.flip(x, 2), (1, 0, 0, 1)[: 2 * x.ndim - 4])),
    ]
    return Model(rng.choice(blocks), conv) if rng.random() < 0.4 else _windowed(rng, x)


def _sequence_block(rng, x):
    steps, width = x.shape[1:]
    outputs = rng.choice([5, 8, 16, 32])
    return rng.choice(
        [
            nn.Sequential(nn.Linear(width, outputs), nn.GELU()),
            Model(lambda x, a, norm: norm(x + nn.glu(a(x), x)), nn.Linear(width, width), nn.LayerNorm(width)),
            Model(lambda x, lstm: lstm(x, lstm(x)[1])[0], nn.LSTM(width, outputs)),
            Model(lambda x, gru: gru(x, gru(x)[1])[0], nn.GRU(width, outputs)),
            nn.Attention(width, 2 - width % 2, causal=rng.random() < 0.5, shared_value=rng.random() < 0.5),
            nn.Sequential(lambda x: nn.softmax(x @ x.transpose() + np.triu(np.full((steps, steps), -1e9), 1)) @ x),
            nn.Sequential(lambda x: x / (abs(x) + 1) - x.mean(1, keepdims=True) + x.sum(2, keepdims=True)),
            Model(
                lambda x, a, b, norm: nn.weighted_sum(nn.softmax(a(x)), norm(nn.elu(b(x[..., None])))),
                *(nn.Linear(width, width), nn.Linear(1, 6, groups=width), nn.LayerNorm(6, groups=width)),
            ),
        ]
    )


def random_network(seed):
    rng = random.Random(seed)
    mq.manual_seed(seed)
    channels, long = rng.choice([1, 3, 4, 8, 16]), rng.choice([6, 7, 12])
    shape, block = [
        ((channels, long, 5), _image_block),
        ((channels, 2 * long), _image_block),
        ((long, 16), _sequence_block),
    ][seed % 3]
    x, layers = np.random.default_rng(seed).standard_normal((8, *shape), np.float32), []
    y = mq.Tensor(x, device="numpy")
    for _ in range(4):
        layers.append(block(rng, y).to("numpy"))
        y = layers[-1](y)
    if rng.random() < 0.4:
        layers += [nn.Flatten(), nn.Linear(y.size // len(y), 16), nn.ReLU(), nn.Linear(16, 7)]
    prepared = mq.prepare(nn.Sequential(*layers).to("numpy"), x, mq.Recipe(**RECIPES[seed % len(RECIPES)]))
    mq.calibrate(prepared, x)
    return mq.convert(prepared)
