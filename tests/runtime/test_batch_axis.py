"""Splitting a batch is invisible: whatever a function does with the batch, a plan gives the eager result."""

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.core.op import OPS
from tests.support.models import calibrated, quantile_loss, random_batch, small_tft

X = np.random.default_rng(0).uniform(0.5, 2, (8, 4)).astype(np.float32)
DROPOUT, NORM = nn.Dropout(0.5).to("numpy"), nn.BatchNorm(4).to("numpy")


def fixed_size(y, w):
    assert len(y) == 8
    return y


# Functions of y = x * w. Those that are split, and those that must not be.
BY_SAMPLE = {
    "elementwise": lambda y, w: nn.tanh(y) * y / w - 1,
    "rows regrouped": lambda y, w: nn.softmax(y.reshape(-1, 2)),
    "its own size": lambda y, w: y.reshape(len(y), 2, 2).transpose(),
    "zeros for each sample": lambda y, w: y + np.zeros((len(y), 4)),
    "a weight for each sample": lambda y, w: y * nn.tanh(w + np.ones((len(y), 1))),
    "a constant with a batch of 1": lambda y, w: y * np.float32([[1, 2, 3, 4]]),
    "a product within a sample": lambda y, w: y[:, :, None] @ y[:, None],
    "a grid for each column": lambda y, w: mq.fake_quantize(y, [0.1, 0.2, 0.3, 0.4], 0, -8, 7, axis=1),
}
MIXING = {
    "centred": lambda y, w: y - y.mean(0),
    "a sum": lambda y, w: y.sum(0, keepdims=True),
    "a weighted sum": lambda y, w: nn.weighted_sum(y[:, 0], y),
    "softmax over samples": lambda y, w: nn.softmax(y[:, 0]) * y[:, 1],
    "cross-entropy over samples": lambda y, w: nn.cross_entropy(y[:, 0], mq.Tensor(0, device="numpy")),
    "pairs": lambda y, w: y @ y.transpose(),
    "an outer sum": lambda y, w: (y[:, 0] * y[:, :1]).mean(1),
    "a Gram matrix": lambda y, w: y.transpose() @ y,
    "neighbours": lambda y, w: nn.concat([y[1:], y[:1]], 0) * y,
    "the first": lambda y, w: y * y[0],
    "the last": lambda y, w: y * y[-1:],
    "doubled": lambda y, w: nn.concat([y, 2 * y], 0),
    "halves": lambda y, w: y.reshape(2, -1).sum(0) ** 2,
    "in pairs": lambda y, w: y.reshape(-1, 16).sum(1) ** 2,
    "times its size": lambda y, w: y * len(y),
    "a branch on its size": lambda y, w: y if len(y) > 4 else -y,
    "a gradient by its size": lambda y, w: y * (y.detach() if len(y) < 8 else y.reshape(-1, 4)),
    "positions": lambda y, w: y * np.arange(len(y))[:, None],
    "a constant for each sample": lambda y, w: y * X,
    "a fixed size": fixed_size,
    "a fitted grid": lambda y, w: mq.fake_quantize(y, bits=3),
    "a fitted grid for each column": lambda y, w: mq.fake_quantize(y, format="f8_e4m3", axis=1),
    "a grid for each sample": lambda y, w: mq.fake_quantize(y, np.full(len(y), 0.3), 0, -8, 7, axis=0),
    "dropout on a weight": lambda y, w: y * DROPOUT(w),
    "batch norm": lambda y, w: NORM(y) * y,
}
LINEAR_IN_MEANS = {
    "two means": lambda y, w: 2 * y.mean() - (y * y).mean() / 3,
    "a mean and a weight": lambda y, w: (y.mean(0) * w / (w + 1)).sum() + (w * w).sum(),
    "means that are moved": lambda y, w: nn.concat([y.mean(0)[1:], (y * y).mean(0)]).sum(),
}
NOT_LINEAR = {
    "a root": lambda y, w: nn.sqrt(y.mean()),
    "a product": lambda y, w: y.mean() * (y * y).mean(),
    "a ratio": lambda y, w: y.mean() / (y * y).mean(),
    "a reciprocal": lambda y, w: 1 / y.mean(),
    "a total": lambda y, w: y.sum(),
    "a total over its size": lambda y, w: y.sum() / len(y),
    "one sample": lambda y, w: y[3].sum(),
}


def same_mask():
    DROPOUT.load_state_dict({"stream": [1, 0]})


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", [*BY_SAMPLE, *MIXING])
def test_a_plan_gives_the_eager_result(name, size):
    weight = mq.Tensor(np.float32([1, 2, 3, 4]), True, "numpy")

    def function(x):
        return (BY_SAMPLE | MIXING)[name](x * weight, weight)

    same_mask()
    plan = mq.Plan(function, "numpy", micro_batch=size)
    found = plan(X)
    same_mask()
    np.testing.assert_allclose(found, function(mq.Tensor(X, device="numpy")).numpy(), 1e-6, strict=True)
    if name != "in pairs":  # which is sound at the sizes that hold whole groups
        assert plan.split.micro_batch == (size if name in BY_SAMPLE else 8)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", [*BY_SAMPLE, *MIXING, *LINEAR_IN_MEANS, *NOT_LINEAR])
def test_a_step_gives_the_eager_loss_and_gradient(name, size):
    weight, function = (
        mq.Tensor(np.float32([1, 2, 3, 4]), True, "numpy"),
        (BY_SAMPLE | MIXING | LINEAR_IN_MEANS | NOT_LINEAR)[name],
    )

    def loss(x):
        y = function(x * weight, weight)
        return (y * y).mean() if name in BY_SAMPLE | MIXING else y

    same_mask()
    (expected := loss(mq.Tensor(X, device="numpy"))).backward()
    same_mask()
    moved, step = weight.numpy() - weight.grad.numpy(), nn.TrainStep(loss, nn.SGD([weight], 1.0), micro_batch=size)
    assert step(X) == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(weight.numpy(), moved, 1e-4, 1e-5)
    if name != "in pairs":
        assert step.split.micro_batch == (size if name in BY_SAMPLE | LINEAR_IN_MEANS else 8)


def test_a_result_that_only_counts_the_samples_has_all_its_rows():
    assert mq.Plan(lambda x: mq.Tensor(np.ones((len(x), 2))), micro_batch=2)(X).shape == (8, 2)


def test_an_observer_counts_every_row_of_a_constant():
    quantizer = mq.FakeQuantize.from_observer(mq.observers.Percentile().calibrate([0.0, 1.0])).to("numpy")
    mq.Plan(lambda x: x * quantizer(np.ones((len(x), 4), np.float32)), "numpy", micro_batch=2)(X)
    assert quantizer.observer.statistics.count == 2 + X.size


def test_running_whole_against_a_given_limit_is_said(caplog):
    mq.Plan(lambda x: x * len(x), "numpy", micro_batch=2)(X)
    assert "multiply depends on the batch size, so the batch is not split" in caplog.text


def test_only_the_memory_limit_refuses_a_whole_batch():
    plan = mq.Plan(lambda x: x - x.mean(0), "numpy", max_memory=mq.Plan(lambda x: x - x.mean(0), "numpy").nbytes(X))
    plan(X)
    with pytest.raises(mq.MinqatError, match=r"sum mixes samples, and the whole batch needs .* max_memory is"):
        plan(np.tile(X, (9, 1)))


@pytest.mark.parametrize("recipe", [None, mq.Recipe(), mq.Recipe(observer="mse", activation_learned=True)])
def test_the_tft_is_split(recipe):
    model = small_tft(hidden=32, heads=4, lookback=168, horizon=24)
    batch, trained = random_batch(model, 64, horizon=24), model if recipe is None else calibrated(model, recipe, 1)
    step = nn.TrainStep(quantile_loss(trained), nn.SGD(trained.parameters()), threads=2)
    step(*batch)
    assert step.split.micro_batch <= 8


def test_every_op_that_a_model_can_hold_says_what_it_does_to_the_batch():
    silent = {name for name, op in OPS.items() if op.batch_axis is None and (op.gradient or name.startswith("int_"))}
    assert silent == {"batch_norm", "learned_grids", "move"}
