"""No silent ceiling or floor, and series that are new or short."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minqat as mq
from minqat.forecast import predict, train
from minqat.forecast.saved import TrainingState
from minqat.forecast.scaling import fit_encoding
from minqat.integer.encoding import FlatSpread
from minqat.io.safetensors import load_tensors
from tests.support.exporting import assert_selftest_passes
from tests.support.tables import read

WEEK = np.array([5.0, 7, 6, 9, 14, 20, 3])
DAYS = pd.date_range("2024-01-01", periods=140).to_numpy()
QUANTILES = ["q0.1", "q0.5", "q0.9"]
SIZES = {"lookback": 28, "horizon": 7, "hidden": 4, "heads": 1, "batch": 8, "steps": 2, "qat_steps": 0}


def shop(name, size=1.0, days=slice(None)):
    sales = size * (np.tile(WEEK, 20) + np.random.default_rng(0).normal(0, 0.05, 140))
    return pd.DataFrame({"shop": name, "day": DAYS, "sales": sales, "fee": 1e9 / 3})[days]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("run"), pd.concat([shop("a"), shop("b", 10), shop("c", 100)])
    train(table, "sales", time="day", series="shop", observed="fee", out=folder, device="numpy", **SIZES)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return mq.load(folder / "model.safetensors", "numpy")


def forecast(model, sales, fee=1e9 / 3):
    return model.forecast({"sales": sales, "fee": np.full(28, fee)}, DAYS[:35])


@pytest.mark.parametrize("change", ["a lone peak", "a shift of level", "none"])
def test_integers_follow_float_far_beyond_what_training_saw(folder, model, change, caplog):
    sales = (
        np.tile(WEEK, 4)
        + {"a lone peak": np.arange(28) == 27, "a shift of level": np.arange(28) > 23}.get(change, 0) * 900
    )
    state = TrainingState.load(folder)
    inputs, level, spread = state.encoding.encode({"sales": sales, "fee": np.full(28, 1e9 / 3)}, DAYS[:35])
    unrounded = state.prepared_model().model.to("numpy")
    in_float = state.encoding.restore(unrounded(*inputs).numpy(), level, spread)[0]
    assert_allclose(forecast(model, sales), in_float, atol=0.02 * spread.item())
    assert not caplog.messages


def test_a_forecast_that_does_saturate_says_so(folder, caplog):
    state = TrainingState.load(folder)
    prepared = state.prepared_model().to("numpy")
    head = prepared.model.head
    raised = np.zeros(head.shape)
    raised[0] = 25  # each quantile's constant
    head.bias.assign(head.bias.numpy() + raised.ravel())
    bare = mq.convert(prepared)
    forecast(mq.IntegerModel(bare.network, {"encoding": dataclasses.asdict(state.encoding)}, "numpy"), np.tile(WEEK, 4))
    assert re.fullmatch(r"In 1 window of 'sales', the forecast saturates. .* to \+\d\d\.\d dev.*", caplog.messages[0])


@pytest.mark.parametrize("level", [1e6, 1e9, 1e11])
def test_a_large_level_only_shifts_the_forecast(model, level):
    assert_allclose(forecast(model, np.tile(WEEK, 4) + level) - level, forecast(model, np.tile(WEEK, 4)), atol=0.02)


def test_no_forecast_is_negative_and_a_negative_lookback_is_named(model, caplog):
    fading = np.r_[np.tile(WEEK - 3, 3), np.zeros(7)]  # the last week's fall takes the weakest day below 0
    about = model.about | {"encoding": model.about["encoding"] | {"non_negative": False}}
    unraised = forecast(mq.IntegerModel(model.network, about, "numpy"), fading)
    assert unraised.min() < -0.5
    assert_array_equal(forecast(model, fading), np.maximum(unraised, 0))
    assert not caplog.messages
    assert forecast(model, np.tile(WEEK, 4) - 8).min() == 0
    assert "the lookback goes below 0" in caplog.text


def test_train_says_when_only_later_rows_are_negative_or_a_gap_leaves_none_to_validate(caplog):
    falling = np.where((np.arange(300) < 205) | (np.arange(300) > 245), np.linspace(100, -20, 300), np.nan)
    with pytest.raises(mq.MinqatError, match="missing in all 30 validation rows"):
        train({"y": falling}, "y", **SIZES)
    assert "'y' goes below 0 only after the training rows" in caplog.text


def test_a_flag_allows_negative_forecasts_without_training_again(folder):
    run = train(shop("a"), from_run=folder, allow_negative=True, device="numpy")
    assert forecast(run.model, np.tile(WEEK, 4) - 8)[-1, 1] == pytest.approx(-5, abs=0.3)


def test_an_input_that_was_constant_changes_nothing_and_is_named_when_it_moves(model, caplog):
    usual = forecast(model, np.tile(WEEK, 4))
    assert not caplog.messages
    assert_array_equal(forecast(model, np.tile(WEEK, 4), fee=5), usual)
    assert caplog.messages == ["Column 'fee' was constant in training, so the forecast ignores it."]


@pytest.mark.parametrize(
    "values, expected",
    [
        (np.tile([0.0] * 6 + [40, 50], 9), FlatSpread(50)),  # how far it moves after a flat lookback
        (np.full(30, 7.0), FlatSpread(0)),
        (np.r_[np.tile([1.0, 5], 30), [3] * 9], FlatSpread(2)),  # one that never moved again tells nothing
        (np.tile([1.0, 5], 30), FlatSpread(2)),  # with no flat lookback, the usual spread
    ],
)
def test_a_flat_lookback_gets_its_spread_from_training(values, expected):
    assert fit_encoding(read({"y": values}), 4, 3, (0.5,), np.array([[0, len(values)]])).flat == expected


def test_among_series_of_many_sizes_that_spread_is_a_share_of_the_level(model, caplog):
    flat = model.encoding.flat
    assert flat.relative == pytest.approx(WEEK.std() / WEEK.mean(), 0.01)
    spreads = model.encoding.scale_windows(np.repeat([[0.0], [0.1], [1000]], 28, 1))[2]
    assert_allclose(spreads[:, 0], [flat.absolute, 0.1 * flat.relative, 1000 * flat.relative])


@pytest.mark.parametrize("refit", [False, True])
@pytest.mark.slow
def test_sales_rise_again_from_zero_when_a_known_input_says_so(refit):
    is_open = np.arange(403) % 20 >= 10
    sales = np.where(np.arange(403) < 390, is_open * np.random.default_rng(0).normal(100, 3, 403), np.nan)
    table, sizes = {"open": is_open[:393] * 1, "sales": sales[:393]}, SIZES | {"lookback": 6, "horizon": 3}
    sizes |= {"hidden": 8, "batch": 32, "steps": None}
    run = train(table, "sales", known="open", **sizes, seasons=1, refit=refit, threads=1)
    assert_allclose(predict(run.model, table)["q0.5"], 100, 0.25)


def test_the_model_is_of_version_2_and_its_exports_agree_with_it(folder, model, tmp_path):
    assert load_tensors(folder / "model.safetensors")[1]["version"] == 2
    assert_selftest_passes(model, tmp_path)


def test_new_short_and_empty_series_get_forecasts_that_are_marked(model, caplog):
    parts = [shop("a"), shop("b", 10, slice(-17, None)), shop("d", 2), shop("e", 3, slice(-1, None))]
    result = pd.DataFrame(predict(model, pd.concat([*parts, shop("aa", np.nan, slice(-2, None))])))
    assert list(result) == ["shop", "time", "step", *QUANTILES, "note"]
    notes = {"a": "", "aa": "no history", "b": "short", "d": "new", "e": "new and short"}
    assert result[["shop", "note"]][::7].to_numpy().tolist() == [list(each) for each in notes.items()]
    assert_array_equal(result["time"], np.tile(DAYS[-7:] + np.timedelta64(7, "D"), 5))
    medians = dict(zip(notes, result["q0.5"].to_numpy().reshape(5, 7)))
    assert_allclose([medians[name] for name in "abd"], np.outer([1, 10, 2], WEEK), 0.1)
    assert_allclose(medians["e"], 9, 0.1)
    assert_allclose(medians["aa"], np.median([medians[name] for name in "abde"], 0))
    assert [message.split(",")[0] for message in caplog.messages if "marked" in message] == [
        "2 series are marked 'new'",
        "2 series are marked 'short'",
        "1 series is marked 'no history'",
    ]
    assert "note" not in predict(model, shop("a"))


@pytest.mark.parametrize("key", ["seen", "seasons", "input_ranges"])
@pytest.mark.parametrize("value", [5, "text", {"series": "AAAA"}, [[0]]])
def test_a_damaged_description_is_refused(model, key, value):
    with pytest.raises(mq.MinqatError, match="The model's"):
        predict(mq.IntegerModel(model.network, model.about | {key: value}, "numpy"), shop("a"))
