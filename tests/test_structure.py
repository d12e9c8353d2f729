"""The shape of the package: which way imports point, and what importing it loads."""

import ast
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

# A package imports only from the lines above its own. Nothing imports `kernels`: the device table loads it by name.
LAYERS = [
    ["core"],
    ["runtime", "ops", "io"],
    ["formats", "nn"],
    ["quant"],
    ["integer"],
    ["export", "importers", "kernels"],
    ["forecast", "compression", "oracle"],
    ["cli"],
]
LEVEL = {package: level for level, packages in enumerate(LAYERS) for package in packages}


def imported_packages(tree):
    """Names that are used only in annotations are exempt."""
    if isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING":
        tree = ast.Module(tree.orelse, [])
    if isinstance(tree, ast.Import | ast.ImportFrom):
        assert not getattr(tree, "level", 0), "imports are absolute"
        for alias in tree.names:
            parts = [*getattr(tree, "module", "").split("."), *alias.name.split(".")]
            top, package, *_ = [*filter(None, parts), ""]
            yield package if top == "minqat" else top * (top not in LEVEL)
    for child in ast.iter_child_nodes(tree):
        yield from imported_packages(child)


def test_imports_are_found_wherever_they_would_run():
    source = """
import io, torch.nn
from minqat import cli
if TYPE_CHECKING:
    from minqat.quant import recipe
else:
    import minqat.export.c
def later():
    from minqat.io.files import replacing
"""
    assert list(filter(None, imported_packages(ast.parse(source)))) == ["torch", "cli", "export", "io"]


@pytest.mark.parametrize("package", LEVEL)
def test_imports_point_one_way(package):
    allowed = {package} | {other for other in LEVEL if LEVEL[other] < LEVEL[package]} - {"kernels"}
    forbidden = (LEVEL.keys() - allowed) | (set() if package == "kernels" else {"numba", "llvmlite"}) | {"torch"}
    trees = {str(path): ast.parse(path.read_bytes()) for path in (ROOT / "minqat" / package).rglob("*.py")}
    assert trees
    assert not [(path, name) for path, tree in trees.items() for name in imported_packages(tree) if name in forbidden]


def test_the_tests_mirror_the_package():
    folders = {path.parent.name for path in ROOT.glob("tests/*/__init__.py")}
    assert folders == LEVEL.keys() | {"release", "support"}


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
