"""The shape of the package: which way imports point, and what importing it loads."""

import ast
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

LAYERS = [["core"], ["ops"], ["nn"], ["quant"], ["integer"], ["kernels", "forecast", "oracle", "export"], ["cli"]]
LEVEL = {package: level for level, packages in enumerate(LAYERS) for package in packages}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                parts = [*getattr(node, "module", "").split("."), *alias.name.split(".")]
                top, package, *_ = [*filter(None, parts), ""]
                yield package if top == "minqat" else top


@pytest.mark.parametrize("package", LEVEL)
def test_imports_point_one_way(package):
    allowed = {package} | {other for other in LEVEL if LEVEL[other] < LEVEL[package]} - {"kernels"}
    forbidden = (LEVEL.keys() - allowed) | (set() if package == "kernels" else {"numba", "llvmlite"}) | {"torch"}
    paths = list((ROOT / "minqat" / package).rglob("*.py"))
    assert paths
    assert not [(str(path), name) for path in paths for name in imported_packages(path) if name in forbidden]


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("minqat/*/__init__.py")} == LEVEL.keys()


def test_importing_loads_only_numpy_and_safetensors():
    program = """
import sys, numpy.random, safetensors.numpy
before = set(sys.modules)
import minqat
minqat.forecast, minqat.export, minqat.oracle
print(*sorted({name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names))
"""
    loaded = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert {name for name in loaded.stdout.split() if name[0] != "_"} - {"numpy"} == {"minqat"}
