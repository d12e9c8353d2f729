"""The arithmetic of one value in a narrow float, a microscaled block or one of ggml's, for every device."""

from typing import Any

from minqat.kernels.formulas import HALF, INFINITY, NAN, ONE, TWO, ZERO, F, Real
from minqat.kernels.primitives import absolute, binade, inline, maximum, minimum, rint, truncate, where
from minqat.ops.microscaling import E4M3, LEAST_POWER, LEAST_TENSOR_SCALE

_E4M3_EPSILON, _E4M3_LEAST, _E4M3_LARGEST = F(2.0**-E4M3.mantissa_bits), F(E4M3.smallest_normal), F(E4M3.largest)
_LARGEST = F((2 - 2.0**-23) * 2.0**127)


@inline
def round_float(x: Real, epsilon: Real, smallest_normal: Real, largest: Real) -> Real:
    """The nearest number of a format whose step above 1 is `epsilon`. It may lie beyond `largest`."""
    step = binade(minimum(largest, maximum(smallest_normal, absolute(x)))) * epsilon
    return rint(x / step) * step


@inline
def fake_quant_float(x: Real, scale: Real, epsilon: Real, smallest_normal: Real, largest: Real) -> tuple[Real, Any]:
    """Fake quantization to such a format, and whether the value fitted."""
    rounded = round_float(x / scale, epsilon, smallest_normal, largest)
    clamped = minimum(largest, maximum(-largest, rounded))
    return clamped * scale, rounded == clamped


@inline
def peak_magnitude(x: Real) -> Real:
    """What a value adds to its block's peak. NaN would be lost in a maximum, so it counts as infinity."""
    return where(x == x, absolute(x), INFINITY)


@inline
def micro_grid(peak: Real, tensor_scale: Real, has_tensor_scale: bool, largest: Real) -> tuple[Real, Real]:
    """The factor that takes a microscaled block's values to elements, and the scale that takes them back."""
    tensor_scale = maximum(F(LEAST_TENSOR_SCALE), tensor_scale)
    if has_tensor_scale:
        wanted = minimum(_E4M3_LARGEST, maximum(_E4M3_LEAST, peak / largest / tensor_scale))
        scale = round_float(wanted, _E4M3_EPSILON, _E4M3_LEAST, _E4M3_LARGEST)
    else:
        scale = maximum(F(LEAST_POWER), binade(peak) / binade(largest))
    scale = where(peak < INFINITY, scale, NAN)
    return ONE / tensor_scale / scale, tensor_scale * scale


@inline
def micro_value(x: Real, factor: Real, scale: Real, element: tuple[Real, Real, Real, Real]) -> Real:
    """`element` is the `constants` of the format's layout."""
    epsilon, smallest_normal, largest, zero = element
    rounded = round_float(minimum(largest, maximum(-largest, x * factor)), epsilon, smallest_normal, largest) + zero
    return minimum(_LARGEST, maximum(-_LARGEST, rounded * scale))


@inline
def round_half(x: Real) -> Real:
    return round_float(x, F(2.0**-10), F(2.0**-14), F(65504))


@inline
def block_zero_point(bits: int, has_minimum: int) -> Real:
    return ZERO if has_minimum or bits == 8 else F(1 << (bits - 1))


@inline
def block_grid(low: Real, high: Real, peak: Real, bits: int, has_minimum: int) -> tuple[Real, Real, Real, Real]:
    """The origin and inverse scale that give a block's codes, and its stored scale and minimum.

    `peak` is the first value of largest magnitude. For a block that holds NaN, pass infinity as `high` and `peak`.
    """
    origin = where(has_minimum != 0, low, ZERO)
    if has_minimum:
        scale = absolute(high - low) / F((1 << bits) - 1)
    else:
        scale = absolute(peak) / F(127) if bits == 8 else peak / -block_zero_point(bits, has_minimum)
    stored_scale, stored_minimum = round_half(scale), round_half(origin)
    fits = (absolute(stored_scale) < F(65536)) & (absolute(stored_minimum) < F(65536))
    inverse = where(fits, where(scale == ZERO, ZERO, ONE / scale), INFINITY)
    return where(fits, origin, ZERO), inverse, where(fits, stored_scale, INFINITY), where(fits, stored_minimum, ZERO)


@inline
def block_code(x: Real, origin: Real, inverse: Real, bits: int, has_minimum: int) -> Real:
    exact = (x - origin) * inverse
    if bits == 8:
        code = truncate(exact) + truncate((exact - truncate(exact)) * TWO) + ZERO  # a code is never -0
    else:
        code = minimum(F((1 << bits) - 1), truncate(exact + (block_zero_point(bits, has_minimum) + HALF)))
    return where(absolute(inverse) < INFINITY, code, ZERO)


@inline
def block_value(code: Real, stored_scale: Real, stored_minimum: Real, bits: int, has_minimum: int) -> Real:
    value = (code - block_zero_point(bits, has_minimum)) * (stored_scale if absolute(stored_scale) < INFINITY else NAN)
    return value + stored_minimum if has_minimum else value
