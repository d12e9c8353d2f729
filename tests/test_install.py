"""A wheel installs a package that works from another folder, with none of the extras."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "minqat", source / "minqat", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source", cwd=tmp_path)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "-q", *tmp_path.glob("*.whl"), cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/minqat/py.typed"))

    widths = json.loads(run("env/bin/minqat", "demo", "--json", cwd=tmp_path))["widths"]
    risks = {name: by_level["0.5"] for name, by_level in widths["w2a8"]["q_risk"].items()}
    assert risks["float"] < 0.5 * risks["naive"]
    lost = {name: risks[name] / risks["float"] - 1 for name in ("ptq", "qat")}
    assert lost["ptq"] > 0.05 and lost["qat"] < min(0.05, lost["ptq"] / 3), "QAT rescues what PTQ breaks"
    run("env/bin/minqat", "export", "demo-run", "--format", "c", "-o", "c", cwd=tmp_path)
    assert list(tmp_path.glob("c/*.h"))
