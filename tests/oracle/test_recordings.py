"""Each named dialect against what its library really returned. tests/oracle/record.py makes the recordings.

Three recordings leave out rows, and say so in their metadata:

- qparams.onnx has symmetric rows only on the grids where the dialect is right. Asked for symmetric int8, ONNX Runtime's
  tools narrow the grid to [-127, 127] and give amax / 127, where the dialect on [-128, 127] gives amax / 127.5.
- quantize.litert-reference stops at 2^31, beyond which the kernel has a fault. Those rows have a file of their own.
- ste.tensorflow has only grids that TensorFlow can be given exactly, since it takes a range and not a scale.
"""

import numpy as np
import pytest

import minqat as mq
from minqat.oracle.files import read_arrays
from minqat.oracle.layout import LAYOUTS
from tests.oracle.record import RECIPES, spread
from tests.support.arrays import recorded
from tests.support.paths import RECORDINGS

NOT_RECORDED = {
    "ste.minqat": "its library is minqat, which test_minqat_speaks_the_dialects_that_it_claims runs",
    "qparams.minqat": "its library is minqat, which test_minqat_speaks_the_dialects_that_it_claims runs",
}
DIALECTS = {f"{dialect.op}.{dialect.name}": dialect for dialect in mq.oracle.dialects()}
each_recording = pytest.mark.parametrize("name", [name for name in DIALECTS if name not in NOT_RECORDED])


def inputs_of(dialect, columns):
    return [columns[name] for name in LAYOUTS[dialect.op].inputs]


def test_every_dialect_has_a_recording_or_a_reason_and_every_recording_a_recipe():
    files = {path.stem for path in RECORDINGS.glob("*.safetensors")}
    assert DIALECTS.keys() - files == NOT_RECORDED.keys()
    assert files == RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recording_says_where_it_came_from(name):
    metadata, recipe = read_arrays(RECORDINGS / f"{name}.safetensors")[1], RECIPES[name]
    assert (metadata["library"], metadata["function"]) == (recipe.library, recipe.function)
    assert metadata["version"] and metadata["cpu"] and ("rows" in metadata) == bool(recipe.only)


@each_recording
def test_the_dialect_reproduces_its_recording(name):
    dialect, columns = DIALECTS[name], recorded(name)
    result = dialect(*inputs_of(dialect, columns))
    for output, column in zip(LAYOUTS[dialect.op].outputs, result if isinstance(result, tuple) else [result]):
        np.testing.assert_array_equal(column, columns[output], strict=True)


@each_recording
def test_the_exact_reference_reproduces_the_recording(name):
    dialect, columns = DIALECTS[name], recorded(name)
    inputs = inputs_of(dialect, columns)
    for row in spread(np.arange(len(inputs[0])), 25):
        worked = dialect.exact(*(column[row] for column in inputs))
        for output in LAYOUTS[dialect.op].outputs:
            assert np.array_equal(np.array(worked.outputs[output], float), columns[output][row]), worked


@each_recording
def test_check_names_the_dialect_and_no_other(name):
    verdict = mq.oracle.check(RECORDINGS / f"{name}.safetensors")
    assert (verdict.op, verdict.matches) == (DIALECTS[name].op, [DIALECTS[name].name]), str(verdict)


def test_check_finds_that_literts_reference_kernel_casts_before_it_clamps():
    verdict = mq.oracle.check(RECORDINGS / "quantize.litert-reference.overflow.safetensors")
    assert not verdict.matches and verdict.explained
    assert verdict.faults == ["cast before clamp: to int32, which overflows"]
