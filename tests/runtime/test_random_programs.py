"""Seeded random programs of the public ops, with random changes between steps: a plan agrees with eager code."""

import copy

import numpy as np
import pytest

import minqat as mq
from minqat import nn

BATCH, STEPS, WIDTH = 6, 3, 4
SHAPE = BATCH, STEPS, WIDTH


def observing():
    return mq.FakeQuantize.from_observer(mq.observers.MovingAverage(0.5).calibrate([-3.0, 3.0]), bits=16)


def as_image(x):
    return x[:, None]


# Each block maps (batch, steps, width) to the same: a new layer, and a function of the program, that layer and x.
BY_SAMPLE = {
    "linear": (lambda: nn.Linear(WIDTH, WIDTH), lambda p, layer, x: layer(x)),
    "grouped": (lambda: nn.Linear(WIDTH, WIDTH, groups=STEPS), lambda p, layer, x: nn.elu(layer(x))),
    "norm": (lambda: nn.LayerNorm(WIDTH, 0.1), lambda p, layer, x: layer(x)),
    "glu": (lambda: nn.Linear(WIDTH, WIDTH), lambda p, layer, x: nn.glu(x, layer(x))),
    "lstm": (
        lambda: nn.LSTM(WIDTH, WIDTH),
        lambda p, layer, x: layer(x, (np.zeros((len(x), WIDTH), "f4"), x[:, 0]))[0],
    ),
    "cell": (lambda: nn.LSTM(WIDTH, WIDTH), lambda p, layer, x: x + layer(x)[1][1][:, None]),
    "attention": (lambda: nn.Attention(WIDTH, 2, causal=True), lambda p, layer, x: x + layer(x)),
    "convolution": (lambda: nn.Conv2d(1, 1, 3, padding=1), lambda p, layer, x: layer(as_image(x))[:, 0]),
    "average": (lambda: nn.AvgPool2d(3, 1, 1), lambda p, layer, x: layer(as_image(x))[:, 0]),
    "dropout twice": (lambda: nn.Dropout(0.3), lambda p, layer, x: layer(x) + layer(nn.tanh(x))),
    "observed": (observing, lambda p, layer, x: layer(x)),
    "checkpoint": (lambda: nn.Linear(WIDTH, WIDTH), lambda p, layer, x: mq.checkpoint(lambda y: nn.gelu(layer(y)), x)),
    "activations": (nn.SiLU, lambda p, layer, x: layer(x) - nn.sigmoid(x) * nn.log(nn.sqrt(x * x + 1) + 1)),
    "softmax": (nn.Softmax, lambda p, layer, x: layer(x @ x.transpose()) @ x),
    "select": (nn.Softmax, lambda p, layer, x: x + nn.weighted_sum(layer(x[..., 0]), x)[:, None]),
    "moves": (nn.Flatten, lambda p, layer, x: nn.concat([layer(x)[:, 5:], layer(x)[:, :5]]).reshape(x.shape)),
    "gain": (nn.Tanh, lambda p, layer, x: layer(x * p.gain)),
    "offsets": (nn.Tanh, lambda p, layer, x: layer(x + p.offsets)),
    "mode": (nn.Tanh, lambda p, layer, x: layer(x) if p.training else x / 2),
    "no gradient": (nn.Tanh, lambda p, layer, x: x * layer(x).detach()),
}
MIXING = {
    "centred": (nn.Tanh, lambda p, layer, x: x - layer(x.mean(0))),
    "batch norm": (lambda: nn.BatchNorm(STEPS, 0.1), lambda p, layer, x: layer(x)),
    "rolled": (nn.Tanh, lambda p, layer, x: x + layer(nn.concat([x[1:], x[:1]], 0))),
    "size": (nn.Tanh, lambda p, layer, x: layer(x * len(x) / 4)),
    "position": (nn.Tanh, lambda p, layer, x: layer(x + np.arange(len(x))[:, None, None] / 4)),
    "time first": (
        lambda: nn.LSTM(WIDTH, WIDTH),
        lambda p, layer, x: layer(x.transpose(1, 0, 2))[0].transpose(1, 0, 2),
    ),
    "shuffled": (nn.Tanh, lambda p, layer, x: layer(x.reshape(WIDTH, -1).transpose().reshape(x.shape))),
    "ranked": (nn.Softmax, lambda p, layer, x: x * layer(x[:, 0, 0])[:, None, None]),
    "pooled": (nn.Flatten, lambda p, layer, x: x + nn.weighted_sum(x[:, 0, 0], layer(x)).reshape(STEPS, WIDTH) / 4),
    "dropped weight": (lambda: nn.Dropout(0.3), lambda p, layer, x: x * layer(p.scale)),
}
BLOCKS = BY_SAMPLE | MIXING
LOSSES = [
    lambda y, target: nn.mse_loss(y, target),
    lambda y, target: nn.distillation_loss(y, target) + nn.pinball_loss(y, target[..., 0], (0.1, 0.3, 0.6, 0.9)),
    lambda y, target: ((y - target) ** 2).sum() / 50,
    lambda y, target: nn.sqrt(((y - target) ** 2).mean() + 1),
    lambda y, target: (y * target).sum() / len(y) / 10,
]


class Program(nn.Module):
    def __init__(self, names):
        self.names, self.layers = names, [BLOCKS[name][0]() for name in names]
        self.scale, self.gain, self.offsets = nn.Parameter(np.ones(WIDTH)), 1.0, np.zeros(WIDTH)
        self.head, self.weight_of_loss = nn.Linear(WIDTH, WIDTH), 1.0

    def forward(self, x):
        x = x * self.scale
        for name, layer in zip(self.names, self.layers):
            x = BLOCKS[name][1](self, layer, x)
        return self.head(x)


def change(program, seed, device):
    """The same seed makes the same change to a program's twin."""
    rng = np.random.default_rng(seed)
    mq.manual_seed(seed)
    index, kind = rng.integers(len(program.names)), rng.integers(9)
    if kind == 0:
        program.train(not program.training)
    elif kind == 1:
        program.scale.requires_grad = not program.scale.requires_grad
    elif kind == 2:
        program.head.bias = nn.Parameter(rng.standard_normal(WIDTH))
    elif kind == 3:
        program.names[index] = name = str(rng.choice(list(BLOCKS)))
        program.layers[index] = BLOCKS[name][0]()
    elif kind == 4:
        program.gain, program.weight_of_loss = rng.uniform(0.5, 2, 2).tolist()
    elif kind == 5:
        program.offsets += rng.standard_normal(WIDTH)
    elif kind == 6:
        program.head.weight.assign(rng.standard_normal((WIDTH, WIDTH)) / 2)
    elif kind == 7:
        program.names.append("linear")
        program.layers.append(BLOCKS["linear"][0]())
    program.to(device)


def history(program, loss_of, seed, device, **split):
    """Losses, outputs and states over steps with a change after each. With no split, it is all eager."""

    def loss(x, target):
        return loss_of(program(x), target) * program.weight_of_loss

    def eager_step(*batch):
        optimizer.zero_grad()
        (value := loss(*[mq.Tensor(array, device=device) for array in batch])).backward()
        optimizer.step()
        return value.item()

    optimizer = nn.SGD(program.parameters(), 0.05, momentum=0.5, clip_norm=1.0)
    step = nn.TrainStep(loss, optimizer, **split) if split else eager_step
    forward = mq.Plan(program, **split) if split else lambda x: program(x).numpy()
    found, was_split = {}, False
    for number in range(5):
        x, target = np.random.default_rng([seed, number]).standard_normal((2, *SHAPE), np.float32)
        size = BATCH if number != 3 else 4
        found[f"loss {number}"], found[f"output {number}"] = step(x[:size], target[:size]), forward(x[:size])
        found |= {f"{name} {number}": value for name, value in program.state_dict().items()}
        was_split = was_split or (split and step.split.micro_batch < size)
        change(program, 100 * seed + number, device)
    return found, was_split


def check(seed, device, splits):
    rng = np.random.default_rng(seed)
    mq.manual_seed(seed)
    blocks, loss = (BLOCKS, LOSSES[seed // 2 % 5]) if seed % 2 else (BY_SAMPLE, LOSSES[seed // 2 % 2])
    program = Program(rng.choice(list(blocks), rng.integers(1, 5)).tolist()).to(device)
    expected, _ = history(copy.deepcopy(program), loss, seed, device)
    for micro_batch, threads in splits:
        found, was_split = history(copy.deepcopy(program), loss, seed, device, micro_batch=micro_batch, threads=threads)
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            where = f"{name} of {program.names}, split as {micro_batch, threads}"
            np.testing.assert_allclose(found[name], value, 1e-3, 5e-4, err_msg=where)
        assert was_split or seed % 2 or micro_batch == BATCH, "a program that mixes no samples must be split"


EVERY_SPLIT = [(6, 1), (3, 1), (3, 2), (2, 1), (2, 2), (2, 3), (1, 1), (1, 2), (1, 4)]


@pytest.mark.parametrize("seed", range(24))
def test_planned_and_eager_results_agree(seed):
    check(seed, "cpu" if seed % 3 else "numpy", EVERY_SPLIT)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 200))
def test_they_agree_on_many_more_programs(seed):
    check(seed, "cpu", EVERY_SPLIT)
