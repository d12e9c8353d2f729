"""The ops. Each is one record: its NumPy reference, shapes, gradient and role in quantization."""

from minqat.ops import (
    attention,
    blocks,
    codes,
    dense,
    dynamic,
    elementwise,
    floats,
    images,
    lstm,
    movement,
    normalize,
    ranges,
    rounding,
    training,
)

__all__ = [
    "attention",
    "blocks",
    "codes",
    "dense",
    "dynamic",
    "elementwise",
    "floats",
    "images",
    "lstm",
    "movement",
    "normalize",
    "ranges",
    "rounding",
    "training",
]
