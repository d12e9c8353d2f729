"""`compensate` and `equalize`, on prepared models of every kind of layer."""

import copy
import tracemalloc

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.quant.ptq import compensation, gptq
from tests.support.own_models import Model, normal, relative_error

OFF = {"gptq": False, "clip": False, "correct_biases": False}


def correlated(*shape):
    """With a mean, and neighbours that are alike, as real inputs have."""
    return np.cumsum(normal(*shape), -1) / 3 + 1


class Recurrent(nn.Module):
    def __init__(self, kind):
        self.cell, self.head = kind(6, 24), nn.Linear(24, 4)

    def forward(self, x):
        return self.head(self.cell(x)[0])


def convolutions():
    depthwise = nn.Conv2d(16, 16, 3, 2, 1, groups=16, bias=False)
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, depthwise, nn.ReLU(), nn.Conv2d(16, 8, 2, dilation=2, groups=2))


MODELS = {
    "dense": (lambda: nn.Sequential(nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 8, bias=False)), (24,)),
    "convolutions": (convolutions, (3, 12, 12)),
    "lstm": (lambda: Recurrent(nn.LSTM), (10, 6)),
    "gru": (lambda: Recurrent(nn.GRU), (10, 6)),
}


def built(name="dense", samples=256):
    mq.manual_seed(0)
    make, shape = MODELS[name]
    return make().eval(), *np.split(correlated(samples + 64, *shape), [samples])


def calibrated(model, x, equalizes=False, **settings):
    prepared = mq.prepare(model, x, mq.Recipe(**{"weight_bits": 3} | settings)).eval()
    if equalizes:
        mq.equalize(prepared, x)
    mq.calibrate(prepared, x)
    return prepared


def error(prepared, model, x):
    return relative_error(prepared(x).numpy(), model(x).numpy())


@pytest.mark.parametrize("name", MODELS)
def test_the_integer_model_comes_nearer_and_the_float_one_stays(name):
    model, x, unseen = built(name)
    prepared = calibrated(model, x)
    before, left = error(prepared, model, unseen), mq.compensate(prepared, [x[:100], x[100:]])
    assert relative_error(mq.convert(prepared)(unseen), model(unseen).numpy()) < 0.5 * before
    assert len(left) >= 2 and all(0 < share < 1 for share in left.values())
    prepared.quantizing = False
    assert error(prepared, model, unseen) < 1e-5


@pytest.mark.parametrize("method", OFF)
def test_each_method_helps_alone(method):
    model, x, unseen = built()
    plain, better = calibrated(model, x), calibrated(model, x)
    before = plain(unseen).numpy()
    mq.compensate(plain, x, **OFF)
    mq.compensate(better, x, **OFF | {method: True})
    assert relative_error(plain(unseen).numpy(), before) < 0.01
    assert error(better, model, unseen) < 0.95 * error(plain, model, unseen)


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_per_channel": False},
        {"weight_symmetric": False, "weight_learned": True},
        {"weight_group_size": 8},
        {"weight_format": "mxfp4", "weight_bits": 8},
        {"weight_format": "nvfp4", "weight_bits": 8},
    ],
)
def test_every_kind_of_grid(settings):
    x, unseen = np.split(correlated(320, 64), [256])
    prepared = calibrated(model := nn.Linear(64, 16), x, **settings)
    before = error(prepared, model, unseen)
    mq.compensate(prepared, x)
    assert error(prepared, model, unseen) < 0.8 * before


def test_it_rounds_as_the_paper_does():
    """There each error is spread over the later columns through the inverse of their moments."""
    x, weight = correlated(1, 400, 70), 3 * normal(1, 70, 5)
    (moments := gptq.Moments(x, lost := np.zeros((1, 400, 5), np.float32))).add(x, lost)
    (factor,) = gptq.factors(moments, centred=False)
    wanted, loss = gptq.compensated(weight, [factor], np.rint)
    order, lower = factor.columns[::-1], factor.lower[0].astype(float)
    hessian, expected = (lower @ lower.T)[::-1, ::-1], weight[0, order].astype(float)
    off_diagonal = ~np.eye(70, dtype=bool)
    np.testing.assert_allclose(hessian[off_diagonal], (x[0].T @ x[0] / 400)[np.ix_(order, order)][off_diagonal], 1e-3)
    for k in range(70):
        inverse = np.linalg.inv(hessian[k:, k:])
        expected[k:] -= np.outer(inverse[0] / inverse[0, 0], expected[k] - np.rint(expected[k]))
    np.testing.assert_array_equal(np.rint(wanted[0, order]), np.rint(expected))
    errors = expected - weight[0, order]
    np.testing.assert_allclose(loss[0], np.einsum("io,ij,jo->o", errors, hessian, errors), 1e-3)


def test_a_layer_too_wide_for_one_matrix_is_taken_in_parts(monkeypatch):
    monkeypatch.setattr(gptq, "WIDEST", 10)
    model, x, unseen = built()
    prepared = calibrated(model, x)
    before = error(prepared, model, unseen)
    mq.compensate(prepared, x, clip=False, correct_biases=False)
    assert error(prepared, model, unseen) < 0.7 * before


@pytest.mark.parametrize("flaw", ["one sample", "all alike", "all zero", "repeated columns", "dead layer", "huge"])
def test_samples_that_tell_little_give_a_sound_model(flaw):
    model, x, unseen = built()
    if flaw == "dead layer":
        model[0].bias.assign(-100)
    model[0].weight.assign(model[0].weight.numpy() * (np.arange(48) > 2)[:, None])
    x, unseen = (1e12 * x, 1e12 * unseen) if flaw == "huge" else (x, unseen)
    flawed = {"one sample": x[:1], "all alike": x[[0] * 50], "all zero": 0 * x, "repeated columns": x[:, [0, 9] * 12]}
    prepared, expected = calibrated(model, x, True, weight_bits=4), model(unseen).numpy()
    before = np.abs(prepared(unseen).numpy() - expected).mean()
    mq.compensate(prepared, flawed.get(flaw, x))
    assert np.abs(mq.convert(prepared)(unseen) - expected).mean() <= 2 * before + 1e-6


def test_a_shared_weight_keeps_one_set_of_codes():
    layer = nn.Linear(24, 24)
    model, x = Model(lambda self, x: self.layer(nn.relu(self.layer(x))), layer=layer), correlated(64, 24)
    mq.compensate(prepared := calibrated(model, x), x)
    first, second = (each.constants["weight"] for each in mq.convert(prepared).network.layers if each.op == "linear")
    np.testing.assert_array_equal(first, second)


def test_the_state_is_saved_and_training_goes_on_from_it(tmp_path):
    model, x, unseen = built("convolutions", 64)
    prepared, fresh = (calibrated(model, x, each, weight_learned=True) for each in (True, False))
    plain = fresh.state_dict()
    mq.compensate(prepared, x)
    expected = prepared(unseen).numpy()
    prepared.save_state(tmp_path / "state")
    fresh.load_state(tmp_path / "state")
    mq.calibrate(again := copy.deepcopy(prepared), x)
    assert all(np.array_equal(each(unseen).numpy(), expected) for each in (fresh, again))
    step = nn.TrainStep(lambda x: ((fresh(x) - 1) ** 2).mean(), nn.Adam(fresh.parameters(), 1e-2))
    losses = [step(unseen) for _ in range(10)]
    assert losses[0] == pytest.approx(((expected - 1) ** 2).mean(), 1e-3) and losses[-1] < losses[0]
    fresh.load_state_dict(plain)
    assert fresh.state_dict().keys() == plain.keys()


@pytest.mark.parametrize("in_place", [False, True])
def test_what_was_fitted_to_a_weight_goes_with_that_weight(in_place, caplog):
    model, x, unseen = built()
    mq.compensate(prepared := calibrated(model, x, weight_bits=8), x)
    model[2].weight.assign(5 * model[2].weight.numpy()[::-1])
    if in_place:
        prepared.model.load_state_dict(model.state_dict())
    else:
        prepared.model = copy.deepcopy(model)
    mq.calibrate(prepared, x)
    np.testing.assert_array_equal(prepared(unseen).numpy(), calibrated(model, x, weight_bits=8)(unseen).numpy())
    assert "undone" in caplog.text


def test_equalizing_leaves_a_head_tied_to_its_embedding():
    table, norm, ids = nn.Embedding(40, 16), nn.LayerNorm(16), np.arange(120).reshape(30, 4) % 40
    norm.parameters()[0].assign(np.geomspace(0.1, 30, 16))
    for is_tied in (False, True):
        head = nn.Linear(16, 40, bias=False)
        head.weight = table.weight if is_tied else head.weight
        prepared = mq.prepare(nn.Sequential(table, norm, head), ids, mq.Recipe(activation_bits=4))
        assert mq.equalize(prepared, ids) == ([] if is_tied else ["2.linear.weight"])


def test_bad_input_changes_nothing():
    model, x, _ = built()
    prepared, spoiled = calibrated(model, x), x.copy()
    spoiled[5, 5], before = np.nan, prepared.state_dict()
    for arguments, options, message in [
        ((model, x), {}, "Only a prepared"),
        ((mq.prepare(model, x), x), {}, "must be calibrated"),
        ((prepared, []), {}, "no samples"),
        ((prepared, x[:, 1:]), {}, "must have shape"),
        ((prepared, spoiled), {}, "NaN"),
        ((prepared, x), {"only": "head"}, "No weight matches"),
    ]:
        with pytest.raises(mq.MinqatError, match=message):
            mq.compensate(*arguments, **options)
    with pytest.raises(mq.MinqatError, match="between prepare and calibrate"):
        mq.equalize(prepared, x)
    assert prepared.state_dict().keys() == before.keys()
    assert list(mq.compensate(prepared, x, only="2")) == ["2.linear.weight"]


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(compensation, "_HELD_BYTES", 1000)
    model, x, _ = built("convolutions", 32)
    prepared, peaks = calibrated(model, x), []
    for count in (1, 4, 40):
        tracemalloc.start()
        mq.compensate(prepared, [x] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


class Lopsided(nn.Module):
    """Its channels differ a hundredfold in size, in a residual stream, before a pool, and after a norm."""

    def __init__(self, activation):
        mq.manual_seed(0)
        self.stem, self.branch, self.activation = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1), activation
        self.middle, self.norm, self.head = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        sizes = np.geomspace(0.1, 10, 8)
        for tensor in (*self.stem.parameters(), *self.branch.parameters(), *self.norm.parameters()):
            tensor.assign((tensor.numpy().T * sizes).T)
        for tensor in (self.branch.weight, self.middle.weight, self.head.weight):
            tensor.assign(tensor.numpy() / sizes.reshape(-1, *[1] * (tensor.ndim - 2)))

    def forward(self, x):
        x = self.activation(self.stem(x))
        return self.head(self.norm(self.middle(nn.relu(x + self.branch(x)).mean((2, 3)))))


def test_equalizing_keeps_the_function_and_evens_the_channels():
    model, x = Lopsided(nn.ReLU()), correlated(64, 3, 8, 8)
    prepared = mq.prepare(model, x, mq.Recipe(weight_bits=6))
    assert set(mq.equalize(prepared, x)) == {"branch.linear.weight", "middle.linear.weight", "head.linear.weight"}
    mq.calibrate(prepared, x)
    assert relative_error(mq.convert(prepared)(x), model(x).numpy()) < 0.2 * error(
        calibrated(model, x, weight_bits=6), model, x
    )
    prepared.quantizing = False
    assert error(prepared, model, x) < 1e-5


def test_no_factor_crosses_an_op_that_does_not_commute_with_it(caplog):
    model, x = Lopsided(nn.Tanh()), correlated(64, 3, 8, 8)
    assert mq.equalize(mq.prepare(model, x), x) == ["head.linear.weight"]
    prepared = calibrated(Lopsided(nn.ReLU()), x, equalizes=True)
    prepared.model.activation, prepared.quantizing = nn.Tanh(), False
    assert error(prepared, model, x) < 1e-5 and "undone" in caplog.text
