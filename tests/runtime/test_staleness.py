"""A plan follows every change to what its function reads, or says why it cannot."""

import argparse
import collections
import contextvars
import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pandas as pd
import pytest

import minqat as mq
from minqat import nn
from minqat.runtime import guards, schedules, tracer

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


def with_gain(thing):
    thing.gain = 1.0
    return thing


def two():
    return 2


def first_value(items):
    return next(iter(items.values()))


def by_key(items, number=float):
    return holding(items, lambda d: number(d["gain"]), lambda d: d.__setitem__("gain", 2.0))


def in_a_view(items):
    view = types.MappingProxyType(items)
    return lambda x: x * view["gain"], lambda: items.update(gain=2.0)


def importing(x):
    from settings import gain

    return x * gain


class Criterion:
    def __init__(self, settings):
        self.factor = settings.gain


class Number:
    gain = 1.0

    def __float__(self):
        return self.gain


VECTORIZED = np.vectorize(scaled)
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
    "vars": lambda: holding(argparse.Namespace(gain=1.0), lambda s: sum(vars(s).values()), doubled),
    "asdict": lambda: holding(Slotted(), lambda s: sum(dataclasses.asdict(s).values()), doubled),
    "a name that is built": lambda: holding(Trainer(), lambda s, n="in": getattr(s, f"ga{n}"), doubled),
    "a function in a Sequential": lambda: (m := nn.Sequential(nn.relu), lambda: setattr(m, "0", nn.tanh)),
    "a decorated function": lambda: (
        lambda x: x * VECTORIZED(1.0),
        lambda: globals().update(GAIN=2 * GAIN),
    ),
    "a thread's own": lambda: holding(with_gain(threading.local()), lambda s: s.gain, doubled),
    "a context variable": lambda: holding(
        contextvars.ContextVar("g", default=1), lambda v: v.get(), lambda v: v.set(2)
    ),
    "an array beside a large one": lambda: holding(
        (np.ones(131_000), np.ones(999)), lambda a: a[1].max(), lambda a: a[1].put(5, 3)
    ),
    "the trainable weights": lambda: holding(
        mlp(), lambda m: len(m.parameters()), lambda m: setattr(m[0].bias, "requires_grad", False)
    ),
    "a constructor": lambda: holding(types.SimpleNamespace(gain=1.0), lambda s: Criterion(s).factor, doubled),
    "an operator": lambda: holding(Number(), float, doubled),
    "an import": lambda: (importing, lambda: vars(SETTINGS).update(gain=2 * SETTINGS.gain)),
    "a function's attribute": lambda: holding(with_gain(lambda: None), lambda f: f.gain, doubled),
    "a function's code": lambda: holding(lambda: 1, lambda f: f(), lambda f: setattr(f, "__code__", two.__code__)),
    "a UserDict": lambda: by_key(collections.UserDict(gain=1.0)),
    "a ChainMap": lambda: by_key(collections.ChainMap({"gain": 1.0})),
    "a Series": lambda: by_key(pd.Series({"gain": 1.0})),
    "a frame's column": lambda: by_key(pd.DataFrame({"gain": np.ones(3), "text": "a"}), np.asarray),
    "a long dict": lambda: by_key(dict.fromkeys([*range(9001), "gain"], 1.0)),
    "the environment": lambda: (
        lambda x: x * len(os.getenv("MINQAT_TEST", "")),
        lambda: os.environ.update(MINQAT_TEST="1"),
    ),
    "a view of a dict": lambda: in_a_view({"gain": 1.0}),
    "a dict's order": lambda: holding(collections.OrderedDict(a=1, b=2), first_value, lambda d: d.move_to_end("a")),
    "a shared value": lambda: holding(
        multiprocessing.Value("d", 1), lambda v: v.value, lambda v: setattr(v, "value", 2)
    ),
    "a quantizer's scale": lambda: holding(mq.FakeQuantize(0.1), lambda q: q.scale, lambda q: q.set_grid(0.5)),
    "an observer's range": lambda: holding(
        mq.observers.MinMax().calibrate(X), lambda o: o.range()[1], lambda o: o.observe(9 * X)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name, captures, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", SETTINGS)
    monkeypatch.setenv("MINQAT_TEST", "")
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


def test_a_coin_that_is_switched_on_later_is_refused():
    settings = types.SimpleNamespace(augment=False)
    plan = mq.Plan(lambda x: -x if settings.augment and RNG.random() < 1e-9 else x * 1, "numpy")
    plan(X)
    settings.augment = True
    with pytest.raises(mq.MinqatError, match="draws random numbers from RNG"):
        plan(X)


def test_a_generator_that_another_thread_draws_from_is_no_fault():
    rng, done = np.random.default_rng(0), threading.Event()

    def load():
        while not done.wait(0.0005):
            rng.random()

    (loader := threading.Thread(target=load)).start()
    try:
        np.testing.assert_array_equal(mq.Plan(lambda x: time.sleep(0.01) or x * bool(rng), "numpy")(X), X)
    finally:
        done.set(), loader.join()


def test_a_count_in_a_dict_is_pointed_out(caplog):
    state = {"step": 0}
    mq.Plan(lambda x: state.update(step=state["step"] + 1) or x * (state["step"] < 10), "numpy")(X)
    assert "The function changes state['step']" in caplog.text


def test_setting_the_mode_that_holds_is_no_change(captures):
    dropout = nn.Dropout(0.5).to("numpy")
    plans = [mq.Plan(lambda x: dropout.eval()(x) + dropout.eval()(x), "numpy") for _ in range(2)]
    dropout.eval()
    for _ in range(2):
        captures.clear()
        for plan in plans:
            np.testing.assert_array_equal(plan(X), 2 * X)
    assert not captures
    dropout.train()
    np.testing.assert_array_equal(plans[0](X), 2 * X)


class Caching(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(3, 3)

    @functools.cached_property
    def table(self):
        return nn.tanh(mq.Tensor(X[0], device="numpy"))

    def forward(self, x):
        self.features = self.layer(x + self.table)
        return nn.relu(self.features)


def test_a_model_may_cache_a_constant_and_put_an_activation_aside(captures):
    model = Caching().to("numpy")
    plan, step = mq.Plan(model), nn.TrainStep(lambda x: model(x).mean(), nn.SGD(model.parameters(), 0.1))
    for _ in range(2):
        step(X), plan(X)
    with pytest.raises(mq.MinqatError, match="put aside"):
        model.features.numpy()
    captures.clear()
    step(X)
    np.testing.assert_allclose(plan(X), eager(model), 1e-6)
    plan(X)
    assert not captures
    model.table = model.table * 2
    np.testing.assert_allclose(plan(X), eager(model), 1e-6)


def test_a_batch_norm_that_cannot_train_moves_no_weight():
    model = nn.Sequential(nn.BatchNorm(3)).to("numpy").eval()
    step = nn.TrainStep(lambda x: model(x).mean(), nn.SGD(model.parameters(), 0.1))
    step(X[:1])
    before = model.train()[0].bias.numpy()
    with pytest.raises(mq.MinqatError, match="one value a channel"):
        step(X[:1])
    assert np.array_equal(model[0].bias.numpy(), before) and step.optimizer.steps == 1


def test_a_plan_does_not_quantize_a_model_that_has_no_ranges():
    qat = mq.prepare(mlp(), X).eval()
    qat.quantizing = False
    (plan := mq.Plan(qat))(X)
    qat.quantizing = True
    with pytest.raises(mq.MinqatError, match="no ranges yet"):
        plan(X)


@pytest.mark.parametrize("row", [[0.5] * 100, {"a": 1.0, "b": "text"}])
def test_a_data_set_within_reach_takes_few_guards(row):
    rows = [row.copy() for _ in range(20_000)]
    assert len(guards.Guards(lambda: len(rows))._guards) < 5000


def test_a_record_on_a_layer_of_ours_costs_no_capture(captures):
    mq.calibrate(qat := mq.prepare(mlp(), X), [X])
    qat.history, qat.model.history = [], []
    step = nn.TrainStep(lambda x: qat(x).mean(), nn.SGD(qat.parameters()))
    for _ in range(2):
        captures.clear()
        qat.history.append(step(X)), qat.model.history.append(0)
    assert not captures
