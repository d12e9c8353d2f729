"""Values on which microscaled formats can go wrong."""

import ml_dtypes
import numpy as np

from minqat.ops.microscaling import MICRO_FORMATS

MX_FORMATS = [name for name in MICRO_FORMATS if name != "nvfp4"]


def magnitudes(format):
    """Every element that is not negative, in the order of its bits."""
    layout = MICRO_FORMATS[format]
    if format == "mxint8":
        return np.arange(128, dtype=np.float32) / 64
    values = np.arange(2 ** (layout.bits - 1), dtype=np.uint8).view(getattr(ml_dtypes, layout.dtype)).astype(np.float32)
    return values[np.isfinite(values)]


def edge_blocks(format):
    """Rows of 32 with a scale of 1: each element, each tie and its neighbours, zeros, and values that saturate."""
    values = magnitudes(format)
    ties, top = (values[:-1] + values[1:]) / 2, np.float32(2 * MICRO_FORMATS[format].largest_power)
    beyond = np.linspace(values[-1], top, 9, endpoint=False, dtype=np.float32)
    edges = np.concatenate(
        [values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond, np.float32([1e-45])]
    )
    edges = np.concatenate([edges, -edges])
    rows = np.resize(edges, (-(-len(edges) // 15), 15))
    return np.tile(np.hstack([rows, np.full((len(rows), 1), values[-1])]), 2)
