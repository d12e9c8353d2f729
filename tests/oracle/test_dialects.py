import ast
import itertools
import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import minqat as mq
from minqat.ops.blocks import decode_blocks, encode_blocks
from minqat.oracle import exact, rational
from minqat.oracle.choices import CHOICES
from minqat.oracle.layout import LAYOUTS, expected_name
from minqat.oracle.numerics import fma
from tests.support.paths import ROOT

ONNX = mq.oracle.dialect("quantize", "onnx")


def outputs_of(dialect, columns):
    result = dialect(*(columns[name] for name in LAYOUTS[dialect.op].inputs))
    return dict(zip(LAYOUTS[dialect.op].outputs, result if isinstance(result, tuple) else [result]))


def assert_exact(dialect, columns, rows):
    fast = outputs_of(dialect, columns)
    for row in rows:
        worked = dialect.exact(*(columns[name][row] for name in LAYOUTS[dialect.op].inputs))
        for name, column in fast.items():
            assert np.array_equal(np.array(worked.outputs[name], float), column[row], equal_nan=True), (dialect, worked)


def test_the_dialects_have_their_published_names_and_say_where_they_were_confirmed():
    names = {op: [each.name for each in mq.oracle.dialects(op)] for op in LAYOUTS}
    assert names == {
        "quantize": ["onnx", "torch-fake-quantize", "torch-per-tensor", "torch-per-channel", "litert-reference"],
        "ste": ["torch-fake-quantize", "tensorflow", "minqat"],
        "qparams": ["onnx", "torch-observer", "minqat"],
        "requantize": ["onnx", "litert-reference-conv", "litert-x86", "litert-reference-fc", "litert-single-rounding"],
        "nudged": ["tensorflow"],
        "block": ["ggml-q4_0", "ggml-q4_1", "ggml-q5_0", "ggml-q5_1", "ggml-q8_0"],
        "dot": ["exact"],
    }
    assert all(any(map(str.isdigit, each.confirmed_on)) and not each.faults for each in mq.oracle.dialects())


def test_a_dialect_is_a_value_that_broadcasts():
    torch = mq.oracle.dialect("quantize", "torch-fake-quantize")
    assert ONNX(1.55, 0.1, 0, -128, 127) == 15 and torch(x=1.55, scale=0.1, zero_point=0, qmin=-128, qmax=127) == 16
    assert ONNX([[1, 2, np.inf], [1, 2, -3e9]], [[1], [0.5]], 3, 0, 255).tolist() == [[4, 5, 255], [5, 7, 0]]
    assert ONNX(np.zeros((0, 3)), 1, 0, -8, 7).shape == (0, 3)
    assert mq.oracle.dialect("block")(np.zeros((0, 32)))[0].shape == (0, 18)
    assert ONNX.replace(scaling="multiply").choices == torch.choices
    assert len({ONNX, ONNX.replace(ties="even"), ONNX.replace(ties="up"), ONNX.replace(ties="up")}) == 2
    packed, restored = mq.oracle.dialect("block", "ggml-q8_0")(np.ones((2, 3, 32)))
    assert packed.shape == (2, 3, 34) and restored.shape == (2, 3, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mq.oracle.dialect("quantise"), "Did you mean 'quantize'"),
        (lambda: mq.oracle.dialect("quantize", "torch"), "Choose from onnx, torch-fake-quantize"),
        (lambda: ONNX.replace(tie="up"), "Did you mean 'ties'"),
        (lambda: ONNX.replace(ties="evens"), "Did you mean 'even'"),
        (lambda: ONNX(1, 1), "takes x, scale, zero_point, qmin, qmax"),
        (lambda: ONNX([1, 2], [1, 2, 3], 0, -8, 7), "do not broadcast"),
        (lambda: ONNX(1, 0, 0, -8, 7), "a scale must be positive"),
        (lambda: ONNX.exact([1, 2], 1, 0, -8, 7), "one row at a time"),
        (lambda: mq.oracle.dialect("dot")(1, 1), "a vector a row"),
        (lambda: mq.oracle.vectors("quantize", seed=-1), "not negative"),
        (lambda: mq.oracle.vectors("quantize", grids=["int32"]), "2 to 16 bits"),
        (lambda: mq.oracle.vectors("dot", grids=["int8"]), "takes no grid"),
        (lambda: mq.oracle.vectors("ste", ONNX), "a dialect of quantize"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(mq.MinqatError, match=message):
        call()


def test_the_exact_reference_says_how_far_a_result_is_from_the_real_answer():
    worked = ONNX.exact(1.55, 0.1, 0, -128, 127)
    real = Fraction(float(np.float32(1.55))) / Fraction(float(np.float32(0.1)))
    assert worked.outputs == {"out": 15} and worked.real == {"out": real}
    assert worked.distance() == {"out": real - 15} and worked.distance(out=16) == {"out": 16 - real}
    assert worked.steps[0] == "x / s = 15.4999992921..., which is 15.4999990463... in float32"


def test_the_exact_reference_imports_nothing_that_computes():
    for module in (exact, rational):
        nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
        assert imported - {"collections.abc", "minqat.oracle.rational"} <= sys.stdlib_module_names


@pytest.mark.parametrize("kind", ["float16", "float32"])
def test_rational_rounding_agrees_with_the_hardware(kind):
    info, rng = np.finfo(kind), np.random.default_rng(0)
    bits = info.nmant + 3  # two spare bits, so that ties are common
    values = np.ldexp(rng.integers(-(2**bits), 2**bits, 2000), rng.integers(info.minexp - 2 * bits, info.maxexp, 2000))
    with np.errstate(over="ignore"):
        assert [rational.to_float(Fraction(value), kind) for value in values] == values.astype(kind).tolist()


def test_fma_rounds_once_where_float64_would_round_twice():
    a, b, c = np.float32([1 + 2**-23]), np.float32([2**-24 - 2**-47]), np.float32([1 + 2**-23])
    assert np.float32(a.astype(float) * b + c) != c and fma(a, b, c) == c


@pytest.mark.parametrize("dialect", mq.oracle.dialects(), ids=repr)
@pytest.mark.parametrize("every", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_the_exact_reference_confirms_the_expected_columns(dialect, every):
    columns = mq.oracle.vectors(dialect.op, dialect)
    for name, column in outputs_of(dialect, columns).items():
        assert np.array_equal(column, columns[expected_name(name)])
    assert_exact(dialect, columns, range(0, len(column), every))


def wild(columns, op, rng):
    """The same rows with floats of any size, subnormal ones too."""
    changed = dict(columns)
    for name in set(LAYOUTS[op].floats) & set(columns):
        size = np.abs(columns[name]).reshape(len(columns[name]), -1).max(1) + 1e-30
        target = 10.0 ** rng.uniform(-44, 38.4, len(size))
        changed[name] = (columns[name].T.astype(float) * target / size).T.astype(np.float32) + np.float32(0)
    if "min" in changed:
        changed["min"], changed["max"] = np.sort([changed["min"], changed["max"]], axis=0)
    return changed


@pytest.mark.parametrize("op", LAYOUTS)
@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_the_fast_paths_agree_with_the_exact_reference_under_any_sound_choices(op, count):
    rng, columns = np.random.default_rng(count), mq.oracle.vectors(op, seed=1)
    for rows in (columns, wild(columns, op, rng)) * count:
        dialect = mq.oracle.dialect(op).replace(**{n: str(rng.choice(list(c.sound))) for n, c in CHOICES[op].items()})
        picked = rng.integers(0, len(rows[LAYOUTS[op].inputs[0]]), 2 if LAYOUTS[op].wide else 15)
        assert_exact(dialect, {name: column[picked] for name, column in rows.items()}, range(len(picked)))


@pytest.mark.parametrize("op", LAYOUTS)
@pytest.mark.parametrize("seed", [0, 1, 2, 2**70])
def test_the_vectors_separate_every_pair_of_dialects(op, seed):
    for grids in [None] if LAYOUTS[op].wide else [None, ["int8"], ["uint8"]]:
        columns = mq.oracle.vectors(op, seed=seed, grids=grids)
        answers = [outputs_of(dialect, columns) for dialect in mq.oracle.dialects(op)]
        for first, second in itertools.combinations(answers, 2):
            assert not all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("op", ["quantize", "ste", "qparams", "requantize"])
def test_separation_holds_for_any_seed_because_the_first_rows_give_it(op):
    pairs = list(itertools.combinations(mq.oracle.dialects(op), 2))
    columns, other = mq.oracle.vectors(op, seed=5), mq.oracle.vectors(op, seed=6)
    for row, (first, second) in enumerate(pairs):
        inputs = mq.oracle.separating_input(first, second)
        assert all(columns[name][row] == other[name][row] == value for name, value in inputs.items())
        assert first.exact(**inputs).outputs != second.exact(**inputs).outputs
    assert not all(np.array_equal(columns[name], other[name]) for name in columns)
    assert mq.oracle.separating_input(first, first) is None


@pytest.mark.parametrize("grid", ["int2", "uint2", "int2-narrow", "uint8-narrow", "int12", "uint16"])
def test_vectors_keep_to_the_grid_asked_for(grid):
    for op in ("quantize", "ste", "qparams", "requantize"):
        columns = mq.oracle.vectors(op, grids=[grid])
        (steps,) = set(columns["qmax"] - columns["qmin"])
        assert math.log2(steps + 1 + grid.endswith("narrow")) == int(grid.split("-")[0].split("t")[1])
        if "zero_point" in columns:
            assert ((columns["qmin"] <= columns["zero_point"]) & (columns["zero_point"] <= columns["qmax"])).all()


def test_minqat_speaks_the_dialects_that_it_claims():
    def gradient(x, *grid):
        tensor = mq.Tensor(x, requires_grad=True, device="numpy")
        mq.fake_quantize(tensor, *grid).sum().backward()
        return tensor.grad.numpy()

    def quantize(x, scale, zero_point, qmin, qmax):
        bits, signed = int(qmax - qmin).bit_length(), bool(qmin < 0)
        return mq.quantize(x, bits, symmetric=False, signed=signed, scale=scale, zero_point=zero_point).codes

    def qparams(low, high, qmin, qmax, symmetric):
        q = mq.quantize(np.array([low, high]), 8, bool(symmetric), signed=bool(qmin < 0))
        return q.scale, q.zero_point

    mq.oracle.assert_matches(quantize, "quantize", "onnx", per="tensor", grids=["int8", "uint4", "int16"])
    mq.oracle.assert_matches(gradient, "ste", "minqat", per="tensor", grids=["int8"])
    mq.oracle.assert_matches(qparams, "qparams", "minqat", per="row", grids=["int8", "uint8"])
    for dialect in mq.oracle.dialects("block"):
        format = dialect.choices["format"]
        packed = encode_blocks(x := mq.oracle.vectors("block")["x"], format=format)
        mq.oracle.assert_matches(
            {"x": x, "out": packed, "restored": decode_blocks(packed, format=format)}, dialect=dialect
        )


def test_the_oracle_needs_only_numpy_and_safetensors():
    script = (
        "import sys, minqat as mq\n"
        "assert mq.oracle.check(mq.oracle.dialect('quantize'))\n"
        "assert not {'numba', 'duckdb', 'typer', 'rich', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
