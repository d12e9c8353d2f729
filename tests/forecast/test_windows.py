"""The split, the scaling, the windows and the scores: nothing may look ahead."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from minqat import MinqatError
from minqat.forecast.scaling import fit_encoding, warn_of_inputs
from minqat.forecast.scores import drift, score
from minqat.forecast.split import TEST, TRAINING, VALIDATION, TimeSplit
from minqat.forecast.windows import Windows
from minqat.integer.encoding import Encoding, Variable, calendar_values
from tests.support.tables import SHOP_COLUMNS, read, rows_of, shops


def windows_of(table, **columns):
    panel = read(table, **columns)
    encoding = fit_encoding(panel, 4, 2, (0.1, 0.5, 0.9), spans := TimeSplit().training(panel))
    warn_of_inputs(panel, encoding, spans)
    return Windows(panel, encoding, TimeSplit())


def test_rows_split_70_10_20_and_no_horizon_crosses_a_cut():
    windows = windows_of({"y": np.arange(100)})
    assert windows.origins(TRAINING, 1).tolist() == list(range(4, 69))
    assert windows.origins(VALIDATION, 1).tolist() == list(range(70, 79))
    assert windows.origins(TEST, 2).tolist() == list(range(80, 99, 2))


def test_series_stored_one_after_another_are_each_split_by_time():
    table = {"s": ["a"] * 100 + ["b"] * 50, "t": [*range(100), *range(50, 100)], "y": np.arange(150)}
    assert TimeSplit().edges(read(table, series="s", time="t")).tolist() == [[0, 70, 80, 100], [100, 120, 130, 150]]
    assert TimeSplit().edges(read(table, series="s")).tolist() == [[0, 70, 80, 100], [100, 135, 140, 150]]


def test_rows_outside_the_measured_targets_do_not_move_the_split():
    assert TimeSplit().edges(read({"y": [np.nan] * 5 + [1] * 100 + [np.nan] * 9})).tolist() == [[5, 75, 85, 105]]


def test_scaling_and_categories_come_from_training_rows_only(caplog):
    table = shops(100)
    later = table["day"] >= table["day"][70]
    changed = table | {name: np.where(later, 1e6, table[name]) for name in ("price", "heat", "sales")}
    changed["offer"] = np.where(later, "new", table["offer"])
    encoding = windows_of(changed, **SHOP_COLUMNS).encoding
    assert "'offer' has 60 values in categories that training never saw: 'new'. They count as 'no'" in caplog.text
    assert encoding == windows_of(table, **SHOP_COLUMNS).encoding
    heat = next(variable for variable in encoding.variables if variable.name == "heat")
    assert_allclose([heat.mean, heat.deviation], [table["heat"][~later].mean(), table["heat"][~later].std()])


def test_a_window_reads_nothing_observed_from_its_origin_on():
    table = shops()
    table["sales"][52:55] = table["heat"][52:55] = np.nan  # a fill from the future would show here
    future = table["day"] >= table["day"][55]
    changed = table | {name: np.where(future, -7, table[name]) for name in ("sales", "heat")}
    first, second = (windows_of(each, **SHOP_COLUMNS) for each in (table, changed))
    np.testing.assert_equal(tuple(first.cut(np.array([55]))), tuple(second.cut(np.array([55]))))
    assert first.cut(np.array([56])).level != second.cut(np.array([56])).level


def test_missing_values_are_filled_from_the_past_of_their_own_series(caplog):
    x = np.tile(np.arange(20.0), 2)
    x[[2, 3, 20, 21]] = np.nan
    windows = windows_of({"s": np.repeat(["a", "b"], 20), "y": np.arange(40), "x": x}, series="s", observed="x")
    variable = windows.encoding.variables[1]
    values = windows.cut(np.array([4, 24])).inputs[0][..., 1] * variable.deviation + variable.mean
    assert_allclose(values, [[0, 1, 1, 1], [variable.mean, variable.mean, 2, 3]], atol=1e-5)
    assert caplog.messages == ["Column 'x' has 4 missing values. They are filled from the past."]


def test_a_filled_target_is_never_trained_on_or_scored(caplog):
    t = np.delete(np.arange(100), 11)
    windows = windows_of({"t": t, "y": np.where(t == 10, np.nan, t)}, time="t")
    assert "1 time step " in caplog.text
    assert "'y' has 1 missing value." in caplog.text
    assert 10 not in windows.origins(TRAINING, 1)
    origins = np.array([9, 11])
    assert_array_equal(windows.training_batch(origins)[-1], [[2, 0], [0, 2]])
    assert_array_equal(windows.actual(origins), [[9, np.nan], [np.nan, 12]])
    assert windows.cut(np.array([12])).level.item() == np.mean([8, 9, 9, 9])


def test_a_flat_lookback_is_trained_on_unless_the_run_is_of_the_first_release():
    windows = windows_of({"y": [0, 0, 0, 0, 0.1, 0.1, 0.1, 0.1, *range(20)]})
    assert_array_equal(windows.training_batch(np.array([4, 8, 12]))[-1], 1)
    windows.encoding = dataclasses.replace(windows.encoding, flat=None)
    *_, targets, weights = windows.training_batch(np.array([4, 8, 12]))
    assert_array_equal(weights > 0, [[0, 0], [0, 0], [1, 1]])
    assert not targets[:2].any()


def test_static_values(caplog):
    table = shops(names=("a", "b", "c"))
    table["area"][1:60] = table["area"][120:] = np.nan
    windows = windows_of(table, **SHOP_COLUMNS)
    area = windows.encoding.variables[1]
    assert_allclose(
        windows.cut(np.array([9, 69, 129])).inputs[0][:, 0] * area.deviation + area.mean, [10, 11, area.mean]
    )
    assert "'area' is empty in 1 series" in caplog.text
    table["area"][70] = 3
    with pytest.raises(MinqatError, match="'area' changes within series 'b'"):
        windows_of(table, **SHOP_COLUMNS)


def test_an_input_with_no_training_values_is_refused():
    with pytest.raises(MinqatError, match="'x' has no values in the training rows"):
        windows_of({"y": np.arange(10), "x": [np.nan] * 7 + [1] * 3}, observed="x")


def test_known_inputs_that_reproduce_the_target_get_a_warning(caplog):
    casual, registered, other = np.random.default_rng(0).integers(0, 99, (3, 100))
    table = {"casual": casual, "registered": registered, "other": other, "y": casual + registered}
    windows_of(table, known="casual,other", observed="registered")
    assert not caplog.messages
    windows_of(table, known="casual,other,registered")
    assert "reproduce the target: 'casual', 'registered'." in caplog.text


def test_the_naive_forecast_repeats_the_last_season():
    panel = read(rows_of(shops(), slice(60)), "sales", time="day")
    windows = Windows(panel, fit_encoding(panel, 10, 9, (0.5,), TimeSplit().training(panel)), TimeSplit())
    assert_array_equal(windows.naive_forecast(np.array([20]))[0, :, 0], panel.target[[*range(13, 20), 13, 14]])


def test_calendar_values():
    moments = np.array(["2024-01-01T00:59", "1969-12-28T23:00"], "datetime64[s]")  # a Monday and a Sunday
    values = [calendar_values(f"calendar.{name}", moments).tolist() for name in ("hour", "weekday", "month")]
    assert values == [[0, 23], [0, 6], [0, 11]]


def test_a_window_is_scaled_by_itself_and_its_quantiles_are_sorted():
    encoding = Encoding((Variable("y", "observed"),), 2, 1, (0.1, 0.5, 0.9))
    scaled, level, spread = encoding.scale_windows(np.array([[1.0, 5], [1e9, 5e9], [0, 0], [4, 4]]))
    assert_array_equal(scaled, [[-1, 1], [-1, 1], [0, 0], [0, 0]])
    crossing = np.tile(np.float32([1, -1, 0]), (4, 1, 1))
    expected = [[1, 3, 5], [1e9, 3e9, 5e9], [0, 0, 0], [4 - 4e-6, 4, 4 + 4e-6]]
    assert_allclose(encoding.restore(crossing, level, spread)[:, 0], expected, rtol=1e-12)


def test_scores_by_hand():
    forecast, actual = np.array([[[8, 9, 12], [0, 0, 0], [-9, -7, -6]]], float), np.array([[10, np.nan, -10]])
    figures = score({"model": forecast}, actual, (0.1, 0.5, 0.9))
    pinball = {"0.1": 0.1 * 2 + 0.9 * 1, "0.5": 0.5 * 1 + 0.5 * 3, "0.9": 0.1 * 2 + 0.1 * 4}
    assert figures["q_risk"]["model"] == pytest.approx({level: 2 * loss / 20 for level, loss in pinball.items()})
    assert (figures["mae"], figures["coverage"]) == ({"model": 2}, {"model": 0.5})
    assert drift(np.array([3.0, -5]), np.array([4.0, -4])) == 0.25
