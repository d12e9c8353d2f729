"""`minqat inspect`, on models and on the other files that minqat writes."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import minqat as mq
from minqat.integer.audit import audit
from tests.support.model_files import MODEL, NAME, TABLE, altered, first
from tests.support.runs import TINY, write_table
from tests.support.tables import run_command


def facts(capsys, *arguments):
    outcome = run_command(capsys, "inspect", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = TINY | {
        "batch": 64
    }  # so that calibration sees the table, and the error is rounding's and not clipping's
    mq.forecast.train(write_table(folder / "load.csv"), out=folder, bits="w8a8,w2a4", **settings)
    return folder


def test_layers_grids_and_bytes(capsys):
    found, content = facts(capsys, MODEL), MODEL.read_bytes()
    assert found["header_bytes"] == 8 + int.from_bytes(content[:8], "little")
    assert (found["bytes"], found["compression_ratio"]) == (len(content), 4 * 457 / len(content))
    layers = {layer["name"]: layer for layer in found["layers"]}
    assert [*(each["name"] for each in found["inputs"]), *layers] == [
        name for name, _ in mq.load(MODEL).network.values() if not name.endswith(".cell")
    ]
    head = layers["head.linear"]
    assert [head[key] for key in ("op", "shape", "weights", "weight_bits", "bytes")] == ["linear", [2, 3], 12, 16, 24]
    assert head["grid"] == found["outputs"][0]["grid"] and head["grid"]["bits"] == 16

    lines = run_command(capsys, "inspect", MODEL.parent).out.splitlines()
    row = next(line.split() for line in lines if line.startswith("head.linear"))
    assert row[:6] == ["head.linear", "linear", "2×3", "16", "24", "16"]
    assert "It forecasts 2 steps of 'sales' from 4, at the quantiles 0.1, 0.5, 0.9." in lines


def test_a_narrow_terminal_gets_two_tables(capsys, monkeypatch):
    monkeypatch.setattr(sys.modules["minqat.cli.inspect"], "results", SimpleNamespace(is_terminal=True, width=80))
    rows = [line.split() for line in run_command(capsys, "inspect", MODEL).out.splitlines()]
    assert [len(row) for row in rows if row[:1] == ["head.linear"]] == [5, 4]


def test_names_stay_text(capsys, tmp_path):
    path = altered(tmp_path / "model", lambda h, t: first(h, "table").__setitem__(NAME, "[red]\x1b[2J\ud800"))
    assert r"[red]\x1b[2J\ud800" in run_command(capsys, "inspect", path).out


def test_sites_on_a_table(run, capsys):
    fine, coarse = (facts(capsys, run / bits, "--data", run / "load.csv") for bits in ("w8a8", "w2a4"))
    assert fine["windows"] == 32 and fine["sites"][-1]["name"] == "output.add"
    before_the_head = [{site["name"]: site["snr_db"] for site in each["sites"]} for each in (fine, coarse)]
    assert np.subtract(*(each["after_feed_forward.norm.layer_norm"] for each in before_the_head)) > 10
    assert all(site["gap"] <= 1 for site in fine["sites"] if site["bits"] == 8 and "lstm" not in site["name"])
    assert "Clipped" in run_command(capsys, "inspect", run, "--data", run / "load.csv").out


def test_the_figures_are_those_of_their_definitions():
    x = np.linspace(-1, 1, 4001, dtype=np.float32)[:, None]
    prepared = mq.prepare(mq.nn.Tanh(), x, mq.Recipe(io_bits=8))
    mq.calibrate(prepared, x)
    inside, beyond = audit(prepared, [x])[0], audit(prepared, [2 * x])[0]
    assert inside.snr_db == pytest.approx(20 * np.log10(255), abs=0.2)  # of an even spread on 255 steps
    assert (inside.gap, inside.differing) == (0, 0) and inside.clipped < 0.001
    assert beyond.clipped == pytest.approx(0.5, abs=0.005)
    assert beyond.snr_db == pytest.approx(10 * np.log10((4 / 3) / (1 / 6)), abs=0.1)


def test_the_training_file_must_be_there_and_be_the_models_own(run, capsys, tmp_path):
    shutil.copy(run / "w8a8/model.safetensors", tmp_path)
    arguments = "inspect", tmp_path, "--data", run / "load.csv"
    assert "needs the run's float weights" in run_command(capsys, *arguments).err
    shutil.copy(run / "w2a4/training.safetensors", tmp_path)
    assert "from another run" in run_command(capsys, *arguments).err
    assert (
        "is a minqat training state file"
        in run_command(capsys, "inspect", tmp_path / "training.safetensors", *arguments[2:]).err
    )


def test_other_files(run, capsys, tmp_path):
    plain, small = tmp_path / "plain.safetensors", tmp_path / "small.safetensors"
    safetensors.numpy.save_file({"w": np.random.default_rng(0).standard_normal((64, 64), np.float32)}, plain)
    run_command(capsys, "quantize", plain, "-f", "q4_0", "-o", small)
    mq.observers.MinMax().calibrate([np.arange(9.0)]).save(tmp_path / "seen")
    kinds = {plain: "safetensors", small: "minqat quantized checkpoint", tmp_path / "seen": "minqat observer"}
    for path, kind in (kinds | {run / "training.safetensors": "minqat training state"}).items():
        assert facts(capsys, path)["format"] == kind
        assert run_command(capsys, "inspect", path).out.startswith(f"{path}: {kind}")
    listed = [{"name": "w", "shape": [64, 64], "format": "q4_0", "bytes": 128 * 18}]
    assert facts(capsys, small)["tensors"] == listed

    pytest.importorskip("gguf")
    run_command(capsys, "quantize", plain, "-f", "q4_0", "-o", tmp_path / "small.gguf")
    assert facts(capsys, tmp_path / "small.gguf")["tensors"] == listed


@pytest.mark.parametrize(
    ("path", "message"),
    [(TABLE, "is a table"), (TABLE.with_name("expected.json"), "is JSON"), ("absent.csv", "There is no file")],
)
def test_what_it_cannot_list_is_named(capsys, path, message):
    outcome = run_command(capsys, "inspect", path)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err
