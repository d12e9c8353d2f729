"""The CUDA kernels against the references: on the ops' own samples, and at sizes that take other paths."""

import math

import numpy as np
import pytest

from minqat.core.op import OPS
from minqat.formats.qparams import QParams
from minqat.integer.ops.dense import linear_constants
from minqat.integer.ops.lstm import lstm_constants
from minqat.ops.grid import channel_layout
from tests.support.records import GPU_OPS, assert_matches_reference
from tests.support.samples.common import Sample, normal, sample_grid
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.dense import random_weight
from tests.support.samples.integer.gru import gru_sample

pytestmark = pytest.mark.slow
ON = np.array(1, np.float32)


def check(gpu, name, cases=None):
    """A GPU promises no order among threads, so the emulator tries two opposite ones."""
    for gpu.driver.reversed in (False, True):
        assert_matches_reference(gpu, name, cases)


@pytest.mark.parametrize("name", GPU_OPS)
def test_kernel_matches_reference(gpu, name):
    check(gpu, name)


def eighths(rng, *shape):
    """Values whose sums and products are exact in any order, so that long sums need no wider tolerance."""
    return (rng.integers(-8, 9, shape) / 8).astype(np.float32)


def products(rng, rows, inputs, outputs, groups=()):
    x, g = eighths(rng, rows, *groups, inputs), eighths(rng, rows, *groups, outputs)
    weight, name = eighths(rng, *groups, outputs, inputs), "grouped_linear" if groups else "linear"
    yield name, Sample(x, weight, eighths(rng, *groups, outputs))
    yield name, Sample(x, weight, None)
    yield "linear_backward_input", Sample(g, weight)
    yield "linear_backward_weight", Sample(g, x, grouped=bool(groups))


def reductions(rng, shape, axes):
    x, channels = eighths(rng, *shape), channel_layout(shape, axes)[1]
    grid = sample_grid(2.0 ** rng.integers(-4, 0, channels), rng.integers(-3, 4, channels))
    yield "fake_quantize", Sample(normal(rng, *shape), grid, axes=axes)
    yield "grid_gradient", Sample(eighths(rng, *shape), x, grid, axes=axes)
    yield "extremes", Sample(normal(rng, *shape), ON, axes=axes)
    yield "histogram", Sample(x, ON, axes=axes)
    yield "sum", Sample(x, axes=tuple(a for a in range(x.ndim) if a not in range(*axes)), keepdims=False, mean=True)


def lstm(rng, batch, steps, width):
    state, weight = [normal(rng, batch, width) for _ in range(2)], normal(rng, 4 * width, width) / width**0.5
    inputs = normal(rng, batch, steps, 4 * width), *state, weight, *[None] * 4
    hiddens, cell, *raw = OPS["lstm"].reference(*inputs)
    yield "lstm", Sample(*inputs)
    yield "lstm_backward", Sample(normal(rng, *hiddens.shape), cell, *inputs[2:4], *raw, *inputs[4:])


def attention(rng, heads, depth, queries, keys):
    inputs = *(normal(rng, 2, steps, heads * depth) for steps in (queries, keys)), normal(rng, 2, keys, depth), None
    y, probabilities = OPS["attention"].reference(*inputs, heads=heads, causal=True, shared_value=True)
    yield "attention", Sample(*inputs, heads=heads, causal=True, shared_value=True)
    yield "attention_backward", Sample(normal(rng, *y.shape), *inputs, probabilities, heads=heads, shared_value=True)


def rows(rng, count, width):
    x, g, gain = normal(rng, count, width), normal(rng, count, width), normal(rng, width)
    labels = rng.integers(0, width, count, np.int32)
    yield "layer_norm", Sample(x, gain, normal(rng, width), epsilon=1e-3)
    yield "layer_norm_backward", Sample(g, x, gain, OPS["layer_norm"].reference(x, gain, gain, epsilon=1e-3)[1])
    yield "softmax", Sample(x)
    yield "softmax_backward", Sample(g, OPS["softmax"].reference(x))
    yield "cross_entropy", Sample(x, labels)
    yield "cross_entropy_backward", Sample(g[:, 0], x, labels)
    for channels in (1, count):
        attrs = {"channels": channels, "qmin": -127, "qmax": 127, "symmetric": True}
        yield "weight_grids", Sample(x * np.float32(1e-7), normal(rng, count), sample_grid(0.01), ON, **attrs)


def embedding(rng, count, sizes, width):
    indices = rng.integers(0, sizes, (count, len(sizes)), np.int32)
    yield "embedding_backward", Sample(eighths(rng, count, len(sizes), width), indices, sizes=sizes)


def grus(rng, width):
    inputs = normal(rng, 2, 3, 3 * width), normal(rng, 2, width), normal(rng, 3 * width, width) / width**0.5
    weights, grids = (inputs[2], normal(rng, width)), [None] * 3
    hiddens, *saved = OPS["gru"].reference(*inputs[:2], *weights, *grids)
    yield "gru", Sample(*inputs[:2], *weights, *grids)
    yield "gru_backward", Sample(normal(rng, *hiddens.shape), inputs[0], hiddens, *weights, *saved, *grids)
    yield "int_gru", gru_sample(rng, 2, 3, width, 8, True)


def integer_linear(rng, count, inputs, outputs, groups, source):
    """With the largest products too, in which a wrong sign or an overflow would show."""
    weight, out = random_weight(rng, 8, *groups, outputs, inputs), random_grid(rng, 8, 20, math.prod(groups))
    x = random_codes(rng, source, count, *groups, inputs)
    x[0], x[1], weight[0][..., 0, :], weight[0][..., 1, :] = source.qmin, source.qmax, -128, 127
    constants = linear_constants(source, *weight, rng.uniform(-1, 1, (*groups, outputs)), out)
    yield "int_linear", Sample(x, grids=[source], out=out, **constants)


def integer_lstm(rng, width, bits):
    *grids, out, cell = (random_grid(rng, each) for each in (16, bits, 16, bits, 16))
    inputs = [random_codes(rng, grid, 2, *shape) for grid, shape in zip(grids, [(3, 4 * width), [width], [width]])]
    constants = lstm_constants(grids, *random_weight(rng, bits, 4 * width, width), out, cell)
    yield "int_lstm", Sample(*inputs, grids=grids, out=out, cell_grid=cell, **constants)


LARGER = {
    "tall tiles": (products, 11_003, 21, 70),
    "grouped tall tiles": (products, 4_100, 32, 32, (9,)),
    "one input": (products, 4_100, 1, 32, (3,)),
    "long sums": (products, 5, 3_001, 7),
    "long sums of a weight's gradient": (products, 5_003, 40, 33, (2,)),
    "cuBLAS": (products, 2_051, 400, 333),
    "grouped cuBLAS": (products, 3_001, 161, 190, (3,)),
    "a whole tensor": (reductions, (300_007,), (0, 0)),
    "channels first": (reductions, (3, 20_004), (0, 1)),
    "channels between": (reductions, (1_500, 5, 12), (1, 2)),
    "few long rows": (reductions, (41, 1_003), (1, 2)),
    "channels last": (reductions, (3_001, 37), (1, 2)),
    "an LSTM in shared memory": (lstm, 3, 9, 32),
    "an LSTM beyond shared memory": (lstm, 2, 3, 161),
    "an LSTM wider than a block": (lstm, 1, 2, 523),
    "a GRU wider than a block": (grus, 261),
    "long attention": (attention, 4, 40, 24, 301),
    "wide rows": (rows, 41, 1_003),
    "many rows": (rows, 1_031, 32),
    "small tables": (embedding, 5_000, (24, 7, 2), 32),
    "a large table": (embedding, 700, (150_000,), 8),
    "int8 tiles": (integer_linear, 301, 167, 70, (), QParams((0.02,), (5,), -128, 127)),
    "grouped uint8 tiles": (integer_linear, 131, 64, 64, (3,), QParams((0.02,), (200,), 0, 255)),
    "int8 sums beyond int32": (integer_linear, 2, 140_000, 2, (), QParams((0.02,), (-7,), -128, 127)),
    "a wide int8 LSTM": (integer_lstm, 261, 8),
    "a wide int16 LSTM": (integer_lstm, 70, 16),
}


@pytest.mark.parametrize("case", LARGER)
def test_larger_sizes_match_reference(gpu, case):
    make, *sizes = LARGER[case]
    for name, sample in make(np.random.default_rng(0), *sizes):
        check(gpu, name, [sample])


@pytest.mark.parametrize("name", ["conv", "grouped_conv", "conv_backward_input", "conv_backward_weight", "int_conv"])
def test_a_convolution_that_takes_a_sample_at_a_time(gpu, name, monkeypatch):
    monkeypatch.setattr("minqat.kernels.cuda.conv._CHUNK_VALUES", 1)
    assert_matches_reference(gpu, name)


def test_only_large_products_go_to_cublas_and_ours_gives_the_same(gpu, emulated, monkeypatch):
    for case, has_blas in (("tall tiles", True), ("cuBLAS", False), ("cuBLAS", True)):
        monkeypatch.setattr(emulated, "has_blas", has_blas)
        emulated.counts.clear()
        name, sample = next(products(np.random.default_rng(0), *LARGER[case][1:]))
        assert_matches_reference(gpu, name, [sample])
        assert emulated.counts["gemm"] == (case == "cuBLAS" and has_blas)
