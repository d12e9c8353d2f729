"""`minqat export`, and what its Python functions refuse."""

import json
import shutil
import sys

import pytest

import minqat as mq
from tests.support.model_files import MODEL
from tests.support.tables import run_command


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    shutil.copy(MODEL, tmp_path / "run")
    return tmp_path / "run"


def test_c_twice_gives_the_same_files(run, capsys):
    outcome = run_command(capsys, "export", run, "--format", "c", "-o", "my c/out")
    assert outcome.status == 0 and "cc -std=c99 -O2 'my c/out'/*.c -lm" in outcome.out
    before = {str(path.relative_to(run.parent)): path.read_bytes() for path in run.parent.glob("my c/out/*")}
    facts = json.loads(run_command(capsys, "export", MODEL, "-f", "C", "-o", "my c/out", "--json").out)
    assert {name: (run.parent / name).read_bytes() for name in facts["files"]} == before
    assert f"#define MODEL_WORKSPACE_BYTES {facts['workspace_bytes']}\n".encode() in before["my c/out/model.h"]


def test_onnx(run, capsys):
    pytest.importorskip("onnx")
    outcome = run_command(capsys, "export", run, "--format", "onnx", "-o", "model.onnx")
    assert outcome.status == 0 and "opset 21" in outcome.out and "close and not exact" in outcome.out
    facts = json.loads(run_command(capsys, "export", run, "-f", "onnx", "-o", "new/model.onnx", "--json").out)
    assert facts["bytes"] == (run.parent / "new/model.onnx").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent -f c -o out", "There is no file absent"),
        ("run -f onx -o out", "Did you mean 'onnx'?"),
        ("run -f onnx -o run", "run is a folder"),
        ("run -f onnx -o run/model.safetensors", "would replace"),
        ("run -f onnx -o out --name a", "only for --format c"),
        ("run -f c -o run/model.safetensors", "Cannot make the folder"),
        ("run -f c -o out --name ../up", "begin with a letter"),
        ("run -f c -o out --name selftest", "its own use for the name"),
        ("run -f c -o run", "selftest.c was not written by minqat"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, capsys, arguments, message):
    def everything():
        return {path: path.is_file() and path.read_bytes() for path in run.parent.rglob("*")}

    (run / "selftest.c").write_text("int mine;")
    before = everything()
    outcome = run_command(capsys, "export", *arguments.split())
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err
    assert everything() == before


def test_without_onnx_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(mq.MinqatError, match=r"pip install 'minqat\[onnx\]'"):
        mq.export.to_onnx(mq.load(MODEL), tmp_path / "model.onnx")


@pytest.mark.parametrize("export", [mq.export.to_c, mq.export.to_onnx])
def test_only_an_integer_model_is_exported(export, tmp_path):
    with pytest.raises(mq.MinqatError, match="what convert or load gives, not Linear"):
        export(mq.nn.Linear(1, 1), tmp_path / "out")
