"""The smoother that a model with one season starts from."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minqat as mq
from minqat.forecast.lags import Smoothing
from minqat.forecast.smoothing import Process, fit_smoother

STEPS = np.arange(600)


def forecasts(smoother, values, origins):
    span = smoother.weights.shape[1] + 1
    windows = values[origins[:, None] + np.arange(-span, 0)]
    return windows[:, -1:] + np.diff(windows) @ smoother.weights.T, np.abs(np.diff(windows)).mean(1, keepdims=True)


def test_the_changes_of_noise_on_a_walk_have_the_textbook_covariance():
    process = Process(swing=0, walk=0.5, slope=0)
    assert_allclose(process.change_covariance(1, 3), [[2.5, -1, 0], [-1, 2.5, -1], [0, -1, 2.5]], atol=1e-12)


# Each with the least mean error that any forecast can have, over six steps.
KINDS = {
    "a walk": (lambda noise: noise.cumsum(), np.sqrt(np.arange(1, 7)).mean()),
    "noise on a level": (lambda noise: 1e9 + noise, 1),
    "noise on a slope": (lambda noise: STEPS + noise, 1),
    "noise on a wave": (lambda noise: 5 * np.sin(STEPS * np.pi / 6) + noise, 1),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_it_comes_near_the_best_possible_forecast_and_its_band_holds(kind, seed):
    make, deviation = KINDS[kind]
    values, origins = make(np.random.default_rng(seed).normal(size=600)), np.arange(200, 594)
    smoother = fit_smoother([values[:200]], 12, 48, 6)
    forecast, unit = forecasts(smoother, values, origins)
    errors = np.abs(forecast - values[origins[:, None] + np.arange(6)])
    assert errors.mean() < 1.2 * deviation * np.sqrt(2 / np.pi)
    assert 0.7 < np.mean(errors < unit * smoother.spread) < 0.9


@pytest.mark.parametrize("series", [[[3.0] * 50], [[1.0, 2.0]], [[], [1.0]], [[0.0] * 49 + [1.0]]])
def test_rows_that_show_nothing_give_the_last_season_again(series):
    smoother = fit_smoother([np.array(each) for each in series], 3, 5, 4)
    assert_allclose(forecasts(smoother, np.array([9.0, 1, 4, 2, 7]), np.array([5]))[0], [[4, 2, 7, 4]])


def test_the_graph_forecasts_as_the_smoother_does_from_the_end_of_a_longer_window():
    values = np.random.default_rng(0).normal(size=99).cumsum()
    smoother, module = fit_smoother([values], 4, 8, 3), Smoothing(4, 8, 3).to("numpy")
    module.assign(smoother)
    forecast, unit = forecasts(smoother, values, np.array([99]))
    found = [each.numpy()[..., 0] for each in module(values[None, -11:, None])]
    assert_allclose(found, [forecast, unit * smoother.spread], 1e-5)


def test_a_short_table_that_rises_steadily_is_carried_on_by_the_saved_model():
    values = 100 + 2.0 * np.arange(66) + np.random.default_rng(0).normal(0, 0.1, 66)
    run = mq.forecast.train({"y": values[:60]}, "y", horizon=6, hidden=4, heads=1, steps=5, qat_steps=0, bits="w2a8")
    assert_allclose(run.model.forecast({"y": values[60 - run.metrics["lookback"] : 60]})[:, 1], values[60:], atol=0.6)
