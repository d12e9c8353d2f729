"""The `cuda` device: numba.cuda kernels, merged into few launches and replayed as one CUDA graph.

Only `driver` and `blas` import NVIDIA's packages, and only once a GPU is opened.
"""

from minqat.kernels.cuda import (
    attention,
    batch_norm,
    conv,
    dense,
    elementwise,
    formats,
    gru,
    integer,
    lstm,
    movement,
    normalize,
    pooling,
    ranges,
    rounding,
    training,
)
from minqat.kernels.cuda.backend import CudaBackend

__all__ = [
    "CudaBackend",
    "attention",
    "batch_norm",
    "conv",
    "dense",
    "elementwise",
    "formats",
    "gru",
    "integer",
    "lstm",
    "movement",
    "normalize",
    "pooling",
    "ranges",
    "rounding",
    "training",
]
