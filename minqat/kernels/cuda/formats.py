"""Kernels of the narrow floats, of microscaling and of ggml's blocks. A block of 32 values is one warp."""

from __future__ import annotations

from minqat.kernels.cuda.intrinsics import WARP, exchange, present, split, thread
from minqat.kernels.cuda.kernel import BytesOut, Floats, FloatsOut, Kernel
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.threads import position, team_maximum
from minqat.kernels.format_formulas import (
    block_code,
    block_grid,
    block_value,
    fake_quant_float,
    micro_grid,
    micro_value,
    peak_magnitude,
)
from minqat.kernels.formulas import INFINITY, ONE, ZERO, Real
from minqat.kernels.primitives import absolute, inline, maximum
from minqat.ops.blocks import BLOCK, BLOCK_FORMATS
from minqat.ops.floats import FLOAT_FORMATS
from minqat.ops.microscaling import MICRO_FORMATS

assert BLOCK == WARP


@Kernel
def _fake_float(
    block: int, x: Floats, scales: Floats, on: Floats, y: FloatsOut, inside: BytesOut,
    size: int, inner: int, epsilon: float, smallest_normal: float, largest: float,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        scale = scales[split(at, inner)[0]] if present(scales) else ONE
        y[at], inside[at] = (
            fake_quant_float(x[at], scale, epsilon, smallest_normal, largest) if on[0] else (x[at], True)
        )


@launches("fake_float")
def fake_float(program: Program, x: DeviceArray, grid: DeviceArray | None, *buffers: DeviceArray, format: str) -> None:
    channels, (mantissa_bits, *limits) = 1 if grid is None else grid.shape[1], FLOAT_FORMATS[format]
    program.spread(_fake_float, x.size, x, grid, *buffers, x.size, x.size // channels, 2.0**-mantissa_bits, *limits)


@Kernel
def _fake_microscaled(
    block: int, x: Floats, grid: Floats, on: Floats, y: FloatsOut,
    size: int, team: int, epsilon: float, smallest_normal: float, largest: float, zero: float,
) -> None:  # fmt: skip
    at = position(block)
    value = x[at] if at < size else ZERO  # the last warp may be half full, and all its lanes must exchange
    peak = team_maximum(peak_magnitude(value), team)
    if at < size:
        factor, scale = micro_grid(peak, grid[0] if present(grid) else ONE, present(grid), largest)
        y[at] = micro_value(value, factor, scale, (epsilon, smallest_normal, largest, zero)) if on[0] else value


@launches("fake_microscaled")
def fake_microscaled(program: Program, x: DeviceArray, *buffers: DeviceArray | None, format: str) -> None:
    layout = MICRO_FORMATS[format]
    program.spread(_fake_microscaled, x.size, x, *buffers, x.size, layout.block, *layout.constants)


@inline
def _in_order(value: Real, distance: int) -> tuple[Real, Real]:
    """This lane's value and its partner's, with the earlier lane's first."""
    other = exchange(value, distance)
    return (other, value) if thread() & distance else (value, other)


@Kernel
def _fake_blocks(block: int, x: Floats, on: Floats, y: FloatsOut, size: int, bits: int, has_minimum: int) -> None:
    at = position(block)
    if at < size:  # true of whole warps
        value = x[at]
        low = high = peak = value if value == value else INFINITY
        for level in range(5):  # near lanes first, so that a tie goes to the first value of the block
            distance = 1 << level
            lows, peaks = _in_order(low, distance), _in_order(peak, distance)
            low = lows[1] if lows[1] < lows[0] else lows[0]
            peak = peaks[1] if absolute(peaks[1]) > absolute(peaks[0]) else peaks[0]
            high = maximum(high, exchange(high, distance))
        origin, inverse, scale, minimum = block_grid(low, high, peak, bits, has_minimum)
        code = block_code(value, origin, inverse, bits, has_minimum)
        y[at] = block_value(code, scale, minimum, bits, has_minimum) if on[0] != ZERO else value


@launches("fake_blocks")
def fake_blocks(program: Program, x: DeviceArray, *buffers: DeviceArray, format: str) -> None:
    program.spread(_fake_blocks, x.size, x, *buffers, x.size, *BLOCK_FORMATS[format])
