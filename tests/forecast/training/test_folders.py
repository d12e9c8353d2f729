"""A run's folder: locked while it is written, and wholly replaced with force."""

import pytest

import minqat as mq
from tests.support.runs import TINY, write_table


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv")


@pytest.mark.slow
def test_a_second_run_is_refused_while_the_first_writes(table, tmp_path):
    refusals = []

    def try_another(*_):
        with pytest.raises(mq.MinqatError, match="Another run is writing"):
            mq.forecast.train(table, out=tmp_path / "run", force=True, **TINY)
        refusals.append(None)

    mq.forecast.train(table, out=tmp_path / "run", progress=try_another, **TINY)
    assert refusals
    mq.forecast.train(table, out=tmp_path / "run", force=True, **TINY)


def test_a_refused_run_leaves_no_folder(table, tmp_path):
    with pytest.raises(mq.MinqatError, match="no column"):
        mq.forecast.train(table, out=tmp_path / "runs" / "run", **TINY | {"target": "absent"})
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.slow
def test_force_leaves_nothing_of_the_old_run_and_all_else(table, tmp_path):
    run = tmp_path / "run"
    mq.forecast.train(table, out=run / "w2a8", **TINY)  # a run of its own
    mq.forecast.train(table, out=run, bits="w8a8,w4a8", **TINY)
    (run / "w8a8" / "notes.txt").write_text("mine")
    (run / "last-good").mkdir()
    (run / "last-good" / "model.safetensors").write_text("old")
    mq.forecast.train(table, out=run, bits="w4a8", force=True, **TINY)
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == ["w2a8", "w8a8"]
    assert [path.name for path in (run / "w8a8").iterdir()] == ["notes.txt"]
    assert (run / "w2a8" / "model.safetensors").exists()


def test_a_run_does_not_replace_its_table(tmp_path):
    table = write_table(tmp_path / "metrics.json")
    with pytest.raises(mq.MinqatError, match="which is the table"):
        mq.forecast.train(table, out=tmp_path, force=True, **TINY)
