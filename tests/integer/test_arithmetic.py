"""The formulas and bounds of docs/integer-arithmetic.md, in Python's own whole numbers and fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

import minqat as mq
from minqat.core.device import CPU, NUMPY, backend
from minqat.core.op import OPS, Spec
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE
from minqat.integer.ops.dense import embedding_constants, linear_constants
from tests.support.records import run, samples
from tests.support.samples.integer.common import random_grid
from tests.support.samples.integer.dense import random_weight


def nearest(total, shift):
    return math.floor(Fraction(total, 2**shift) + Fraction(1, 2))


def between(table, position, spacing):
    index, past = divmod(position, 2**spacing)
    return table[index] + (nearest((table[index + 1] - table[index]) * past, spacing) if past else 0)


def assert_every_device_gives(name, sample, expected):
    for device in (NUMPY.memory, backend(CPU)):
        np.testing.assert_array_equal(run(device, OPS[name], sample)[0], expected)


def test_a_table_is_interpolated_to_the_nearest_code():
    for sample in samples("int_table"):
        (x,), (source,), rows = sample.inputs, sample.attrs["grids"], sample.attrs["table"].tolist()
        span = source.qmax - source.qmin
        spacing = next(s for s in range(9) if len(rows[0]) == (span >> s) + 1 + (s > 0))
        expected = [
            between(rows[at[-2] % len(rows)], int(code) - source.qmin, spacing) for at, code in np.ndenumerate(x)
        ]
        assert_every_device_gives("int_table", sample, np.reshape(expected, x.shape))


def test_softmax_to_the_bit():
    for sample in samples("int_softmax"):
        multiplier, shift = int(sample.attrs["score_multiplier"]), int(sample.attrs["score_shift"])
        table, expected = sample.attrs["exp_table"][0].tolist(), []
        x = sample.inputs[0].astype(int)
        for mask in sample.inputs[1:]:
            x = np.where(abs(mask - sample.attrs["grids"][1].zero_point) > sample.attrs["threshold"], -(2**30), x)
        for scores in x.reshape(-1, x.shape[-1]).tolist():
            exponents = [nearest((max(scores) - score) * multiplier, shift) for score in scores]
            powers = [between(table, exponent % 2**16, 8) >> min(exponent >> 16, 31) for exponent in exponents]
            expected.append([min(nearest(power * (2**55 // sum(powers)), 40), 32767) for power in powers])
        assert_every_device_gives("int_softmax", sample, np.reshape(expected, x.shape))


def place(steps, grid, group=0):
    zero = int(grid.zero_point[group % grid.groups])
    return min(max(steps + zero, zero if grid.rectified else grid.qmin), grid.qmax)


def test_division_to_the_bit():
    for sample in samples("int_divide"):
        attrs = sample.attrs
        a, b = np.broadcast_arrays(*[grid.centred(x) for grid, x in zip(attrs["grids"], sample.inputs)])
        expected = np.empty_like(a)
        for at in np.ndindex(a.shape):
            group = at[-2] if len(attrs["shift"]) > 1 else 0
            quotient = math.trunc(Fraction(int(a[at] * attrs["multiplier"][group]), int(b[at]) or 1))
            expected[at] = place(nearest(quotient, int(attrs["shift"][group])), attrs["out"], group)
        assert_every_device_gives("int_divide", sample, expected)


def test_the_gru_to_the_bit():
    def squash(table, steps):
        spacing = next(s for s in range(9) if len(table[0]) == (65535 >> s) + 1 + (s > 0))
        return between(table[0], min(max(steps, -32768), 32767) + 32768, spacing)

    for sample in samples("int_gru"):
        (x, first), grids, out = sample.inputs, sample.attrs["grids"], sample.attrs["out"]
        attrs = {name: value.tolist() for name, value in sample.attrs.items() if isinstance(value, np.ndarray)}
        (from_input, *kept, from_candidate), (gate, hidden) = attrs["multiplier"], attrs["shift"]
        weight = (attrs["weight"] - np.reshape(attrs.get("weight_zero", 0), (-1, 1))).tolist()
        width, expected = len(attrs["bias"]), np.empty((*x.shape[:2], x.shape[2] // 3), int)
        for b, t in np.ndindex(x.shape[:2]):
            h = out.centred(expected[b, t - 1]) if t else [0] * width if first is None else grids[1].centred(first[b])
            p = [code * from_input for code in grids[0].centred(x[b, t]).tolist()]
            q = [int(np.dot(h, row)) * factor for row, factor in zip(weight, attrs["recurrent_multiplier"][t > 0])]
            for i, j in enumerate(range(2 * width, 3 * width)):
                reset, update = (squash(attrs["sigmoid_table"], nearest(p[k] + q[k], gate)) for k in (i, width + i))
                carried = min(max(nearest(q[j], gate) + attrs["bias"][i], -(2**30)), 2**30)
                candidate = squash(attrs["tanh_table"], nearest(p[j], gate) + nearest(reset * carried, 15))
                total = update * int(h[i]) * kept[t > 0] + (32768 - update) * candidate * from_candidate
                expected[b, t, i] = place(nearest(total, hidden), out)
        assert_every_device_gives("int_gru", sample, expected)


def test_layer_norm_to_the_bit():
    for sample in samples("int_layer_norm"):
        (x,), attrs, out = sample.inputs, sample.attrs, sample.attrs["out"]
        expected, width, precision = np.empty_like(x), x.shape[-1], attrs["precision"]
        gains, biases = (np.broadcast_to(attrs[name], x.shape) for name in ("gain", "bias"))
        for at in np.ndindex(x.shape[:-1]):
            row, group = x[at].tolist(), at[-1] % out.groups
            epsilon, multiplier, shift = (int(attrs[name][group]) for name in ("epsilon", "multiplier", "shift"))
            variance = width * sum(code**2 for code in row) - sum(row) ** 2
            inverse = 2 ** (46 + precision) // math.isqrt(variance * 4**precision + epsilon)
            totals = [
                nearest((width * code - sum(row)) * inverse, 30) * gain + 64 * bias
                for code, gain, bias in zip(row, gains[at].tolist(), biases[at].tolist())
            ]
            expected[at] = np.clip(
                [nearest(t * multiplier, shift) for t in totals] + out.zero_point[group], out.qmin, out.qmax
            )
        assert_every_device_gives("int_layer_norm", sample, expected)


@pytest.mark.parametrize("bits", [2, 8, 16])
def test_a_multipliers_error_is_below_a_128th_of_a_step_over_the_whole_grid(bits):
    rng = np.random.default_rng(0)
    source, out, (weight, weight_grid) = random_grid(rng, 8), random_grid(rng, bits), random_weight(rng, 8, 200, 5)
    for constants, factor in (
        (linear_constants(source, weight, weight_grid, None, out), source.scale * weight_grid.scale / out.scale),
        (embedding_constants(weight, weight_grid, out), weight_grid.scale / out.scale),
    ):
        stored = constants["multiplier"] / 2.0 ** constants["shift"]
        assert np.abs(stored / factor - 1).max() * 2**bits <= 1 / 128


@pytest.mark.parametrize(
    ("zero_points", "reach"), [([0], 128), ([-100], 227), ([100], 228), ([-90, 20], 217), ([-9, 90], 218)]
)
def test_reach_is_the_furthest_code_from_any_zero_point(zero_points, reach):
    assert QParams(1.0, zero_points, -128, 127).reach == reach


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("multiplier", "limit"), [(2**30, 2**32), (1, 2**53 - 1)])
def test_a_linear_layer_is_refused_just_past_what_can_be_proved_to_fit(sign, multiplier, limit):
    """The limit on the sum is 2**62 over the multiplier, or what float64 holds exactly."""
    grid = QParams(1.0, 100, -128, 127)
    products = (100 + 128) * (4 + 6)  # the weights less their zero point are 4 and -6

    def check(largest_sum):
        arrays = {"weight": [[5, -5]], "weight_zero": [1], "multiplier": [sign * multiplier], "shift": [40]}
        arrays["bias"] = [sign * (largest_sum - products)]
        constants = {name: np.array(values, np.int64) for name, values in arrays.items()}
        OPS["int_linear"].infer(Spec((1, 2), CODE), grids=[grid], out=grid, **constants)

    check(limit)
    with pytest.raises(mq.MinqatError, match="could overflow"):
        check(limit + 1)
