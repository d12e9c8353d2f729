"""The arithmetic of one value, written once for every device: on a vector of lanes, or on a scalar.

Constants are float32, because a Python float would make a scalar formula float64.
"""

from typing import Any, TypeAlias

import numpy as np

from minqat.kernels.primitives import (
    absolute,
    bits_as_power_of_two,
    fma,
    inline,
    maximum,
    minimum,
    rint,
    round_down,
    sqrt,
    where,
)
from minqat.ops.weight_grids import BIAS_LIMIT

Real: TypeAlias = Any  # a float32, or lanes of them
Grid: TypeAlias = Any  # (scale, zero point, qmin, qmax, on)

F = np.float32
ZERO, HALF, ONE, TWO = F(0), F(0.5), F(1), F(2)
INFINITY, NAN, TINY = F(np.inf), F(np.nan), np.finfo(F).tiny
_BIAS_LIMIT = F(BIAS_LIMIT)


@inline
def exp(x: Real) -> Real:
    """Within 2 ulp on [-87, 87], and constant beyond."""
    x = minimum(F(87), maximum(F(-87), x))
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the lowest bits.
    shifted = fma(x, F(1.442695041), F(12582912 + 127))
    n = shifted - F(12582912 + 127)
    r = fma(n, F(2.12194440e-4), fma(n, F(-0.693359375), x))  # x - n ln 2, with ln 2 in two parts
    series = fma(fma(fma(fma(r, F(1 / 720), F(1 / 120)), r, F(1 / 24)), r, F(1 / 6)), r, HALF)
    return fma(fma(series, r, ONE), r, ONE) * bits_as_power_of_two(shifted)


@inline
def sigmoid(x: Real) -> Real:
    return ONE / (ONE + exp(-x))


@inline
def tanh(x: Real) -> Real:
    return ONE - TWO / (ONE + exp(x + x))


@inline
def relu(x: Real) -> Real:
    return maximum(ZERO, x)


@inline
def add(a: Real, b: Real) -> Real:
    return a + b


@inline
def subtract(a: Real, b: Real) -> Real:
    return a - b


@inline
def multiply(a: Real, b: Real) -> Real:
    return a * b


@inline
def divide(a: Real, b: Real) -> Real:
    return a / b


@inline
def larger(a: Real, b: Real) -> Real:
    """The maximum, or NaN if either is."""
    return where(a != a, a, maximum(a, b))


@inline
def read_grid(grid: Any, channel: int, channels: int) -> Grid:
    scale, zero_point = grid[channel], grid[channels + channel]
    return scale, zero_point, grid[2 * channels + channel], grid[3 * channels + channel], grid[4 * channels] != 0


@inline
def _snap_steps(steps: Real, grid: Grid) -> tuple[Real, Any]:
    scale, zero_point, qmin, qmax, _ = grid
    code = rint(steps) + zero_point
    clamped = minimum(qmax, maximum(qmin, code))
    return (clamped - zero_point) * scale, code == clamped


@inline
def fake_quant(x: Real, grid: Grid) -> tuple[Real, Any]:
    """Fake quantization, and whether the code was in range."""
    if not grid[4]:
        return x, (x == x) | (x != x)
    return _snap_steps(x / grid[0], grid)


@inline
def fake_quant_fixed(x: Real, grid: Grid) -> tuple[Real, Any]:
    """The same for a format such as Q0.15. Its scale is a power of two, so multiplying gives the division's bits."""
    if not grid[4]:
        return x, (x == x) | (x != x)
    return _snap_steps(x * (ONE / grid[0]), grid)


@inline
def grid_slopes(x: Real, grid: Grid) -> tuple[Real, Real]:
    """The straight-through slopes of `fake_quant` by the scale and by the zero point."""
    scale, zero_point, qmin, qmax, _ = grid
    exact = x / scale
    code = rint(exact) + zero_point
    clamped = minimum(qmax, maximum(qmin, code))
    return clamped - zero_point - where(code == clamped, exact, ZERO), where(code == clamped, ZERO, -scale)


@inline
def choose_grid(low: Real, high: Real, qmin: Real, qmax: Real, symmetric: int, floor: Real) -> tuple[Real, Real]:
    """For scalars only. `low` and `high` already hold zero between them."""
    steps = qmax - qmin
    scale = larger(-low, high) / round_down(steps * HALF) if symmetric else (high - low) / steps
    scale = larger(high / steps - low / steps if scale == INFINITY else scale, floor)
    scale = ONE if low == high and scale == ZERO else maximum(TINY, scale)
    if symmetric:
        return scale, round_down((qmin + qmax) * HALF)
    return scale, minimum(qmax, maximum(qmin, qmin - rint(low / scale)))


@inline
def scale_floor(bias: Real, input_scale: Real) -> Real:
    """The smallest weight scale at which this bias's code fits."""
    return absolute(bias) / input_scale / _BIAS_LIMIT


@inline
def learned_grid(stretch: Real, slide: Real, start: Grid, floor: Real, symmetric: int) -> tuple[Real, Real, Real, Real]:
    """For scalars only: the scale and the zero point, then their slopes by `stretch` and by `slide`."""
    scale, zero_point, qmin, qmax, _ = start
    factor = ONE / (ONE - stretch) if stretch < ZERO else ONE + stretch
    wanted = scale * factor
    by_stretch = ZERO if wanted < floor else wanted * factor if stretch < ZERO else scale
    reach = ZERO if symmetric else (qmax - qmin) * HALF
    code = rint(zero_point + slide * reach)
    by_slide = ZERO if code < qmin or code > qmax else reach
    return larger(wanted, floor), minimum(qmax, maximum(qmin, code)), by_stretch, by_slide


@inline
def glu(value: Real, gate: Real, grid: Grid) -> Real:
    return value * fake_quant_fixed(sigmoid(gate), grid)[0]


@inline
def glu_backward(g: Real, value: Real, gate: Real, grid: Grid) -> tuple[Real, Real]:
    opening = sigmoid(gate)
    rounded, inside = fake_quant_fixed(opening, grid)
    return g * rounded, where(inside, g * value * opening * (ONE - opening), ZERO)


@inline
def sigmoid_gate(x: Real, entering: Grid, leaving: Grid) -> tuple[Real, Real]:
    """A sigmoid between two roundings, and its straight-through slope."""
    x, x_inside = fake_quant_fixed(x, entering)
    y = sigmoid(x)
    rounded, y_inside = fake_quant_fixed(y, leaving)
    return rounded, where(x_inside & y_inside, y * (ONE - y), ZERO)


@inline
def tanh_gate(x: Real, entering: Grid, leaving: Grid) -> tuple[Real, Real]:
    x, x_inside = fake_quant_fixed(x, entering)
    y = tanh(x)
    rounded, y_inside = fake_quant_fixed(y, leaving)
    return rounded, where(x_inside & y_inside, ONE - y * y, ZERO)


@inline
def clip_factor(squares: Real, max_norm: Real, loss: Real) -> Real:
    """For scalars only."""
    norm = sqrt(squares)
    if norm < INFINITY and absolute(loss) < INFINITY:
        return max_norm / norm if norm > max_norm else ONE
    return NAN


@inline
def sgd(weight: Real, velocity: Real, g: Real, settings: Any) -> tuple[Real, Real]:
    rate, weight_decay, momentum = settings[0], settings[1], settings[2]
    velocity = fma(velocity, momentum, fma(weight, weight_decay, g))
    return weight - rate * velocity, velocity


@inline
def adam(weight: Real, mean: Real, square: Real, g: Real, settings: Any) -> tuple[Real, Real, Real]:
    rate, weight_decay, epsilon = settings[0], settings[1], settings[4]
    mean = fma(g - mean, settings[2], mean)
    square = fma(g * g - square, settings[3], square)
    direction = mean * settings[5] / (sqrt(square * settings[6]) + epsilon)
    return weight - rate * fma(weight, weight_decay, direction), mean, square


@inline
def lstm_step(gates: Any, cell: Real, grids: Any) -> tuple[Real, Real, Real, Real]:
    """From the four raw gates and the last cell: the cell and the hidden state, each before and after rounding."""
    entering, leaving, cell_grid, hidden_grid = grids
    input_gate, forget_gate = sigmoid_gate(gates[0], entering, leaving)[0], sigmoid_gate(gates[1], entering, leaving)[0]
    raw_cell = fma(forget_gate, cell, input_gate * tanh_gate(gates[2], entering, leaving)[0])
    cell = fake_quant(raw_cell, cell_grid)[0]
    raw_hidden = sigmoid_gate(gates[3], entering, leaving)[0] * tanh_gate(cell, entering, leaving)[0]
    return raw_cell, cell, raw_hidden, fake_quant(raw_hidden, hidden_grid)[0]


@inline
def lstm_step_backward(
    d_hidden: Real, d_cell: Real, gates: Any, previous: Real, raw_cell: Real, raw_hidden: Real, grids: Any
) -> tuple[Any, Real]:
    """The gradients of the four raw gates, and of the previous cell."""
    entering, leaving, cell_grid, hidden_grid = grids
    input_gate, input_gate_slope = sigmoid_gate(gates[0], entering, leaving)
    forget_gate, forget_gate_slope = sigmoid_gate(gates[1], entering, leaving)
    candidate, candidate_slope = tanh_gate(gates[2], entering, leaving)
    output_gate, output_gate_slope = sigmoid_gate(gates[3], entering, leaving)
    cell, cell_inside = fake_quant(raw_cell, cell_grid)
    squashed, squashed_slope = tanh_gate(cell, entering, leaving)
    d_hidden = where(fake_quant(raw_hidden, hidden_grid)[1], d_hidden, ZERO)
    d_cell = where(cell_inside, fma(d_hidden * output_gate, squashed_slope, d_cell), ZERO)
    d_gates = (
        d_cell * candidate * input_gate_slope,
        d_cell * previous * forget_gate_slope,
        d_cell * input_gate * candidate_slope,
        d_hidden * squashed * output_gate_slope,
    )
    return d_gates, d_cell * forget_gate


@inline
def _gru_gates(given: Any, recurrent: Any, bias: Real, grids: Any) -> tuple[Any, Any, Any]:
    """Each beside its slope."""
    reset = sigmoid_gate(given[0] + recurrent[0], grids[0], grids[1])
    update = sigmoid_gate(given[1] + recurrent[1], grids[0], grids[1])
    return reset, update, tanh_gate(fma(reset[0], recurrent[2] + bias, given[2]), grids[0], grids[1])


@inline
def gru_step(given: Any, recurrent: Any, bias: Real, hidden: Real, grids: Any) -> tuple[Real, Real]:
    """From the three projected inputs and the three recurrent products: the hidden state before and after rounding."""
    _, update, candidate = _gru_gates(given, recurrent, bias, grids)
    raw_hidden = fma(update[0], hidden - candidate[0], candidate[0])
    return raw_hidden, fake_quant(raw_hidden, grids[2])[0]


@inline
def gru_step_backward(
    d_hidden: Real, given: Any, recurrent: Any, bias: Real, previous: Real, raw_hidden: Real, grids: Any
) -> tuple[Any, Any, Real]:
    """The gradients of the projected inputs, of the recurrent products, and of the state carried straight on."""
    reset, update, candidate = _gru_gates(given, recurrent, bias, grids)
    d_raw = where(fake_quant(raw_hidden, grids[2])[1], d_hidden, ZERO)
    d_candidate = d_raw * (ONE - update[0]) * candidate[1]
    d_reset, d_update = d_candidate * (recurrent[2] + bias) * reset[1], d_raw * (previous - candidate[0]) * update[1]
    return (d_reset, d_update, d_candidate), (d_reset, d_update, d_candidate * reset[0]), d_raw * update[0]
