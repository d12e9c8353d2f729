"""Kernels of the integer ops. They give the references' bits.

Sums are int64, except products of 8-bit codes and 8-bit weights, which go through dp4a or the tensor cores.
"""

from minqat.kernels.cuda.integer import conv, dense, elementwise, gru, lstm, normalize, patches

__all__ = ["conv", "dense", "elementwise", "gru", "lstm", "normalize", "patches"]
