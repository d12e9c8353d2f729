"""Random grids, codes and weights for the ops' samples."""

import numpy as np

from minqat.core.op import Array
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import CODE


def random_grid(
    rng: np.random.Generator, bits: int, span: float = 6, groups: int = 1, rectified: bool = False
) -> QParams:
    half = 2 ** (bits - 1)
    scales = (span * rng.uniform(0.7, 1.4, groups) / (2 * half)).astype(np.float32)
    return QParams(
        tuple(scales.tolist()), tuple(rng.integers(-half // 2, half // 2, groups).tolist()), -half, half - 1, rectified
    )


def random_codes(rng: np.random.Generator, grid: QParams, *shape: int) -> Array:
    """With more than their share at both ends of the grid."""
    margin = (grid.qmax - grid.qmin) // 8
    return np.clip(rng.integers(grid.qmin - margin, grid.qmax + margin + 1, shape), grid.qmin, grid.qmax).astype(CODE)
