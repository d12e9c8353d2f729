"""Compiling: once for every model size, safely from two processes, from a read-only install, and for Arm."""

import os
import shutil
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
from numba.core import event

import minqat as mq
from tests.support.models import calibrated, quantile_loss, random_batch, small_tft
from tests.support.paths import ROOT

PROGRAM = """
import logging, minqat as mq, numpy as np
logging.basicConfig(level="INFO")
print(mq.__file__, mq.nn.Linear(3, 2)(np.ones((1, 3))).numpy().sum())
"""


def start(folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "PYTHONPATH")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=folder, env=inherited | environment, **pipes)


def finish(process):
    """What it printed, and whether it said that it was compiling."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output, "Compiling kernels" in errors


def test_a_new_model_size_compiles_nothing():
    def whole_job(**sizes):
        model = small_tft(**sizes)
        batch, prepared = random_batch(model, 5, horizon=sizes["horizon"]), calibrated(model)
        mq.nn.TrainStep(quantile_loss(prepared), mq.nn.Adam(prepared.parameters()), micro_batch=1)(*batch)
        mq.convert(prepared)(*batch[:-1])

    whole_job(hidden=12, heads=3, lookback=7, horizon=3)
    with event.install_recorder("numba:compile") as compilations:
        whole_job(hidden=35, heads=5, lookback=40, horizon=2)
    assert not compilations.buffer


@pytest.mark.slow
def test_two_processes_start_at_once(tmp_path):
    first, second = map(finish, [start(ROOT, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)])
    assert first[0] == second[0]
    assert first[1] or second[1]
    assert finish(start(ROOT, NUMBA_CACHE_DIR=str(tmp_path))) == (first[0], False)


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_install(tmp_path, has_home):
    """A file where each cache folder would go stops root too, as permissions would not."""
    package = shutil.copytree(ROOT / "minqat", tmp_path / "minqat", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    home = tmp_path / "home"
    (home.mkdir if has_home else home.touch)()
    runs = [finish(start(tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home / ".cache"))) for _ in range(2)]
    assert str(package) in runs[0][0]
    assert runs == [(runs[0][0], True), (runs[0][0], not has_home)]


_FOR_ARM = """
import sys
from pathlib import Path
from minqat.core.device import CPU, backend
from minqat.kernels.cpu import kernel
from tests.support.records import KERNEL_OPS, assert_matches_reference

def keeping(function, signature, compile=kernel._compile):
    compiled = compile(function, signature, cache=False)
    Path(sys.argv[1], f"{function.__module__}.{function.__qualname__}.ll").write_text(compiled.inspect_llvm())
    return compiled

kernel._compile = keeping
for name in KERNEL_OPS:
    assert_matches_reference(backend(CPU), name)
"""


@pytest.mark.slow
def test_portable_kernels_match_the_references_and_compile_for_aarch64(tmp_path):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(features="+neon")
    except RuntimeError:
        pytest.skip("this llvmlite has no AArch64 back end")
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", _FOR_ARM, tmp_path], cwd=ROOT, env=environment, check=True)
    assembly = {}
    for path in tmp_path.glob("*.ll"):
        assert "llvm.x86" not in path.read_text(), path.name
        module = llvm.parse_assembly(path.read_text())
        module.triple, module.data_layout = triple, str(machine.target_data)
        assembly[path.name] = machine.emit_assembly(module)
    assert len(assembly) > 60
    (product,) = (text for name, text in assembly.items() if "matmul._product_float32" in name)
    assert "fmla\tv" in product, "the tile must use NEON's vector FMA"
