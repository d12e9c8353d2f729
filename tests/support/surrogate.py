"""A smooth stand-in for an op that rounds, whose true derivative is the straight-through estimator.

It is the op's own reference, in which each `np.rint` adds the residual that it had at one point, and each `np.clip`
keeps the choice that it made there. No gradient rule has a part in it.
"""

from unittest import mock

import numpy as np

RINT, CLIP = np.rint, np.clip


class Surrogate:
    def __init__(self, op, arrays, attrs):
        self._op, self._attrs = op, attrs
        self.residuals = []  # for each call of np.rint
        self.sides = []  # for each call of np.clip: where it was below its limits, and where above

        def rint(x):
            self.residuals.append(RINT(x) - x)
            return RINT(x)

        def clip(x, low, high):
            self.sides.append((x < low, x > high))
            return CLIP(x, low, high)

        self._evaluate(arrays, rint, clip)

    def __call__(self, arrays):
        residuals, sides = iter(self.residuals), iter(self.sides)
        return self._evaluate(
            arrays, lambda x: x + next(residuals), lambda x, low, high: np.select(next(sides), [low, high], x)
        )

    def _evaluate(self, arrays, rint, clip):
        with mock.patch.multiple(np, rint=rint, clip=clip):
            return self._op.evaluate(*arrays, **self._attrs)[: self._op.results]
