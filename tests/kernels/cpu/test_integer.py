"""The integer kernels against their references: on bytes and on int16, in parts, and at the ends of every range."""

import math

import numpy as np
import pytest

from minqat.core.device import NUMPY
from minqat.core.op import OPS, Spec
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE, Q15
from minqat.integer.ops.conv import conv_constants
from minqat.integer.ops.dense import scaling_constants
from minqat.integer.ops.normalize import attention_constants, layer_norm_constants, softmax_constants
from minqat.kernels.cpu.integer.codes import narrowest_storage, origin
from minqat.kernels.cpu.program import Program
from minqat.runtime.backend import Call
from tests.support.random_windows import random_convolution
from tests.support.records import KERNEL_OPS, samples
from tests.support.samples.common import Sample
from tests.support.samples.conv import weight_shape
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.dense import random_weight

pytestmark = pytest.mark.usefixtures("guarded_memory", "eager_threads")


def assert_exact(name, sample, threads=1, in_bytes=True):
    op, grids = OPS[name], [sample.attrs["out"], sample.attrs.get("cell_grid")]
    op.infer(*[None if x is None else Spec(x.shape, x.dtype) for x in sample.inputs], **sample.attrs)

    def room(like, grid):
        return NUMPY.memory.empty(
            Spec(like.shape, like.dtype if grid is None else narrowest_storage(grid) if in_bytes else CODE)
        )

    inputs = [None if x is None else room(x, grid) for x, grid in zip(sample.inputs, sample.attrs["grids"])]
    for stored, x, grid in zip(inputs, sample.inputs, sample.attrs["grids"]):
        if x is not None:
            stored[...] = x - origin(grid, stored)
    expected = op.evaluate(*sample.inputs, **sample.attrs)
    outputs, program = list(map(room, expected, grids)), Program(threads)
    program.launch(Call(op, inputs, outputs, sample.attrs))
    program.link()()
    for stored, wanted, grid in zip(outputs, expected, grids):
        np.testing.assert_array_equal(stored.astype(int) + origin(grid, stored), wanted)


@pytest.mark.parametrize("name", [name for name in KERNEL_OPS if name.startswith("int_")])
def test_every_op_gives_the_same_codes_on_bytes(name):
    for sample in samples(name):
        assert_exact(name, sample, threads=3)


@pytest.mark.parametrize("seed", range(80))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    images, _, _, window = convolution = random_convolution(rng)
    bits, weight_bits, out_bits = (
        rng.choice([8, 8, 8, 4, 12, 16]),
        rng.choice([8, 8, 8, 4, 6, 16]),
        rng.choice([8, 8, 3, 16]),
    )
    source, out = random_grid(rng, int(bits)), random_grid(rng, int(out_bits), 9, rectified=seed % 3 == 0)
    codes, grid = random_weight(rng, int(weight_bits), *(shape := weight_shape(*convolution)), affine=seed % 7 == 0)
    if seed % 2:  # mostly small, as trained weights are
        codes = np.where(rng.random(shape) < 0.01, codes, codes // 3)
    bias = rng.uniform(-1, 1, shape[:-1]) * 0.001 ** (bits + weight_bits > 16)
    constants = conv_constants(source, codes, grid, bias, out, window.taps) | window._asdict()
    sample = Sample(random_codes(rng, source, *images), grids=[source], out=out, **constants)
    assert_exact("int_conv", sample, threads=1 + seed % 3, in_bytes=seed % 5 > 0)


@pytest.mark.parametrize(("bits", "weight_bits", "depth"), [(8, 8, 256), (8, 8, 70_000), (16, 8, 1100), (16, 16, 600)])
def test_the_largest_products_neither_saturate_nor_overflow(bits, weight_bits, depth):
    """Each sum is the greatest that its weights allow, and the result shows its lowest bits."""
    half, largest = 2 ** (bits - 1), 2 ** (weight_bits - 1)
    source, out = QParams(1, -half, -half, half - 1), QParams(1, 0, -(2**15), 2**15 - 1)
    weight = np.zeros((17, depth), np.int64)
    for row, pair in enumerate([(largest - 1,) * 2, (-largest,) * 2, (64, 64), (64, 65), (-65, -64), (-largest, 0)]):
        weight[row, : depth if depth > 256 else 6] = np.resize(pair, depth if depth > 256 else 6)
    x, ones = np.full((9, depth), half - 1, CODE), np.ones(17, np.int64)
    x[1:, 0] -= np.arange(8, dtype=CODE)
    constants = {"weight": weight, "bias": -(2 * half - 1) * weight.sum(1), "multiplier": ones, "shift": 0 * ones}
    assert_exact("int_linear", Sample(x, grids=[source], out=out, **constants))


@pytest.mark.parametrize("bits", [8, 16])
def test_every_shift_rounds_ties_up(bits):
    """A multiplier that is a power of two makes ties common."""
    rng = np.random.default_rng(bits)
    source, out = random_grid(rng, 8), random_grid(rng, bits)
    x, weight = random_codes(rng, source, 40, 3), rng.integers(-2, 3, (33, 3))
    for shift in range(63):
        for most in (14, 30):
            multiplier = np.append(1 << rng.integers(0, most + 1, 32), 2 ** (most + 1) - 1)
            constants = {"weight": weight, "multiplier": multiplier, "shift": np.full(33, shift)}
            assert_exact("int_linear", Sample(x, grids=[source], out=out, **constants))
        constants = {"multiplier": np.array(1 << min(max(shift - 1, shift % 2 * 30), 30)), "shift": np.array(shift)}
        assert_exact("int_sum", Sample(x.reshape(1, 2, 60), grids=[source], out=out, axis=1, **constants))


@pytest.mark.parametrize(
    ("width", "bits", "out_bits"), [(32, 8, 8), (384, 16, 8), (1024, 8, 16), (1030, 16, 16), (4, 2, 16)]
)
def test_layer_norm_keeps_every_digit(width, bits, out_bits):
    rng = np.random.default_rng(width)
    source, out = random_grid(rng, bits), random_grid(rng, out_bits, rectified=width == 384)
    x = random_codes(rng, source, 40_000 // width, width)
    x[:2] = source.qmin
    x[:2, 0] = source.qmin + 1, source.qmax  # the greatest normalised value, by the least and the most variance
    gain = rng.integers(-32767, 32768, width), QParams(1 / 20000, 0, -32767, 32767)
    constants = layer_norm_constants(source, *gain, rng.uniform(-1, 1, width), 1e-12, out)
    assert_exact("int_layer_norm", Sample(x, grids=[source], out=out, **constants), threads=2)


@pytest.mark.parametrize("bits", [(8, 8, 8), (16, 8, 8), (8, 16, 8), (8, 8, 16)])
def test_long_sequences(bits):
    """Several blocks of rows, and sums that need several runs."""
    rng = np.random.default_rng(bits)
    grids, out, keys = [random_grid(rng, each, 3) for each in bits], random_grid(rng, 16, 3), 301
    for causal, shared in ((True, False), (False, True)):
        options = {"heads": 2, "shared_value": shared, "out": out}
        shapes = (27, 34), (keys, 34), (keys, 17 if shared else 34)
        inputs = [random_codes(rng, grid, 1, *shape) for grid, shape in zip(grids, shapes)]
        constants = attention_constants(grids, 34, keys, **options)
        assert_exact("int_attention", Sample(*inputs, grids=grids, causal=causal, **options, **constants), threads=2)
    left, right = grids[:2]
    a, b = random_codes(rng, left, 1, 2, 27, keys), random_codes(rng, right, 1, 2, keys, 35)
    a[0, 0, 0], b[0, 0, :, 0] = left.qmin, right.qmin
    constants = scaling_constants(left.scale * right.scale / math.sqrt(keys), keys * left.reach * right.reach, out)
    assert_exact("int_matmul", Sample(a, b, grids=[left, right], out=out, **constants), threads=2)


def test_a_softmax_of_many_equal_scores_sums_past_int32():
    source = QParams(0.01, 0, -128, 127)
    x = np.zeros((2, 2500), CODE)
    x[1, 7] = 100
    assert_exact("int_softmax", Sample(x, grids=[source], out=Q15, **softmax_constants(source.scale, 256)))
