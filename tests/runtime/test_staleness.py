"""A plan follows every change to what its function reads, or says why it cannot."""

import dataclasses
import functools
import itertools
import random
import time
import types

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.runtime import schedules, tracer

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
GAIN = 1.0
SETTINGS = types.ModuleType("settings")
SETTINGS.__file__, SETTINGS.gain = "settings.py", 1.0


def counting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(None) or function(*given))
    return calls


@pytest.fixture
def captures(monkeypatch):
    return counting(monkeypatch, tracer, "capture")


@pytest.fixture
def bindings(monkeypatch):
    return counting(monkeypatch, schedules.Schedules, "bind")


def eager(function):
    return function(mq.Tensor(X, device="numpy")).numpy()


def scaled(x):
    return x * GAIN


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Trainer:
    gain = 1.0

    def __init__(self):
        self.settings, self.steps, self.losses = {"gains": [1.0, 1.0]}, 0, []

    @property
    def last_gain(self):
        return self.settings["gains"][-1]

    def loss(self, x):
        return x * self.gain * self.last_gain


def in_a_closure():
    gain = 1.0

    def change():
        nonlocal gain
        gain = 2.0

    return lambda x: x * gain, change


def holding(thing, read, change):
    return lambda x: x * read(thing), lambda: change(thing)


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh()).to("numpy")


def in_a_model(change):
    return (model := mlp()), lambda: change(model)


def in_a_trainer(change):
    trainer = type("Fresh", (Trainer,), {})()
    return trainer.loss, lambda: change(trainer)


def doubled(thing):
    thing.gain = 2.0


CHANGES = {
    "a closure": in_a_closure,
    "a helper's global": lambda: (lambda x: scaled(x), lambda: globals().update(GAIN=2 * GAIN)),
    "a partial's global": lambda: (functools.partial(scaled), lambda: globals().update(GAIN=2 * GAIN)),
    "a Python module": lambda: (lambda x: x * SETTINGS.gain, lambda: vars(SETTINGS).update(gain=2 * SETTINGS.gain)),
    "a dict": lambda: holding({"gain": 1.0}, lambda d: d["gain"], lambda d: d.update(gain=2.0)),
    "a new key": lambda: holding({}, lambda d: d.get("gain", 1.0), lambda d: d.update(gain=2.0)),
    "a longer list": lambda: holding([1.0], sum, lambda gains: gains.append(1.0)),
    "a shorter list": lambda: holding([1.0, 1.0], sum, lambda gains: gains.pop()),
    "a set": lambda: holding({1}, sum, lambda gains: gains.add(2)),
    "an array in place": lambda: holding(np.ones(3), lambda a: a, lambda a: a.put(1, 5)),
    "a large array": lambda: holding(np.ones(10**6), np.mean, lambda a: a.fill(2)),
    "a namespace": lambda: holding(types.SimpleNamespace(gain=1.0), lambda s: s.gain, doubled),
    "getattr": lambda: holding(types.SimpleNamespace(), lambda s: getattr(s, "gain", 1.0), doubled),
    "a slot": lambda: holding(Slotted(), lambda s: s.gain, doubled),
    "an optimizer's steps": lambda: holding(nn.SGD(mlp().parameters()), lambda o: o.steps + 1, lambda o: o.end_step(1)),
    "a switch": lambda: holding(mq.FakeQuantize(1), lambda q: 1 + q.quantizing, lambda q: setattr(q, "quantizing", 0)),
    "a class's attribute": lambda: in_a_trainer(lambda trainer: doubled(type(trainer))),
    "one that hides it": lambda: in_a_trainer(doubled),
    "behind a property": lambda: in_a_trainer(lambda trainer: trainer.settings["gains"].__setitem__(1, 2.0)),
    "a weight": lambda: in_a_model(lambda m: setattr(m[0], "weight", mq.Tensor(X[1:], True, "numpy"))),
    "a bias that goes": lambda: in_a_model(lambda m: setattr(m[0], "bias", None)),
    "a layer": lambda: in_a_model(lambda m: setattr(m, "2", nn.ReLU())),
    "a layer's setting": lambda: in_a_model(lambda m: setattr(m[1], "epsilon", 1.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name, captures):
    function, change = CHANGES[name]()
    plan = mq.Plan(function, "numpy")
    before = plan(X)
    change()
    np.testing.assert_array_equal(plan(X), eager(function))
    assert not np.array_equal(plan(X), before)
    captures.clear()
    plan(X)
    assert not captures


def test_a_change_reaches_every_shape():
    limit = 9
    plan = mq.Plan(lambda x: x * 2 if len(x) > limit else x, "numpy")
    plan(X), plan(X[:2])
    limit = 3
    np.testing.assert_array_equal(plan(X[:2]), X[:2])
    np.testing.assert_array_equal(plan(X), 2 * X)


def test_a_weight_that_is_replaced_by_its_equal_is_followed():
    plan = mq.Plan(model := mlp())
    plan(X)
    model[0].weight = mq.Tensor(model[0].weight.numpy(), True, "numpy")
    plan(X)
    model[0].weight.assign(X[1:])
    np.testing.assert_array_equal(plan(X), eager(model))


def test_freezing_thawing_and_a_new_optimizer_take_effect():
    model = mlp()
    step, weight = nn.TrainStep(lambda x: nn.mse_loss(model(x), x), nn.SGD(model.parameters(), 0.1)), model[0].weight

    def moves():
        before = weight.numpy()
        step(X)
        return not np.array_equal(before, weight.numpy())

    for learns in (True, False, True):
        weight.requires_grad = learns
        assert moves() == learns
    step.optimizer = nn.SGD(model[1].parameters(), 0.1)
    assert not moves() and step.optimizer.steps == 1


def test_what_the_function_does_not_read_costs_no_capture(captures):
    model, trainer = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)).to("numpy"), Trainer()
    qat = mq.prepare(model, X, mq.Recipe(update_every=1))
    mq.calibrate(qat, [X])
    step = nn.TrainStep(lambda x: trainer.loss(qat(x)).mean(), nn.SGD(qat.parameters()))
    step(X)
    captures.clear()
    for number in range(4):
        trainer.steps, trainer.settings["gains"][0] = number, float("1")
        trainer.losses.append(step(X))
        qat.train(number % 2).quantizing = number < 2
    assert not captures


def test_a_change_that_leaves_the_graph_as_it_was_binds_nothing_and_a_constant_one_is_pointed_out(bindings, caplog):
    epoch = 0
    plan = mq.Plan(lambda x: x * (epoch > 99), "numpy")
    for epoch in range(12):  # noqa: B007
        plan(X)
    assert len(bindings) == 1 and caplog.text.count("epoch changes at every call") == 1


def test_recapture_sees_what_no_guard_can(tmp_path):
    (path := tmp_path / "gain").write_text("1")
    plan = mq.Plan(lambda x: x * float(path.read_text()), "numpy")
    plan(X)
    path.write_text("2")
    plan.recapture()
    np.testing.assert_array_equal(plan(X), 2 * X)


RNG, COUNT = np.random.default_rng(0), itertools.count()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + RNG.standard_normal(x.shape),
        lambda x: x + np.random.default_rng().standard_normal(3),
        lambda x: x if RNG.random() < 0.999 else -x,
        lambda x: x if np.random.random() < 0.999 else -x,
        lambda x: x if random.random() < 0.999 else -x,
        lambda x: x * next(COUNT),
        lambda x: x * (time.perf_counter_ns() % 10**7),
        lambda x: nn.Linear(3, 3)(x),
    ],
)
def test_an_input_that_cannot_be_followed_is_refused_with_the_way_out(function):
    plan = mq.Plan(function)
    for _ in range(2):
        with pytest.raises(mq.MinqatError, match="pass them in as an input"):
            plan(X)


def test_a_function_may_make_its_own_constants_and_dropout():
    plan = mq.Plan(lambda x: nn.Dropout(0.5)(x + np.random.default_rng(0).standard_normal(3)), "numpy", micro_batch=2)
    assert not np.array_equal(plan(X), plan(X)) and plan.split.micro_batch == 2


def test_a_function_that_counts_its_calls_is_told_that_it_is_not_called(caplog):
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x if calls < 100 else -x

    mq.Plan(function, "numpy")(X)
    assert "The function changes calls" in caplog.text


def test_a_mode_that_the_function_sets_holds_and_one_that_it_changes_midway_is_refused():
    dropout = nn.Dropout(0.5).to("numpy")
    plan = mq.Plan(lambda x: dropout.eval()(x), "numpy")
    for _ in range(2):
        np.testing.assert_array_equal(plan(X), X)
        dropout.train()
    with pytest.raises(mq.MinqatError, match="changes a weight or a switch after dropout has read it"):
        mq.Plan(lambda x: dropout.eval()(x) - dropout.train()(x), "numpy")(X)


def test_a_tensor_that_is_carried_between_calls_is_refused():
    carried = [mq.Tensor(X, device="numpy")]

    def function(x):
        carried[0] = carried[0] + x
        return carried[0]

    with pytest.raises(mq.MinqatError, match="kept from an earlier call"):
        mq.Plan(function, "numpy")(X)


def test_a_function_that_fails_after_a_change_is_not_replaced_by_the_old_plan():
    model = mlp()
    plan = mq.Plan(model)
    plan(X)
    model[0].weight = mq.Tensor(np.ones((3, 5)), True, "numpy")
    for _ in range(2):
        with pytest.raises(mq.MinqatError, match="must end in"):
            plan(X)


def test_batch_sizes_that_come_round_again_cost_no_planning(captures, bindings):
    model, x = mlp(), np.tile(X, (16, 1))
    qat = mq.prepare(model, x)
    mq.calibrate(qat, [x])
    served = [mq.Plan(model), mq.quantize_dynamic(model, x, device="numpy"), mq.convert(qat)]
    expected = [each(x) for each in served]
    for _ in range(2):
        captures.clear(), bindings.clear()
        for size, (each, whole) in itertools.product(range(1, 65), zip(served, expected)):
            np.testing.assert_allclose(each(x[:size]), whole[:size], 0, 1e-6)
    assert not captures and not bindings


def test_an_integer_model_needs_few_plans_for_any_sizes(bindings):
    x = np.tile(X, (150, 1))
    mq.calibrate(qat := mq.prepare(mlp(), x), [x])
    model = mq.convert(qat)
    whole = model(x)
    bindings.clear()
    for size in range(1, 600, 7):
        np.testing.assert_array_equal(model(x[:size]), whole[:size])
    assert len(bindings) <= 11
