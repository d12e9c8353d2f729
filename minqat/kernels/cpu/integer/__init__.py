"""Kernels of the integer ops. They give the references' bits.

A kernel with `Items` runs on int32 where the op's proved bounds allow it, and otherwise on int64.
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
