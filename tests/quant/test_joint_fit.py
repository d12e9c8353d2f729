"""Fitting many grids in one pass leaves the bits, and raises the errors, that fitting them in turn does."""

import copy

import numpy as np
import pytest

import minqat as mq
from minqat.core.errors import NotFiniteError
from minqat.quant.observers import MinMax, MovingAverage, Percentile
from tests.support.models import calibrated, quantile_loss, random_batch, small_tft


class Doubling(mq.FakeQuantize):
    def follow_observer(self):
        super().follow_observer()
        self.set_grid(2 * self.scale)


class Widening(MinMax):
    def _choose(self, codes):
        return 2 * super()._choose(codes)


class SideBySide(mq.nn.Module):
    """Gives each quantizer its own slice of axis 1, and calls the first twice."""

    def __init__(self, quantizers):
        self.quantizers = quantizers

    def forward(self, x):
        return [*(quantizer(x[:, n]) for n, quantizer in enumerate(self.quantizers)), self.quantizers[0](-2 * x[:, 1])]


def quantizer(observer, kind=mq.FakeQuantize, headroom=1.0, min_reach=0.0, **options):
    made = kind.from_observer(observer.calibrate(np.array([[0, 0.5, -0.0], [1e-3, 1, 0]], np.float32)), **options)
    made.headroom, made.min_reach = headroom, min_reach
    return made


def in_twos():
    """Each setting twice, so that it has a group, which no other setting may join."""
    settings = {}, {"bits": 4}, {"signed": False}, {"symmetric": True}, {"headroom": 1.7}, {"min_reach": 40.0}
    makers = MovingAverage, lambda: MovingAverage(0.3), MinMax, lambda: MovingAverage(axis=1)
    return [quantizer(make(), **options) for options in settings for make in makers for _ in range(2)]


def exceptions():
    """Two of each that must be fitted alone."""
    shared = MovingAverage(0.5)
    makers = [
        lambda: quantizer(shared),
        lambda: quantizer(Percentile(90)),
        lambda: quantizer(Widening()),
        lambda: quantizer(MinMax(), Doubling),
        lambda: mq.FakeQuantize(1.0).attach(MovingAverage(), 1),
    ]
    return [make() for make in makers for _ in range(2)]


def batches(count, steps):
    """With ranges of every size, some on one side of zero, and some that are only zeros of either sign."""
    rng = np.random.default_rng(0)
    for _ in range(steps):
        x = rng.standard_normal((4, count, 3)) * 10.0 ** rng.integers(-42, 30, (count, 1)) ** rng.integers(0, 2)
        x = np.where(rng.random((count, 1)) < 0.3, np.abs(x), x)
        yield np.where(rng.random((count, 1)) < 0.2, 0 * x[0, :, :1], x).astype(np.float32)


def bits(model):
    return {name: (value.dtype, value.shape, value.tobytes()) for name, value in model.state_dict().items()}


@pytest.fixture
def alone(monkeypatch):
    """The quantizers that have fitted a grid on their own."""
    seen, follow = [], mq.FakeQuantize.follow_observer
    monkeypatch.setattr(mq.FakeQuantize, "follow_observer", lambda self: (seen.append(self), follow(self))[1])
    return seen


def test_every_setting_gives_the_same_bits(monkeypatch, alone):
    def states(model):
        plan = mq.Plan(model, "numpy")
        return [(plan(x), bits(model))[1] for x in batches(len(model.quantizers), 12)]

    scheduled = [quantizer(MovingAverage(), update_every=3), quantizer(MovingAverage(), freeze_after=2)]
    usual, unusual = in_twos() + scheduled, exceptions()
    model = SideBySide(usual + unusual).to("numpy")
    twin, jointly = copy.deepcopy(model), states(model)
    assert set(alone) == set(unusual)
    monkeypatch.delattr(mq.FakeQuantize, "take_jointly")
    assert jointly == states(twin)


@pytest.mark.slow
def test_training_gives_the_same_bits(monkeypatch, alone):
    def trained(model):
        step = mq.nn.TrainStep(quantile_loss(model), mq.nn.Adam(model.parameters(), 0.01))
        return [step(*random_batch(model.model, 4, seed)) for seed in range(3)], bits(model)

    model = calibrated(small_tft("one of each").to("numpy"), mq.Recipe(update_every=2), batches=1)
    alone.clear()
    twin, jointly = copy.deepcopy(model), trained(model)
    assert not alone
    monkeypatch.delattr(mq.FakeQuantize, "take_jointly")
    assert jointly == trained(twin) and alone


def test_an_error_names_its_tensor_and_no_batch_counts_twice():
    names = "first", "second", "third", "fourth"
    model = SideBySide([quantizer(MinMax(name=name), bits=4 + n // 2) for n, name in enumerate(names)]).to("numpy")
    x = np.ones((2, 4, 3), np.float32)
    x[0, 3, 0] = np.inf
    with pytest.raises(NotFiniteError, match="fourth holds infinity"):
        mq.Plan(model)(x)
    assert [each.observer.state_dict()["batches"] for each in model.quantizers] == [2, 2, 2, 1]
