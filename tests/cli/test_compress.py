"""`minqat compress`, and the other commands on what it writes."""

import base64
import html
import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import minqat as mq
from tests.support.commands import printed_by
from tests.support.own_models import normal
from tests.support.paths import ROOT

HOSTILE = '<script>alert("x")</script> */ int'
IMAGES = normal(64, 2, 6, 6)


def write_onnx(path, name="image"):
    nodes = [
        helper.make_node("Conv", [name, "kernel"], ["features"], HOSTILE, pads=[1, 1, 1, 1]),
        helper.make_node("Clip", ["features", "low", "high"], ["active"]),
        helper.make_node("Flatten", ["active"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weight"], [HOSTILE], "head"),
    ]
    values = {"kernel": normal(4, 2, 3, 3), "low": np.float32(0), "high": np.float32(6), "weight": normal(144, 5)}
    ports = [
        [helper.make_tensor_value_info(each, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for each, shape in ((name, (2, "height", "width")), (HOSTILE, (5,)))
    ]
    constants = [numpy_helper.from_array(np.asarray(array), key) for key, array in values.items()]
    graph = helper.make_graph(nodes, "net", *ports, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_onnx("net.onnx")
    np.savez("samples.npz", image=IMAGES, labels=mq.import_model("net.onnx")(IMAGES).numpy().argmax(1))
    return tmp_path


def compress(*flags, status=0):
    return printed_by("compress", "net.onnx", "--data", "samples.npz", "-o", "net.safetensors", *flags, status=status)


def inspected(*flags, data="samples.npz"):
    return json.loads(printed_by("inspect", "net.safetensors", "--data", data, "--json", *flags))


def test_the_command_saves_what_the_function_gives_and_shows_progress(folder, capsys):
    metrics, result = json.loads(compress("--json")), mq.compress("net.onnx", "samples.npz")
    assert metrics == result.metrics and metrics["bytes"] == (folder / "net.safetensors").stat().st_size
    assert "Calibrating: 48/48" in capsys.readouterr().err
    loaded = mq.load("net.safetensors", "numpy")
    assert np.array_equal(loaded(IMAGES), result.model(IMAGES))
    assert [(each.name, each.shape) for each in loaded.inputs] == [("image", (2, 6, 6))]
    assert metrics["operations"] == 144 * 18 + 144 * 5
    assert (
        f"{metrics['ram_bytes']:,} bytes of RAM beside its inputs and outputs, at its peak in {metrics['peak_layer']}"
        in compress().splitlines()[-1]
    )


def test_the_other_commands_take_the_result(folder):
    metrics = json.loads(compress("--json"))
    exported = json.loads(printed_by("export", "net.safetensors", "-f", "c", "-o", "c", "--json"))
    assert exported["workspace_bytes"] == metrics["ram_bytes"]
    printed_by("export", "net.safetensors", "-f", "onnx", "-o", "back.onnx")
    assert [each.name for each in onnx.load("back.onnx").graph.output] == [HOSTILE]
    assert printed_by("inspect", "net.safetensors").splitlines()[-2].startswith(f"Size: {metrics['bytes']:,} bytes")


def test_inspect_scores_against_the_source_if_it_is_there_and_says_so_if_not(folder):
    compress("--bits", "w2a8")
    with_source = inspected()
    Path("net.onnx").rename("moved.onnx")
    without = inspected()
    errors = [each["score"]["outputs"][0]["error"] for each in (with_source, without)]
    assert (with_source["source"], without["source"]) == ("net.onnx", None) and errors[0] > 0.2 > 0.02 > errors[1]
    assert with_source["warnings"] and inspected("--source", "moved.onnx")["score"] == with_source["score"]
    assert "give --source" in printed_by("inspect", "net.safetensors", "--data", "samples.npz")


def test_inspect_tells_a_clip_that_is_meant_from_data_that_has_left_its_range(folder):
    compress()
    np.save("louder.npy", IMAGES * 9)
    usual, louder = inspected(), inspected(data="louder.npy")
    assert len(usual["sites"]) == 3 and sum(site["share"] for site in usual["sites"]) == pytest.approx(1)
    assert all(site["clipped"] == 0 and site["snr_db"] > 35 and site["gap"] <= 1 for site in usual["sites"])
    assert louder["sites"][0]["clipped"] > 0.2 and louder["at_fault"][0] == "image" and not usual["warnings"]


def test_names_stay_text_in_the_report(folder):
    compress()
    facts = inspected("--report", "report.html")
    page = Path("report.html").read_text()
    assert html.escape(HOSTILE) in page and "<script" not in page
    assert all(html.escape(site["name"]) in page for site in facts["sites"]) and "bytes of RAM" in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "net.onnx"], "would replace net.onnx"),
        (["-o", "samples.npz"], "would replace samples.npz"),
        (["-o", "small.tflite"], "name it like model.safetensors"),
        (["-o", "nowhere/net.safetensors"], "no folder nowhere"),
        (["--bits", "8"], "as in w4a8"),
        (["--qat-steps", "-1"], "qat_steps cannot be -1"),
        (["--wide", "haed"], "matches nothing"),
        (["--data", "net.onnx"], "not a .npz"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(folder, capsys, flags, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    compress(*flags, status=2)
    assert message in capsys.readouterr().err and {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_example_runs_and_loses_no_accuracy(folder, capsys):
    score = runpy.run_path(str(ROOT / "examples/own_model.py"))["score"]
    assert score["accuracy"] >= score["float_accuracy"] - 0.02 > 0.8
    assert mq.load("stripes.safetensors").inputs[0].name == "image"


def test_a_size_is_plotted_and_its_choice_is_taken_back(folder):
    limit = json.loads(compress("--json"))["bytes"] - 100
    printed = compress("--max-size", str(limit), "--report", "sizes.html", "--json")
    first, page = Path("net.safetensors").read_bytes(), Path("sizes.html").read_text()
    assert len(first) <= limit and "Accuracy against size" in page and "<script" not in page
    ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]+)", page)[1]))
    Path("choice.json").write_text(printed)
    assert "as overrides" in compress("--overrides", "choice.json")
    assert Path("net.safetensors").read_bytes() == first


def test_fine_tuning_leaves_no_state_behind(folder):
    compress("--bits", "w4a8", "--qat-steps", "3")
    assert sorted(path.name for path in folder.iterdir()) == ["net.onnx", "net.safetensors", "samples.npz"]
