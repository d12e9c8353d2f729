"""Kernels of the integer ops. They give the references' bits.

A kernel with `Items` runs on int32 where the op's proved bounds allow it, and otherwise on int64. One with `Codes`
takes them as bytes or as int16: see `codes`. `network` runs a whole model.
"""

from minqat.kernels.cpu.integer import (
    attention,
    conv,
    dense,
    elementwise,
    gru,
    lstm,
    network,
    normalize,
    patches,
    softmax,
)

__all__ = ["attention", "conv", "dense", "elementwise", "gru", "lstm", "network", "normalize", "patches", "softmax"]
