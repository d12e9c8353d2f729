"""Bands that cover what they promise, and live in the model's weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minqat as mq
from minqat.forecast.bands import fit_stretch, stretched

LEVELS, NORMAL = (0.1, 0.25, 0.5, 0.9), np.array([-1.2816, -0.6745, 0, 1.2816])
ACTUAL = np.random.default_rng(0).normal(size=(4000, 5))


def factors(width, samples=1e6, actual=ACTUAL, floor=-np.inf):
    return fit_stretch(np.broadcast_to(width * NORMAL, (*actual.shape, 4)), actual, LEVELS, samples, floor)


@pytest.mark.parametrize("width", [0.5, 1, 1.6])
def test_a_band_and_a_lone_quantile_are_each_stretched_to_the_truth(width):
    assert_allclose(factors(width), [1 / width, 1 / width, 1, 1 / width], 0.03)


def test_a_few_rows_widen_a_band_and_hardly_narrow_it():
    assert factors(1, samples=10)[0] == pytest.approx(1.555 / 1.2816, 0.03)  # for 88%, not 80%
    assert factors(2, samples=10)[0] == pytest.approx(105 / 110, 0.01)
    assert (factors(100)[0], factors(0.01)[0]) == pytest.approx((0.5, 3), 0.01)


def test_steps_that_were_not_measured_do_not_count_and_zeros_at_the_floor_are_covered():
    assert_array_equal(
        factors(0.5, actual=np.where(np.arange(5) < 2, np.nan, ACTUAL)), factors(0.5, actual=ACTUAL[:, 2:])
    )
    assert factors(1, actual=np.maximum(ACTUAL, 0), floor=0)[0] == pytest.approx(0.8416 / 1.2816, 0.03)


@pytest.mark.parametrize(
    "levels, centre", [((0.1, 0.5, 0.9), [0, 1, 0]), ((0.2, 0.8), [0.5, 0.5]), ((0.7, 0.9), [1, 0])]
)
def test_stretching_the_head_stretches_a_copys_forecast(levels, centre):
    model = mq.forecast.TFT(8, 3, hidden=4, heads=1, quantiles=len(levels), seasons=[4]).to("numpy").eval()
    x, by = ACTUAL[:8].T[..., None].astype(np.float32), np.linspace(0.7, 2, len(levels))
    before = model(x).numpy()
    middle = (before @ centre)[..., None]
    assert_allclose(
        stretched(model, np.append(by, 4), levels)(x).numpy(), middle + by * (before - middle) + 4, atol=1e-5
    )
    assert_array_equal(model(x).numpy(), before)


def test_the_saved_integer_model_covers_the_test_rows_though_it_has_hardly_trained():
    steps, rng = np.arange(6000), np.random.default_rng(0)
    y = np.sin(steps * np.pi / 2) * 9 + rng.standard_t(3, 6000)
    sizes = {"lookback": 8, "horizon": 2, "hidden": 4, "heads": 1, "steps": 1, "qat_steps": 0, "device": "numpy"}
    run = mq.forecast.train({"y": y}, "y", quantiles="0.3,0.5,0.7", **sizes)  # it starts with a band of about 55%
    assert run.metrics["coverage"] == pytest.approx({"float": 0.42, "ptq": 0.42, "qat": 0.42}, abs=0.05)
    assert mq.forecast.evaluate(run.model, {"y": y})["coverage"]["model"] == run.metrics["coverage"]["qat"]


@pytest.mark.parametrize("levels", [(0.9,), (0.5, 0.9, 0.95), (0.05, 0.2)])
def test_any_set_of_quantiles_is_true(levels):
    y = np.sin(np.arange(6000) * np.pi / 2) * 9 + np.random.default_rng(0).normal(size=6000)
    sizes = {"lookback": 8, "horizon": 2, "hidden": 4, "heads": 1, "steps": 1, "qat_steps": 0, "device": "numpy"}
    model = mq.forecast.train({"y": y}, "y", quantiles=levels, **sizes).model
    windows = np.lib.stride_tricks.sliding_window_view(y[4800:], 10)
    below = (windows[:, 8:, None] <= model.forecast({"y": windows[:, :8]})).mean((0, 1))
    assert_allclose(below, levels, atol=0.04)


def test_hours_that_are_surely_zero_do_not_narrow_the_band_of_the_others():
    is_open = np.arange(5) < 2
    forecast = np.where(is_open[:, None], 50 + NORMAL, NORMAL / 1000) * np.ones((4000, 1, 1))
    assert fit_stretch(forecast, (50 + ACTUAL) * is_open, LEVELS, 1e6, 0)[0] == pytest.approx(1, 0.03)
