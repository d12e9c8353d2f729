"""The naive forecast is the best one on validation, and a model that loses to it says so first."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import minqat as mq
from minqat.forecast import evaluate, train
from minqat.forecast.naive import best_season, describe_naive
from minqat.forecast.saved import TrainingState
from minqat.forecast.scaling import fit_encoding
from minqat.forecast.split import VALIDATION, TimeSplit
from minqat.forecast.summary import defeat
from minqat.forecast.windows import Windows
from tests.support.tables import TINY, flags, read, run_command

HOURS = np.datetime64("2024-01-01T00") + np.arange(1000)


def repeating(season, length=1000):
    return np.resize(np.random.default_rng(0).integers(1, 99, season), length).astype(float)


def windows_of(table, **columns):
    panel = read(table, **columns)
    return Windows(panel, fit_encoding(panel, 30, 4, (0.5,), TimeSplit().training(panel)), TimeSplit())


@pytest.mark.parametrize(
    ("values", "time", "season"),
    [
        (repeating(24), "t", 24),  # a week is as good, and longer
        (repeating(168), "t", 168),  # beyond the lookback
        (np.arange(1000.0), "t", 1),
        (repeating(13), None, 13),
    ],
)
def test_the_best_season_on_validation_is_chosen(values, time, season):
    windows = windows_of({"t": HOURS, "y": values}, time=time)
    assert best_season(windows, windows.origins(VALIDATION, 1)) == season


def test_a_series_shorter_than_the_season_borrows_nothing_from_its_neighbour():
    table = {"s": np.repeat(["a", "b"], [300, 50]), "t": np.r_[HOURS[:300], HOURS[250:300]], "y": np.arange(350.0)}
    windows, origins = windows_of(table, time="t", series="s"), np.array([168, 340])
    assert_array_equal(windows.naive_forecast(origins, 168)[..., 0], [[0, 1, 2, 3], [316, 317, 318, 319]])
    described = describe_naive(windows, origins, 168)
    assert (described["short_windows"], described["short_season"]) == (1, 24)


def test_test_rows_do_not_choose_and_evaluate_keeps_the_choice(tmp_path):
    table = {"t": HOURS, "y": np.r_[repeating(168, 800), repeating(24, 200)]}
    metrics = train(table, "y", time="t", out=tmp_path, **TINY).metrics
    errors = np.abs(table["y"][800:998] - table["y"][800 - 168 : 998 - 168])
    assert (metrics["naive"]["season"], metrics["mase_season"]) == (168, 24)
    assert metrics["mae"]["naive"] == pytest.approx(errors.mean())
    scores = evaluate(tmp_path, table | {"y": np.arange(1000.0)}, device="numpy")
    assert (scores["naive"]["season"], scores["naive"]["chosen_on_validation"]) == (168, True)
    assert (scores["mae"]["naive"], scores["mase"]["naive"]) == (168, 168 / 24)

    model = mq.load(tmp_path / "model.safetensors", "numpy")
    for damaged in (0, -7, "week"):
        with pytest.raises(mq.MinqatError, match="naive_season must be a whole number"):
            evaluate(type(model)(model.network, model.about | {"naive_season": damaged}, "numpy"), table)


@pytest.mark.slow
def test_losing_is_the_first_thing_said(tmp_path, capsys):
    pd.DataFrame({"y": repeating(5, 100)}).to_csv(data := tmp_path / "table.csv")
    arguments = "train", data, "--target=y", *flags(TINY), "--no-report", "--out"
    out = run_command(capsys, *arguments, tmp_path / "run").out
    assert out.startswith("The model loses to the naive forecast. Its P50 q-risk is ")
    assert "repeating the last 5 steps gives 0.000." in out.splitlines()[0]
    assert "Naive repeats the last 5 steps, which did best on the validation rows." in out
    assert run_command(capsys, "evaluate", tmp_path / "run", data, "--device=numpy").out.startswith("The model loses")
    page = mq.forecast.write_report(tmp_path / "run").read_text("utf-8")
    assert page.split("</h1>\n")[1].startswith(f'<p class="defeat">{out.splitlines()[0]}</p>')
    _, out, err = run_command(capsys, *arguments, tmp_path / "json", "--json")
    assert next(iter(json.loads(out).items())) == ("loses_to_naive", True)
    assert "Warning: The model loses" in err


def test_only_the_widths_that_lose_are_named():
    def width(bits, risk):
        return {"bits": bits, "q_risk": {"naive": {"0.5": 0.2, "0.9": 0.01}, "qat": {"0.5": risk, "0.9": 0.1}}}

    winning, tied, losing = width("w8a8", 0.1), width("w4a8", 0.2), width("w2a8", 0.3)
    assert defeat(winning) is defeat(tied) is None
    assert "q-risk is 0.3000 at w2a8, and" in defeat(winning | {"widths": dict(enumerate([winning, tied, losing]))})


def test_the_log_shows_each_validation_and_the_best_so_far(tmp_path):
    lines = {}

    def record(phase, done, steps, status):
        lines[phase, done] = status

    train({"y": repeating(5, 100)}, "y", out=tmp_path, progress=record, **TINY | {"steps": 6, "lr": 1.0})
    risks = list(TrainingState.load(tmp_path).history["float"].validation.values())
    assert risks != sorted(risks, reverse=True)
    for done in range(1, 7):
        assert lines["float", done].endswith(f"validation {risks[done]:.4f}, best {min(risks[: done + 1]):.4f}")
