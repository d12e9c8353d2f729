"""No command writes over the table or the run that it reads, under any name."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import minqat as mq
from minqat.forecast.outputs import protect_table
from tests.support.tables import TINY, run_command

RUN_FILES = ["model.safetensors", "training.safetensors", "checkpoint.safetensors", "metrics.json"]
COMMANDS = {
    "predict run table.csv --device=numpy": "link.csv",
    "evaluate run table.csv --device=numpy": "link.csv",
    "report run": "link.html",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    pd.DataFrame({"y": range(60)}).to_csv(folder / "table.csv")
    mq.forecast.train(folder / "table.csv", "y", out=folder / "run", bits="w8a8,w4a8", **TINY)
    return folder


@pytest.fixture
def refused(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def check(command, out):
        before = Path(out).read_bytes()
        status, printed, err = run_command(capsys, *command.split(), "-o", out)
        assert (status, printed, "would replace" in err, Path(out).read_bytes()) == (2, "", True, before), err

    return check


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_links_to_the_table_and_to_each_file_of_the_run(command, link, folder, tmp_path, refused):
    for name in ["table.csv", "run/w4a8/metrics.json", *(f"run/{name}" for name in RUN_FILES)]:
        link(out := tmp_path / COMMANDS[command], folder / name)
        refused(command, out)
        out.unlink()


@pytest.mark.parametrize("command", ["predict {} table.csv", "evaluate {} table.csv", "export {} -f onnx"])
def test_any_way_to_name_the_model_protects_its_whole_run(command, folder, tmp_path, refused):
    (tmp_path / "current.safetensors").symlink_to(folder / "run/model.safetensors")
    (tmp_path / "narrow").symlink_to(folder / "run/w4a8")
    for model in ("run", "run/model.safetensors", "run/w4a8", tmp_path / "current.safetensors", tmp_path / "narrow"):
        for name in (*RUN_FILES, "w8a8/metrics.json"):
            refused(command.format(model), f"run/../run/{name}")


def test_a_dump_does_not_replace_the_training_state(refused):
    refused("vectors model --model run", "run/training.safetensors")


def test_python_refuses_too_and_may_write_beside_the_run(folder, tmp_path):
    run, table = shutil.copytree(folder / "run", tmp_path / "run"), folder / "table.csv"
    with pytest.raises(mq.MinqatError, match="which is the table"):
        mq.forecast.evaluate(mq.load(run / "model.safetensors", "numpy"), table, out=table)
    with pytest.raises(mq.MinqatError, match="which is the table"):
        protect_table(table, folder)  # a table in several files
    for _ in range(2):
        mq.forecast.evaluate(run, table, out=run / "backtest.csv", device="numpy")
