"""`without_transposes` changes no bit of a random graph of images, and leaves no transposes between its layers."""

import random

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.integer.layout import without_transposes
from tests.support.exporting import SANITIZERS, assert_selftest_passes
from tests.support.layers import Model

WINDOWED = "conv", "max_pool", "avg_pool"


def _layer(kind, x):
    return getattr(nn, f"{kind}{x.ndim - 2}d")


# Each of these takes a generator and an image. It gives a function of that image and of another of its shape, and
# perhaps the parts that the function takes after them.


def convolution(rng, x, least=1):
    groups = rng.choice([1, x.shape[1]])
    conv = _layer("Conv", x)(x.shape[1], groups * rng.randint(least, 3), rng.randint(1, 3), 1, "same", groups=groups)
    return (lambda x, _, conv: conv(x)), conv


def pooling(rng, x):
    return (lambda x, _, pool: pool(x)), _layer(rng.choice(["MaxPool", "AvgPool"]), x)(3, rng.randint(1, 2), 1)


def residual(rng, x):
    return (lambda x, other, conv: nn.relu(other + conv(x))), _layer("Conv", x)(x.shape[1], x.shape[1], 3, 1, 1)


def gate(rng, x):
    return (lambda x, other, pool: nn.hardsigmoid(pool(other)) * x), _layer("AvgPool", x)(x.shape[2:])


def constant(rng, x):
    shape = [rng.choice([1, size]) for size in x.shape[rng.randrange(1, x.ndim) :]]
    values = nn.Parameter(np.random.default_rng(shape).uniform(1, 2, shape))
    return rng.choice([lambda x, _, c: c - x, lambda x, _, c: x * c, lambda x, _, c: x / c]), values


def concat(rng, x):
    axis = rng.randrange(1, x.ndim)
    return (lambda x, other: nn.concat([x, nn.tanh(other)], axis),)


def cut(rng, x):
    axis = rng.randrange(1, x.ndim)
    kept = slice(x.shape[axis] > 2, None)
    return (lambda x, _: x[(*[slice(None)] * axis, kept)],)


def take(rng, x):
    axis = rng.randrange(1, x.ndim)
    indices = rng.choices(range(x.shape[axis]), k=rng.randint(2, 4))
    return (lambda x, _: nn.index_select(x, axis, indices),)


def shuffle(rng, x):
    axes = rng.sample(range(1, x.ndim), x.ndim - 1)
    return (lambda x, _: x.transpose(0, *axes),)


def regroup(rng, x):
    """Which may only move axes of one entry."""
    shape = rng.sample(x.shape[1:], x.ndim - 1)
    return (lambda x, _: x.reshape(-1, *shape),)


def other_rank(rng, x):
    return (lambda x, _: x[:, None] if x.ndim == 3 else x.reshape(*x.shape[:2], -1),)


def reduction(rng, x):
    axes = rng.sample(range(1, x.ndim), rng.randint(1, x.ndim - 1))
    return (rng.choice([lambda x, _: x.mean(axes, keepdims=True), lambda x, other: other - nn.amax(x, axes, True)]),)


def by_row(rng, x):
    return (lambda x, _, linear: nn.softmax(linear(x))), nn.Linear(x.shape[-1], 2)


IN_ANY_ORDER = [lambda rng, x: convolution(rng, x, 2), pooling, residual, gate, constant, concat, cut, take]
ANY = [*IN_ANY_ORDER, convolution, convolution, shuffle, regroup, other_rank, reduction, by_row]


class RandomGraph(nn.Module):
    """A convolution, then steps that each read any earlier values. The last of three outputs is flat."""

    def __init__(self, rng, x, kinds):
        self.steps, self.parts, values = [], [], [mq.Tensor(x, device="numpy")]
        first = 1 if kinds is IN_ANY_ORDER else 0  # the first value that a step may read
        for kind in [kinds[0], *rng.choices(kinds, k=8)]:
            read = rng.choice(range(first, len(values))[-3:] or [0])
            other = rng.choice(
                [at for at, y in enumerate(values) if y.shape == values[read].shape and at >= first] or [0]
            )
            function, *parts = kind(rng, values[read])
            self.steps.append((function, read, other))
            self.parts.append(parts)
            self.to("numpy")
            values.append(function(values[read], values[other], *parts))
        self.outputs = rng.sample(range(1, len(values)), 2)

    def forward(self, x):
        values = [x]
        for (function, read, other), parts in zip(self.steps, self.parts):
            values.append(function(values[read], values[other], *parts))
        return *[values[at] for at in self.outputs], nn.Flatten()(values[-1])


def random_model(seed, kinds, **recipe):
    rng = random.Random(seed)
    mq.manual_seed(seed)
    shape = [rng.randint(2 if kinds is IN_ANY_ORDER else 1, 5) for _ in range(rng.choice([2, 3, 3]))]
    x = np.random.default_rng(seed).standard_normal((5, *shape), np.float32)
    prepared = mq.prepare(RandomGraph(rng, x, kinds), x, mq.Recipe(**recipe))
    mq.calibrate(prepared, x)
    return mq.convert(prepared), x


def assert_keeps_the_bits(model, x):
    """A trace runs the file's own layers, and a call runs those of the pass."""
    traced, values = model.trace(x), list(model.network.values())
    for index, found in zip(model.network.outputs, model(x), strict=True):
        name, grid = values[index]
        np.testing.assert_array_equal(found, grid.dequantize(traced[name]), name, strict=True)
    without_transposes(model.network).check()


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 150))])
def test_any_graph_keeps_its_bits(seed):
    assert_keeps_the_bits(*random_model(seed, ANY, activation_per_channel=seed % 5 == 0))


@pytest.mark.parametrize("seed", range(30))
def test_no_transpose_is_left_between_layers_for_images(seed):
    model, x = random_model(seed, IN_ANY_ORDER)
    assert_keeps_the_bits(model, x)
    transposes_before = [0]  # by value: the most on any path to it
    for layer in without_transposes(model.network).layers:
        count = max((transposes_before[index] for index in layer.inputs), default=0)
        assert layer.op not in WINDOWED or count == 1, layer.name  # the input's own
        transposes_before.append(count + (layer.op == "transpose"))


def test_a_residual_from_the_input_reuses_its_transpose():
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    first, second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    prepared = mq.prepare(Model(lambda x, a, b: b(x + a(x)), first, second).to("numpy"), x)
    mq.calibrate(prepared, x)
    ops = [layer.op for layer in without_transposes(mq.convert(prepared).network).layers]
    assert (ops.count("transpose"), ops[-1]) == (2, "transpose")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_any_graph_on_cpu_and_in_c(seed, tmp_path):
    model, x = random_model(seed, ANY)
    np.testing.assert_equal(model.to("cpu")(x), model(x))
    assert_selftest_passes(model, tmp_path, *SANITIZERS)


def test_a_mean_over_an_image_takes_it_as_it_lies():
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    prepared = mq.prepare(nn.Sequential(nn.Conv2d(3, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).to("numpy"), x)
    mq.calibrate(prepared, x)
    model = mq.convert(prepared)
    ops = [node.op.name for node in without_transposes(model.network).graph()[0].needed()]
    assert ops.count("transpose") == 1  # the input's
    np.testing.assert_array_equal(model(x), list(model.network.values())[-1][1].dequantize(model.trace(x).popitem()[1]))
