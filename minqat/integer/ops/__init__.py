"""The integer ops. Each is an op record like the float ones, beside the function that derives its constants.

An op takes int16 codes. Its attributes are `grids` (of its inputs), `out` (its result's), and arrays: int64, but
for a weight, which is held as narrowly as it is stored.
"""

from minqat.integer.ops import conv, dense, elementwise, gru, lstm, normalize, patches

__all__ = ["conv", "dense", "elementwise", "gru", "lstm", "normalize", "patches"]
