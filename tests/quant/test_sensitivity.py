"""Finding the roundings that an error comes from, and `convert`'s warning."""

import ast
import re

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.quant.fidelity import fidelities
from minqat.quant.sensitivity import harms
from tests.support.own_models import normal, relative_error, with_an_outlier

X = normal(256, 16)


def calibrated(model, **settings):
    prepared = mq.prepare(model.to("numpy").eval(), X, mq.Recipe(**settings))
    mq.calibrate(prepared, np.split(X, 32))
    return prepared


def test_each_harm_is_the_error_of_that_rounding_alone():
    mq.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 8))
    prepared, expected = calibrated(model, weight_bits=7, activation_bits=6), model(X).numpy()
    found = harms(prepared.graph, [np.tile(X, (4, 1))], [2.0])
    assert found.keys() == prepared.quantizers.keys() and list(found.values()) == sorted(found.values(), reverse=True)
    for name in ("0.linear.weight", "0.linear", "1.tanh", "2.linear.weight", "3.silu", "4.linear.weight"):
        prepared.quantizing, prepared.quantizers[name].quantizing = False, True
        assert found[name] == pytest.approx(np.square(prepared(X).numpy() - expected).sum(1).mean() / 2, rel=0.2)


def test_convert_warns_of_a_model_that_is_far_from_float_and_its_advice_helps(caplog):
    model = with_an_outlier()
    mq.convert(calibrated(model))
    (record,) = caplog.records
    assert "far from float" in record.message and "comes from wide.linear." in record.message
    caplog.clear()
    mended = mq.convert(calibrated(model, overrides=ast.literal_eval(re.search(r"overrides=(.*})", record.message)[1])))
    assert not caplog.records and relative_error(mended(X), model(X).numpy()) < 0.05


def test_a_model_that_has_been_trained_since_is_not_held_to_its_old_outputs(caplog):
    mq.manual_seed(0)
    prepared = calibrated(nn.Linear(16, 4))
    nn.TrainStep(lambda x: nn.mse_loss(prepared(x), x[:, :4]), nn.SGD(prepared.parameters(), 1.0))(X)
    mq.convert(prepared)
    assert not caplog.records


def test_fidelity_is_the_same_in_any_batches_and_keeps_its_digits_at_a_large_level():
    expected = 1e6 + normal(40, 5).astype(float)
    actual = expected + normal(40, 5, seed=1) / 10
    (found,) = fidelities(zip(np.split(expected, [1, 30]), np.split(actual, [1, 30])))
    assert found.error == pytest.approx(relative_error(actual, expected))
    assert found.variation == pytest.approx(expected.var(0).sum())
    assert found.agreement == np.mean(expected.argmax(1) == actual.argmax(1)) and not found.complaint()
