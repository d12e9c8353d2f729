"""The flags of `minqat train` that say how a float model is calibrated and fine-tuned."""

import numpy as np
import pytest
from typer.testing import CliRunner

import minqat as mq
from minqat.cli import app
from minqat.forecast.saved import TrainingState
from minqat.forecast.settings import Settings
from minqat.forecast.summary import run_notes
from tests.support.runs import TINY, write_table


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    mq.forecast.train(write_table(folder / "load.csv"), out=folder, **TINY, bits="w4a8")
    return folder


def fine_tuned(source, out, *flags):
    result = CliRunner().invoke(app, ["train", f"--from={source}", f"--out={out}", "--device=numpy", *flags])
    assert result.exit_code == 0, result.output
    return TrainingState.load(out)


@pytest.mark.parametrize("flag", ["--observer=mean_std", "--no-learned", "--distillation=0", "--freeze-after=0"])
@pytest.mark.slow
def test_each_flag_changes_the_training(source, tmp_path, flag):
    losses = fine_tuned(source, tmp_path, flag).history["qat"].losses
    assert np.isfinite(losses).all() and losses != TrainingState.load(source).history["qat"].losses


@pytest.mark.slow
def test_a_run_from_another_does_not_inherit_its_method(source, tmp_path):
    fine_tuned(source, tmp_path / "odd", "--observer=min_max", "--qat-lr=0.1", "--qat-steps=0")
    again = fine_tuned(tmp_path / "odd", tmp_path / "again", "--qat-steps=3")
    assert again.history["qat"].losses == TrainingState.load(source).history["qat"].losses


def test_a_run_with_no_steps_does_not_blame_fine_tuning(source):
    notes = run_notes(mq.forecast.train(from_run=source, qat_steps=0, device="numpy").metrics)
    assert "No QAT step was taken" in notes[-2] and notes[-1].startswith("On a chip")


def test_the_teacher_is_the_float_model(source, tmp_path):
    options = TINY | {"dropout": 0, "distillation": 1, "qat_lr": 0}
    mq.forecast.train(source / "load.csv", out=tmp_path, float_control=True, bits="w3a8", **options)
    history = TrainingState.load(tmp_path).history
    assert not any(history["float_control"].losses) and all(history["qat"].losses)


@pytest.mark.parametrize(
    ("bits", "method"),
    [
        ("w8a8", (False, False, "moving_average")),
        ("w2a8", (True, False, "moving_average")),
        ("w4a4", (True, True, "mse")),
    ],
)
def test_grids_below_8_bits_are_learned_by_default(bits, method):
    recipe = Settings(bits=bits).recipe()
    assert (recipe.weight_learned, recipe.activation_learned, recipe.observer) == method


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"distillation": 1.5}, "0 to 1"), ({"freeze_after": -1}, "freeze_after"), ({"observer": "kl"}, "Choose from")],
)
def test_a_bad_value_is_refused_before_the_table_is_read(settings, message):
    with pytest.raises(mq.MinqatError, match=message):
        mq.forecast.train("absent.csv", "load", **settings)


@pytest.mark.slow
def test_two_bit_weights_are_compensated_unless_that_is_turned_off(source, tmp_path):
    for flag, expected in (("--compensate", True), ("--no-compensate", False)):
        state = fine_tuned(source, tmp_path / flag[2:], "--bits=w2a8", flag).states["qat"]
        assert any(name.endswith("weight_correction") for name in state) == expected
