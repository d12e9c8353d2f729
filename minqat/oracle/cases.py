"""Test vectors. Rows that are easy to read come first and are the same for every seed; seeded ones follow.

Rows that share their parameters are next to each other, so that a per-tensor quantizer can take them in one call.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.ops.blocks import BLOCK
from minqat.oracle.counterexamples import Ends, separating_rows, symmetries, table
from minqat.oracle.dialects import Dialect, dialects
from minqat.oracle.dialects import dialect as find_dialect
from minqat.oracle.layout import Columns, as_stored, expected_name, joined
from minqat.oracle.rules import predict

GRIDS = ("int8", "uint8", "int8-narrow", "int4", "uint4", "int16", "uint16")
_HUGE = np.array([300, 4e4, 7e4, 1e6, 3e9, 5e9, 1e12, 1e19, 3e38])  # past 8, 16, 32 and 64 bits
_DOT_LENGTH = 64


def vectors(
    op: str, dialect: str | Dialect | None = None, seed: int = 0, grids: Sequence[str] | None = None
) -> Columns:
    """The input columns of an op, and a dialect's answers in `expected` columns. The inputs suit every dialect."""
    speaker, inputs = find_dialect(op, dialect), cases(op, seed, grids)
    answers = as_stored(op, predict(op, inputs, speaker.choices))
    return as_stored(op, inputs) | {expected_name(name): column for name, column in answers.items()}


def cases(op: str, seed: int = 0, grids: Sequence[str] | None = None) -> Columns:
    pairs = list(itertools.combinations(dialects(op), 2))
    rng = generator(seed)
    if op in ("block", "dot"):
        if grids:
            raise MinqatError(f"The codes of {op} are fixed, so it takes no grid.")
        return joined(_block(rng) if op == "block" else _dot(rng))
    ends = list(dict.fromkeys(map(_ends, [grids] if isinstance(grids, str) else grids or GRIDS)))
    fixed, seeded = _MAKERS[op]
    shares = [max(1, 8 // len(ends)) * (2 if qmax - qmin == 255 else 1) for qmin, qmax in ends]
    return joined(
        [
            *(separating_rows(*pair, ends[0]) for pair in pairs),
            *(rows for grid in ends for rows in fixed(grid)),
            *(rows for grid, share in zip(ends, shares) for rows in seeded(rng, grid, share)),
        ]
    )


def generator(seed: int) -> Generator:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise MinqatError(f"The seed must be a whole number that is not negative, not {seed!r}.")
    return np.random.default_rng(seed)


def _ends(grid: str) -> Ends:
    match = re.fullmatch(r"(u?)int([2-9]|1[0-6])(-narrow)?", str(grid))
    if not match:
        raise MinqatError(f"There is no grid {grid!r}. Name one like int8, uint4 or int8-narrow, of 2 to 16 bits.")
    qmax = 2 ** (int(match[2]) - (not match[1])) - 1
    return qmax - 2 ** int(match[2]) + 1 + bool(match[3]), qmax


def _beside(values: Array, reach: int = 1) -> Array:
    """Each value as float32 and its neighbours on both sides, along a new last axis. 0 has no neighbours."""
    nearest = np.asarray(values + 0.0, np.float32)[..., None]
    moves = np.arange(-reach, reach + 1, dtype=np.int32) * (nearest != 0)
    return (nearest.view(np.int32) + moves).view(np.float32)


def _scales(rng: Generator, count: int, low: float = -3, high: float = 0.5) -> Array:
    return (10.0 ** rng.uniform(low, high, (count, 1))).astype(np.float32).astype(np.float64)


def _zero_points(grid: Ends) -> Array:
    qmin, qmax = grid
    return np.unique(np.clip([0, qmin, qmax, (qmin + qmax + 1) // 2 + 1, qmin + (qmax - qmin) // 4], *grid))[:, None]


def _landmarks(grid: Ends, zero_point: Array) -> Array:
    """Positions in steps from zero: about zero, then about both ends. A row for each zero point."""
    near_zero = np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2.5, -0.25, -0.5, -0.75, -1, -1.5, -2.5]) + 0 * zero_point
    about = np.array([-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2])
    return np.hstack([near_zero, *(end - zero_point + about for end in grid)])


def _quantize_fixed(grid: Ends) -> Iterator[Columns]:
    zero_point = _zero_points(grid)
    beside_ties = _beside(np.array([0.5, -0.5, 1.5, -2.5]))[:, ::2].ravel()
    others = np.hstack([beside_ties, _HUGE, -_HUGE]) + 0 * zero_point
    yield table("quantize", np.hstack([_landmarks(grid, zero_point), others]), 1, zero_point, *grid)
    # Even in float64, 49 * (1 / 49) is not 1.
    yield table("quantize", 49 * np.array([0.5, 1.5, -0.5, -1.5]), 49, (sum(grid) + 1) // 2, *grid)
    yield table("quantize", [0, 4, -4, 3e38, -3e38], np.float32(4 / grid[1]), max(grid[0], 0), *grid)


def _quantize_seeded(rng: Generator, grid: Ends, share: int) -> Iterator[Columns]:
    scale, zero_point = _scales(rng, 4 * share), rng.integers(*grid, (4 * share, 1), endpoint=True)
    ties = rng.integers(grid[0] - 1, grid[1], (len(scale), 14), endpoint=True) + 0.5 - zero_point
    ties = np.hstack([ties, rng.integers(-3, 3, (len(scale), 2)) + 0.5])
    anywhere = (rng.uniform(-0.1, 1.1, (len(scale), 16)) * (grid[1] - grid[0]) + grid[0] - zero_point) * scale
    x = np.hstack([_beside(ties * scale).reshape(len(scale), -1), anywhere])
    yield table("quantize", x, scale, zero_point, *grid)


def _ste_seeded(rng: Generator, grid: Ends, share: int) -> Iterator[Columns]:
    scale, zero_point = _scales(rng, 16 * share), rng.integers(*grid, (16 * share, 1), endpoint=True)
    edges = (np.array([grid[0] - 0.5, grid[0], grid[1], grid[1] + 0.5]) - zero_point) * scale
    anywhere = (rng.uniform(-0.5, 1.5, (len(scale), 4)) * (grid[1] - grid[0]) + grid[0] - zero_point) * scale
    yield table("ste", np.hstack([_beside(edges).reshape(len(scale), -1), anywhere]), scale, zero_point, *grid)


def _qparams_fixed(grid: Ends) -> Iterator[Columns]:
    steps = grid[1] - grid[0]
    ranges = [(0, 5), (-3, 1), (0, 1), (-1, 0), (-1, 1), (-1, 0.5), (0.5, 2.5), (-2.5, -0.5), (5, 5), (-5, -5)]
    ranges += [(0, 0), (0, 1e-12), (-1e-9, 2e-9), (-1e-6, 0), (-1e30, 3e30), (-0.5, steps - 0.5), (-1.5, steps - 1.5)]
    yield table("qparams", *np.transpose(ranges), *grid, np.c_[symmetries(grid)])


def _tied_ranges(rng: Generator, steps: int, count: int) -> tuple[Array, Array]:
    """Ranges that put zero on or beside a tie between two codes."""
    scale, below = _scales(rng, count), rng.integers(0, steps, (count, 1)) + 0.5
    scale[::2] = 2.0 ** np.round(np.log2(scale[::2]))
    low, high = np.broadcast_arrays(_beside(-below * scale)[:, 0], (steps - below) * scale)
    return low.ravel(), high.ravel()


def _qparams_seeded(rng: Generator, grid: Ends, share: int) -> Iterator[Columns]:
    yield table("qparams", *_tied_ranges(rng, grid[1] - grid[0], 20 * share), *grid, 0)
    ends = np.sort(rng.standard_normal((24 * share, 2)) * _scales(rng, 24 * share, -3, 3))
    yield table("qparams", *ends.T, *grid, np.c_[symmetries(grid)])


def _requantize_fixed(grid: Ends) -> Iterator[Columns]:
    zero_point = _zero_points(grid)
    huge = np.array([2000, 2e5, 3e5, 1e7, 2**31 - 1])
    acc = np.hstack([4 * _landmarks(grid, zero_point), np.hstack([huge, -huge, -(2**31)]) + 0 * zero_point])
    yield table("requantize", acc, 1, 1, 4, zero_point, *grid)
    for output_scale in (0.4, 1, 2):  # multipliers that need a left shift, or none
        yield table("requantize", np.arange(-5, 6), 1, 1, output_scale, (sum(grid) + 1) // 2, *grid)


def _requantize_seeded(rng: Generator, grid: Ends, share: int) -> Iterator[Columns]:
    count, steps = 6 * share, grid[1] - grid[0]
    sa, sw, zero_point = _scales(rng, count, -2, 0), _scales(rng, count, -3, 0), rng.integers(*grid, (count, 1))
    # A large multiplier shows double rounding. A tiny one puts acc * M close enough to a tie to show M's precision.
    tiny = rng.uniform(0, 7, (count, 1)) + np.log2(steps + 1) - 30
    multiplier = 2.0 ** np.where(np.arange(count)[:, None] % 3, tiny, rng.uniform(-6, -1, (count, 1)))
    so = (sa * sw / multiplier).astype(np.float32)
    ties = rng.integers(grid[0] - 1, grid[1], (count, 10), endpoint=True) + 0.5 - zero_point
    acc = np.rint(ties / (sa * sw / so))[..., None] + [-1, 0, 1]
    anywhere = np.rint((rng.uniform(*grid, (count, 10)) - zero_point) / multiplier)
    yield table("requantize", np.hstack([acc.reshape(count, -1), anywhere]), sa, sw, so, zero_point, *grid)


def _nudged_fixed(grid: Ends) -> Iterator[Columns]:
    bits = (grid[1] - grid[0]).bit_length()
    steps = 2**bits - 1
    below = np.array([[0], [0.5], [1], [1.25], [1.5], [2.5], [steps]])  # where s is 1
    x = np.hstack([_landmarks((0, steps), np.floor(below)), np.array([3e9, -3e9, 3e38, 0.49999997]) + 0 * below])
    yield table("nudged", x, 0 - below, steps - below, bits)
    low, high = np.transpose([(-1, 1), (-3, 1), (0.5, 2.5), (-2.5, -0.5), (0, 0)])[..., None]
    yield table("nudged", [0, 0.5, 1.5, 2.5, -0.5, -2.5, 4], low, high, bits)


def _nudged_seeded(rng: Generator, grid: Ends, share: int) -> Iterator[Columns]:
    bits = (grid[1] - grid[0]).bit_length()
    steps, tied = 2**bits - 1, _tied_ranges(rng, 2**bits - 1, 2 * share)
    low = np.vstack([tied[0][:, None], -_scales(rng, 4 * share, -2, 1)])
    high = np.vstack([tied[1][:, None], _scales(rng, 4 * share, -2, 1)])
    scale = (high - low) / steps
    ties = (rng.integers(0, steps, (len(low), 6)) + 0.5 - np.rint(-low / scale)) * scale
    anywhere = np.hstack([rng.uniform(0, 1, (len(low), 4)), [[-0.1, 1.1]] * len(low)]) * (high - low) + low
    yield table("nudged", np.hstack([_beside(ties).reshape(len(low), -1), anywhere]), low, high, bits)


def _padded(rows: Sequence[Sequence[float]], length: int) -> Array:
    return np.array([[*row, *[0] * (length - len(row))] for row in rows], np.float64)


def _block(rng: Generator) -> Iterator[Columns]:
    simple: list[Sequence[float]] = [[], [1], [-1], [0, 1], [8, -8], [-8, 8], [1, -0.97], [5] * BLOCK, [-5] * BLOCK]
    simple += [[1e-9, -3e-10], [1e-4, 3e-5], [6e4, -2e4], range(BLOCK), range(1, BLOCK + 1)]
    halves = [0.25, 0.5, 0.75, 1.5, 2.5, 0.49999997]
    for top in (8, 16, 127, 15, 31):  # each makes d = 1 in one format
        simple += [[top, sign * half] for half in halves for sign in (1, -1)]
    yield table("block", _padded(simple, BLOCK))
    for low, high in ((-8, 8), (-16, 16), (-127, 127), (0, 15), (0, 31)):
        scale = _scales(rng, 40)
        start = rng.integers(-high, 2, scale.shape) * (low == 0)
        codes = rng.integers(low, high, (len(scale), 10)) * (np.arange(10) > 0)  # only beside 0 does adding 0.5 round
        ties = _beside((codes + 0.5 + start) * scale).reshape(len(scale), -1)
        x = np.hstack([(low + start) * scale, (high - (low < 0) + start) * scale, ties])
        yield table("block", rng.permuted(x * rng.choice([-1, 1], scale.shape), axis=1) + 0.0)
    yield table("block", rng.standard_normal((48, BLOCK)) * _scales(rng, 48, -6, 3))


def _dot(rng: Generator) -> Iterator[Columns]:
    full, last = _DOT_LENGTH, [0] * (_DOT_LENGTH - 1)
    pairs = [([], []), ([1], [1]), ([1], [-1]), ([200], [1]), ([100], [100]), ([255], [-128]), ([*last, 1], [*last, 1])]
    pairs += [([255, 255], [127, 127]), ([255, 255], [-128, -128]), ([255, 0, 255], [127, 0, 127])]
    pairs += [([255, 191], [127, 2]), ([255, 192], [127, 2]), ([255] * 4, [127, 127, -127, -127])]
    pairs += [([255] * full, [127] * full), ([255] * full, [-128] * full), ([255] * full, [127, -128] * (full // 2))]
    yield table("dot", *(_padded(vectors, full) for vectors in zip(*pairs)))
    for a, b in (((0, 4), (-2, 3)), ((0, 128), (-64, 64)), ((0, 256), (-128, 128)), ((200, 256), (100, 128))):
        yield table("dot", rng.integers(*a, (60, full)), rng.integers(*b, (60, full)))


_MAKERS = {
    "quantize": (_quantize_fixed, _quantize_seeded),
    "ste": (_quantize_fixed, _ste_seeded),
    "qparams": (_qparams_fixed, _qparams_seeded),
    "requantize": (_requantize_fixed, _requantize_seeded),
    "nudged": (_nudged_fixed, _nudged_seeded),
}
