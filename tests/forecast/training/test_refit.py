"""--refit: the saved model has learned from every row, and the figures say that they are from before."""

import json

import numpy as np
import pytest

import minqat as mq
from minqat.forecast.audit import simulation_of
from minqat.forecast.saved import Checkpoint
from minqat.forecast.training.trainer import Trainer
from tests.support.runs import outcome, stop
from tests.support.tables import flags, run_command

STEPS = np.arange(200)
TABLE = {"y": STEPS % 4 * 3.0 + np.random.default_rng(0).random(200), "kind": np.where(STEPS < 180, STEPS % 2, 2)}
OPTIONS = {"target": "y", "observed": "kind", "categorical": "kind", "lookback": 8, "horizon": 2, "hidden": 4}
OPTIONS |= {"heads": 1, "batch": 8, "steps": 10, "qat_steps": 2, "device": "numpy"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    mq.forecast.train(TABLE, out=(folder := tmp_path_factory.mktemp("refit")), refit=True, **OPTIONS)
    return folder


@pytest.fixture(scope="module")
def plain():
    return mq.forecast.train(TABLE, **OPTIONS)


def test_the_scores_are_those_of_a_run_with_no_refit_and_the_model_is_not(folder, plain):
    metrics, model = json.loads((folder / "metrics.json").read_text()), mq.load(folder / "model.safetensors", "numpy")
    assert (metrics["q_risk"], plain.metrics["refit"]) == (plain.metrics["q_risk"], None)
    steps = metrics["steps"] | {"float": round(metrics["steps"]["float"] * 200 / 140)}
    assert metrics["refit"] == {"steps": steps, "bytes": (folder / "model.safetensors").stat().st_size}
    assert steps["float"] > 0
    assert [len(each.encoding.variables[1].categories) for each in (plain.model, model)] == [2, 3]
    assert simulation_of(model, folder).model.embed["observed"].category.sizes == (3,)
    assert "These figures are from before the refit" in mq.forecast.write_report(folder).read_text("utf-8")


def test_evaluate_counts_the_windows_that_a_model_has_seen(folder, plain, caplog):
    longer = {name: np.concatenate([values, values[:20] + (name == "y")]) for name, values in TABLE.items()}
    seen = [
        mq.forecast.evaluate(model, table, device="numpy", **options)["seen_windows"]
        for model in (plain.model, folder)
        for table, options in ((TABLE, {}), (TABLE, {"since": 150}), (longer, {"since": 196}), (longer, {"since": 200}))
    ]
    assert seen == [0, 5, 0, 0, 20, 25, 2, 0]
    assert sum("flatter" in message for message in caplog.messages) == 4
    assert "The model has seen the rows of 2 of the 12 windows" in caplog.text


@pytest.mark.slow
def test_a_run_stopped_in_its_refit_ends_with_the_same_bits(folder, tmp_path):
    stop(TABLE, tmp_path, "float", 7, refit=True, **OPTIONS)
    assert stop(TABLE, tmp_path, "refit float", 6, resume=True)[-1] == ("refit float", 6)
    assert "average" in Checkpoint.load(tmp_path).states
    mq.forecast.train(TABLE, out=tmp_path, resume=True)
    assert outcome(tmp_path) == outcome(folder)


@pytest.mark.slow
def test_from_scores_the_model_from_before_the_refit_and_refits_only_if_asked(folder, plain, tmp_path, capsys):
    (tmp_path / "t.csv").write_text(
        "y,kind\n" + "".join(f"{y!r},{k}\n" for y, k in zip(TABLE["y"].tolist(), TABLE["kind"]))
    )
    assert mq.forecast.train(TABLE, from_run=folder, device="numpy").metrics["refit"] is None
    options = flags({"from": folder, "out": tmp_path / "run", "device": "numpy"})
    status, printed, _ = run_command(capsys, "train", tmp_path / "t.csv", *options, "--refit", "--no-report")
    assert (status, "These figures are from before the refit" in printed) == (0, True)
    assert (tmp_path / "run/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_refit_that_fails_leaves_the_scored_model(plain, tmp_path, monkeypatch):
    def poisoned(self, *arguments):
        return ((*x, y * (np.nan if self.chosen else 1), w) for *x, y, w in batches(self, *arguments))

    batches = Trainer.batches
    monkeypatch.setattr(Trainer, "batches", poisoned)
    with pytest.raises(mq.MinqatError, match="step 1 of refit float"):
        mq.forecast.train(TABLE, out=tmp_path, refit=True, **OPTIONS)
    plain.model.save(tmp_path / "plain.safetensors")
    assert (tmp_path / "last-good/model.safetensors").read_bytes() == (tmp_path / "plain.safetensors").read_bytes()
