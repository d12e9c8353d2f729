"""A prepared model follows its float model, owns its weights, and may be called in any way that that may."""

import copy
import functools

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.formats.qparams import QParams
from tests.support.observing import assert_same_state

X = np.random.default_rng(0).standard_normal((32, 4), np.float32)
OUTSIDE = nn.Linear(4, 4).to("numpy")


def mlp(*more):
    mq.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2), *more).to("numpy")


def ready(model=None, batches=(X,), **settings):
    prepared = mq.prepare(model or mlp(), batches[0], mq.Recipe(**settings))
    mq.calibrate(prepared, batches)
    return prepared


def new_weight(*shape):
    return mq.Tensor(np.float32(np.random.default_rng(1).uniform(-0.3, 0.3, shape)), True, "numpy")


REPLACEMENTS = {
    "a weight": lambda model: setattr(model[0], "weight", new_weight(4, 4)),
    "a layer": lambda model: setattr(model, "0", nn.Linear(4, 4).to("numpy")),
    "a wider head": lambda model: setattr(model, "2", nn.Linear(4, 5).to("numpy")),
}


@pytest.mark.parametrize("first", ["call", "plan", "convert", "copy"])
@pytest.mark.parametrize("name", REPLACEMENTS)
def test_calls_state_and_conversion_see_what_was_replaced(name, first):
    prepared = ready().eval()
    plan, scales = mq.Plan(prepared), prepared.quantizers["1.tanh"].scale
    before = plan(X)
    REPLACEMENTS[name](prepared.model)
    uses = {"call": prepared, "plan": plan, "convert": lambda x: mq.convert(prepared)(x)}
    found = np.asarray((uses | {"copy": lambda x: copy.deepcopy(prepared)(x)})[first](X))
    twin = mq.prepare(prepared.model, X)
    twin.load_state_dict(prepared.state_dict())
    np.testing.assert_allclose(found, twin(X).numpy(), 0, 0.01 * (first == "convert"))
    assert not np.array_equal(found, before) and prepared.quantizers["1.tanh"].scale == scales


def test_a_new_kind_of_layer_needs_calibrating():
    prepared = ready()
    setattr(prepared.model, "1", nn.Sigmoid())
    with pytest.raises(mq.MinqatError, match="Call calibrate"):
        prepared(X)
    mq.calibrate(prepared, [X])
    assert "1.sigmoid" in prepared.quantizers and "1.tanh" not in prepared.quantizers
    np.testing.assert_allclose(mq.convert(prepared)(X), prepared.model(X).numpy(), 0, 0.02)


def test_a_quantizer_that_is_replaced_is_used():
    prepared = ready().eval()
    prepared.quantizers["2.linear"] = mq.FakeQuantize(0.25).to("numpy")
    assert not (prepared(X).numpy() % 0.25).any() and not (mq.convert(prepared)(X) % 0.25).any()


def apply(layer, x):
    return layer(x)


class Indirect(nn.Module):
    def __init__(self, how):
        self.layer = layer = nn.Linear(4, 4)

        def helper(x):
            return self.layer(x)

        self.body = nn.Sequential(
            {
                "self": lambda x: self.layer(x),
                "local": lambda x: layer(x),
                "weight": lambda x, weight=layer.weight: x @ weight,
                "default": lambda x, *, layers=(layer,): layers[0](x),
                "helper": lambda x: helper(x),
                "partial": functools.partial(apply, layer),
                "method": self.method,
            }[how]
        )

    def method(self, x):
        return self.layer(x)

    def forward(self, x):
        return self.body(x)


@pytest.mark.parametrize("how", ["self", "local", "weight", "default", "helper", "partial", "method"])
def test_a_layer_that_a_function_reaches_is_the_copys_own(how):
    model = Indirect(how).to("numpy")
    before, prepared = model.state_dict(), copy.deepcopy(ready(model))
    nn.TrainStep(lambda x: nn.mse_loss(prepared(x), x), nn.SGD(prepared.parameters(), 0.1))(X)
    assert_same_state(model.state_dict(), before)
    assert not np.array_equal(prepared.model.layer.weight, before["layer.weight"])
    expected = [each(X).numpy() for each in (prepared.eval(), prepared.model)]
    model.layer.weight.assign(0)
    np.testing.assert_array_equal([each(X).numpy() for each in (prepared, prepared.model)], expected)


def test_a_copy_of_a_part_still_shares_what_lies_outside_it():
    model = Indirect("self").to("numpy")
    body = copy.deepcopy(model.body)
    model.layer.weight.assign(0)
    np.testing.assert_array_equal(body(X), model(X))


def test_a_weight_outside_the_model_and_noise_are_refused():
    with pytest.raises(mq.MinqatError, match="reaches from outside"):
        ready(nn.Sequential(lambda x: OUTSIDE(x), nn.Linear(4, 2)).to("numpy"))
    with pytest.raises(mq.MinqatError, match="draws random numbers"):
        ready(mlp(lambda x: x + np.random.standard_normal(2)))


@pytest.mark.parametrize("calls", [2, 3, 10])
@pytest.mark.parametrize("observer", ["moving_average", "min_max", "percentile"])
def test_several_calls_in_a_step_are_observed_as_one_batch(observer, calls):
    settings = {"observer": observer, "io_bits": 8, "update_every": 2, "freeze_after": 5, "ema_decay": 0.5}
    several, joined = ready(**settings), ready(**settings)
    step = nn.TrainStep(lambda *xs: sum(several(x).mean() for x in xs) / calls, nn.SGD(several.parameters(), 0.01))
    one_call = nn.TrainStep(lambda x: joined(x).mean(), nn.SGD(joined.parameters(), 0.01))
    for number in range(7):
        batches = [X * (1 + number + call) for call in range(calls)]
        assert step(*batches) == pytest.approx(one_call(np.concatenate(batches)), abs=1e-4)
        assert several.observing == (number < 4)
    for name, value in joined.state_dict().items():
        if not name.endswith("buckets"):
            np.testing.assert_allclose(several.state_dict()[name], value, 1e-3, 1e-4, err_msg=name)


def test_each_call_in_a_step_draws_its_own_dropout_mask():
    planned = ready(mlp(nn.Dropout(0.5)), freeze_after=0)
    eager, plan = copy.deepcopy(planned), mq.Plan(lambda x: [planned(x) for _ in range(3)], "numpy", micro_batch=8)
    for found in (*plan(X), *plan(X)):
        np.testing.assert_allclose(found, eager(X).numpy(), 0, 1e-4)


class Recurrent(nn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(2, 4)

    def forward(self, x, state):
        return self.lstm(x, state)


def test_an_lstms_state_goes_in_and_comes_out_as_a_tuple():
    model, x, state = Recurrent().to("numpy"), X.reshape(32, 2, 2), (X / 4, -X)
    hiddens, (_, cell) = model(x, state)
    prepared = ready(model, [(x, state)]).eval()
    rounded, (_, rounded_cell) = prepared(x, state)
    for found, expected in ((rounded, hiddens), (rounded_cell, cell), (mq.convert(prepared)(x, *state)[2], cell)):
        np.testing.assert_allclose(np.asarray(found), expected.numpy(), 0, 0.03)
    assert (
        mq.compare(model, prepared, [(x, state)], lambda each: each(x, state)[0].mean()).qat_error
        == rounded.mean().item()
    )
    with pytest.raises(mq.MinqatError, match="each array of a tuple as an input of its own"):
        mq.Plan(model)(x, state)


@pytest.mark.parametrize("io_bits", [8, 16])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_small_batches_calibrate_as_well_as_ordinary_ones(size, io_bits):
    model, x = mlp(), np.random.default_rng(1).standard_normal((96, 4), np.float32)
    small, ordinary = (ready(model, np.split(x, 96 // each), io_bits=io_bits) for each in (size, 32))
    assert small.quantizers["input.0"].observer.range() == (x.min(), x.max())
    np.testing.assert_allclose(small.quantizers["2.linear"].observer.range(), np.quantile(model(x), [0, 1]), 1e-5)
    for name in ("0.linear", "1.tanh"):
        assert small.quantizers[name].scale == pytest.approx(ordinary.quantizers[name].scale, rel=0.15)


def test_samples_that_are_left_over_join_the_last_group():
    x = np.concatenate([X, X, 9 * X[:2]])
    joined, apart = (ready(batches=batches) for batches in ([x[:32], x[32:]], np.split(x, 33)))
    assert apart.quantizers["0.linear"].scale == pytest.approx(joined.quantizers["0.linear"].scale, rel=1e-5)


def test_calibration_leaves_each_module_in_its_own_mode():
    prepared = mq.prepare(mlp(nn.Dropout(0.5)), X)
    prepared.model[3].eval()
    mq.calibrate(prepared, [X])
    assert prepared.training and not prepared.model[3].training and prepared(X).numpy().all()


@pytest.mark.parametrize("learned", [False, True])
def test_a_weights_grid_can_be_set_and_frozen(learned):
    prepared, grid = ready(weight_learned=learned), QParams([0.01, 0.02, 0.03, 0.001], 0, -127, 127)
    step = nn.TrainStep(lambda x: prepared(x).mean(), nn.SGD(prepared.parameters(), 0.1))
    step(X)
    prepared.quantizers["0.linear.weight"].freeze(grid)
    step(X)
    twin = mq.prepare(mlp(), X, prepared.recipe)
    twin.load_state_dict(prepared.state_dict())
    codes = np.clip(np.rint(prepared.model[0].weight.numpy() / grid.scale[:, None]), -127, 127)
    for each in (prepared, twin):
        np.testing.assert_array_equal(mq.convert(each).network.layers[0].constants["weight"], codes)
    twin.eval().quantizing = False
    np.testing.assert_allclose(twin(X).numpy(), twin.model(X).numpy(), 0, 1e-6)
    twin.load_state_dict(ready(weight_learned=learned).state_dict())
    assert twin.quantizers["0.linear.weight"].frozen is None
    with pytest.raises(mq.MinqatError, match="has 4 scales, not 1"):
        twin.quantizers["0.linear.weight"].freeze(QParams(0.1, 0, -127, 127))


def test_a_new_layer_can_be_moved_with_the_rest_and_its_old_ranges_are_pointed_out(caplog):
    x = np.ones((2, 3), np.float32)
    mq.calibrate(qat := mq.prepare(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)).to("numpy"), x), [x])
    setattr(qat.model, "1", nn.Linear(3, 1))
    assert qat.to("numpy")(x).shape == (2, 1)
    assert caplog.text.count("calibrate again") == 1
