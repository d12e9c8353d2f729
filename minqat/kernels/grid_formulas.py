"""How the grids of one channel are found and stored, for every device.

`members` is a range of the channel's biases: all of them on the CPU, and one thread's share on the GPU.
"""

from typing import Any, TypeAlias

from minqat.kernels.formulas import TINY, ZERO, F, Real, choose_grid, larger, learned_grid, read_grid, scale_floor
from minqat.kernels.primitives import inline, maximum
from minqat.ops.ranges import KEY_SHIFT, KEYS, LOWEST_KEY
from minqat.ops.weight_grids import BIAS_LIMIT

Biases: TypeAlias = Any  # (values, the input's grids, their own grids, their count, the count of input grids)
_BIAS_CODES = F(1.5 * BIAS_LIMIT)


@inline
def histogram_place(bits: int) -> int:
    """Where in its channel's counts a float32 with these bits belongs."""
    return min(max(((bits & 0x7FFFFFFF) >> KEY_SHIFT) - LOWEST_KEY, 0), KEYS - 1) + ((bits >> 31) & KEYS)


@inline
def write_grid(grids: Any, channel: int, channels: int, grid: Any) -> None:
    for row in range(5):
        grids[row * channels + channel] = grid[row]


@inline
def least_scale(biases: Biases, members: Any) -> Real:
    """The smallest weight scale at which all these biases fit."""
    values, input_grids, _, count, groups = biases
    floor = ZERO
    for i in members:
        floor = larger(floor, scale_floor(values[i], input_grids[i * groups // count]))
    return floor


@inline
def write_bias_grids(biases: Biases, members: Any, weight_grid: Any) -> None:
    _, input_grids, grids, count, groups = biases
    for i in members:
        step = maximum(TINY, input_grids[i * groups // count] * weight_grid[0])
        write_grid(grids, i, count, (step, ZERO, -_BIAS_CODES, _BIAS_CODES, weight_grid[4] * input_grids[4 * groups]))


@inline
def fitted_rows(below: Real, above: Real, floor: Real, qmin: int, qmax: int, symmetric: int, on: Real) -> Any:
    """A channel's five rows, from its negated minimum and its maximum."""
    scale, zero_point = choose_grid(-maximum(ZERO, below), maximum(ZERO, above), F(qmin), F(qmax), symmetric, floor)
    return scale, zero_point, F(qmin), F(qmax), on


@inline
def learned_rows(shifts: Any, start: Any, channel: int, channels: int, floor: Real, pace: Real, symmetric: int) -> Any:
    """A channel's five rows, and then the slopes of the first two."""
    grid = read_grid(start, channel, channels)
    stretch, slide = shifts[channel] * pace, shifts[channels + channel] * pace
    scale, zero_point, by_stretch, by_slide = learned_grid(stretch, slide, grid, larger(TINY, floor), symmetric)
    return (scale, zero_point, grid[2], grid[3], start[4 * channels + channel]), by_stretch, by_slide
