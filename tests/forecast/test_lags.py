"""Seasons, the default lookback, the lags in the graph, and the course of training."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minqat as mq
from minqat.forecast.lags import Lags
from minqat.forecast.seasons import default_lookback, find_seasons, measured_seasons
from minqat.forecast.settings import Settings
from minqat.forecast.split import TimeSplit
from minqat.forecast.training.course import Course, averaged
from tests.support.tables import read


def dated(step, rows):
    return read(
        {"t": pd.date_range("2001-01-01", periods=rows, freq=step).to_numpy(), "y": np.arange(rows) % 5.0}, time="t"
    )


@pytest.mark.parametrize(
    "step, rows, horizon, lookback, seasons",
    [
        ("h", 2000, 24, 168, (24, 168)),
        ("h", 2000, 100, 216, (24, 168)),
        ("h", 300, 24, 72, (24,)),
        ("15min", 5000, 8, 192, (96,)),
        ("D", 900, 7, 56, (7,)),
        ("B", 900, 5, 40, (5,)),
        ("W", 500, 8, 104, (52,)),
        ("MS", 400, 12, 36, (12,)),
        ("MS", 60, 12, 12, (12,)),
        ("QS", 80, 4, 24, (4,)),
        ("min", 3000, 10, 168, (5,)),  # a day is too long, so the rows decide
    ],
)
def test_the_lookback_and_the_seasons_follow_from_the_step(step, rows, horizon, lookback, seasons):
    panel = dated(step, rows)
    assert default_lookback(panel, horizon) == lookback
    assert find_seasons(panel, lookback, TimeSplit(False, horizon)) == seasons


STEPS = np.arange(3000)
SHAPES = {
    "a wave on a trend": (np.sin(STEPS * 2 * np.pi / 24) + STEPS / 50, (24,)),
    "days with weekends": (np.sin(STEPS * np.pi / 24) ** 2 * np.where(STEPS // 24 % 7 < 5, 4, 1), (24, 168)),
    "a spike every ninth": ((STEPS % 9 == 0) * 5.0, (9,)),
    "odd and even": (STEPS % 2 * 3.0, (2,)),
    "noise": (STEPS * 0.0, (1,)),
    "a walk": (np.random.default_rng(1).normal(size=3000).cumsum(), (1,)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_seasons_are_found_in_rows_that_have_no_time(shape, seed):
    rng, (values, seasons) = np.random.default_rng(seed), SHAPES[shape]
    values = np.where(rng.random(3000) < 0.05, np.nan, 1e6 + values + rng.normal(0, 0.2, 3000))
    assert measured_seasons([values], 168) == seasons


@pytest.mark.parametrize("values", [[], [1.0], [2.0] * 50, np.arange(50) / 3, [np.nan] * 9, [1, np.nan, np.nan, 3]])
def test_rows_with_nothing_to_show_have_no_season(values):
    assert measured_seasons([np.array(values, float)], 20) == (1,)


def test_the_test_rows_do_not_choose_the_season():
    values = np.where(STEPS < 2100, STEPS % 5, STEPS % 7 * 100.0)
    assert find_seasons(read({"y": values}), 30, TimeSplit()) == (5,)


def test_each_lag_and_term_is_what_its_name_says():
    y = np.array([3.0, 1, 4, 1, 5, 9, 2, 7], np.float32)
    lags = Lags(8, 5, (8, 3))
    changes, future, terms = (x.numpy()[0] for x in lags(mq.Tensor(y[None, :, None], device="numpy")))
    assert (lags.change_names, lags.lag_names) == (("change over 3",), ("lag 3", "lag 8", "mean season"))
    assert_array_equal(changes[:, 0], [0, 0, 0, -2, 4, 5, 1, 2])
    assert_array_equal(future.T, [[9, 2, 7, 9, 2], [3, 1, 4, 1, 5], [6.5, 1.5, 6, 6.5, 1.5]])
    assert_allclose(terms[1], [1 - 2, 1.5 - 2, 7 - 2, 2, 6, 2, 1.5, 2, 8 / 3, 8 / 3], 1e-6)


@pytest.mark.parametrize("lookback, seasons", [(1, [1]), (2, [1]), (4, [4]), (5, [4]), (9, [2, 4]), (9, [1, 9])])
def test_an_untrained_model_repeats_a_steady_season_in_float_and_in_integers(lookback, seasons):
    model = mq.forecast.TFT(lookback, 6, hidden=4, heads=1, seasons=seasons).to("numpy").eval()
    model.head.weight.assign(0)
    cycle = np.random.default_rng(0).normal(size=(3, seasons[0])).astype(np.float32)
    whole = np.tile(cycle - cycle.mean(1, keepdims=True), 20)[:, : lookback + 6, None]
    prepared = mq.prepare(model, model.example(), Settings(lookback, 6, seasons=seasons).recipe())
    mq.calibrate(prepared, [whole[:, :lookback]])
    assert_allclose(model(whole[:, :lookback]).numpy()[..., 1], whole[:, lookback:, 0], atol=1e-5)
    assert_allclose(mq.convert(prepared)(whole[:, :lookback])[..., 1], whole[:, lookback:, 0], atol=5e-3)


def test_lags_change_no_input_and_the_public_class_has_none_unless_asked():
    plain, lagged = mq.forecast.TFT(8, 2, known_reals=1), mq.forecast.TFT(8, 2, known_reals=1, seasons=[4])
    assert (plain.lags, plain.head.weight.shape, plain.input_shapes) == (None, (3, 32), lagged.input_shapes)


@pytest.mark.parametrize("seasons, message", [("9", "from 1 to the lookback"), ("0", "whole"), ("2.5", "whole")])
def test_a_season_that_cannot_be_is_refused(seasons, message):
    with pytest.raises(mq.MinqatError, match=message):
        mq.forecast.train({"y": np.arange(99.0) % 4}, "y", lookback=8, horizon=2, seasons=seasons)


@pytest.mark.parametrize("best, stop", [(0, 115), (55, 160), (455, 905), (1280, 2000)])
def test_validation_decides_when_training_ends(best, stop):
    course = Course.open_ended(0.01, batches=10)
    assert best in course.checks
    assert next(done for done in range(best, 9999) if course.is_over(done, best)) == stop


def test_the_untrained_model_is_kept_only_if_it_wins_clearly():
    open_ended, fixed = Course.open_ended(0.01, 1), Course.fixed(0.01, 50)
    assert [open_ended.is_best(risk, 0, 1) for risk in (1.04, 1.06, np.nan)] == [True, False, False]
    assert not open_ended.is_best(1.01, 40, 1) and not fixed.is_best(1.01, 0, 1)


def test_a_large_table_gets_more_steps_and_a_small_one_more_decay():
    assert [Course.open_ended(0.01, batches).last for batches in (1, 5000, 10**6)] == [2000, 5000, 10_000]
    assert [Course.fixed(0.005, 9).regularised(n, 9).weight_decay for n in (1, 600, 60_000)] == [10, 1, 0.01]


def test_the_decay_fades_if_enough_validation_rows_let_training_go_on():
    trusted, doubted = (Course.open_ended(0.005, 1).regularised(100, rows) for rows in (100, 99))
    assert [trusted.decay_at(step, {}) for step in (1, 250, 500, 2000)] == [6, 1, 0.25, 0.1]
    assert doubted.decay_at(2000, {0: 1, 40: 0.1}) == 6 and doubted.replayed(500, 2).decay_at(1000, {}) == 3


def test_with_few_validation_rows_the_decay_fades_after_a_gain_that_luck_does_not_explain():
    course = Course.open_ended(0.005, 1).regularised(100, 50).heeding_clear_gains(50, 4)  # a gain of a fifth
    validation = {0: 2.0, 40: 1.61, 80: np.nan, 499: 1.59, 640: 1.9}
    assert [course.decay_at(step, validation) for step in (499, 500, 2000)] == [6, 0.25, 0.1]
    assert [course.replayed(640, 2).decay_at(step, validation) for step in (998, 1000)] == [3, 0.25]


def test_a_refit_stops_at_the_same_place_in_its_schedule():
    course = Course.open_ended(0.01, 10).replayed(200, 1.5)
    assert (course.steps, course.last, course.checks, course.is_over(299, 0)) == (3000, 300, frozenset(), False)


def test_the_average_soon_forgets_the_first_weights_and_then_moves_slowly():
    layer = mq.nn.Linear(1, 1, bias=False)
    layer.weight.assign(1)
    moved = [averaged({"weight": np.zeros((1, 1))}, layer, done)["weight"].item() for done in (5, 30, 5000)]
    assert moved == pytest.approx([1, 0.5, 0.05])
