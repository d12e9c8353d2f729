"""Batches for distillation, each with the float model's forecast as its last array.

That forecast costs a third of a step. So a round of steps passes several times over the same batches, and the teacher
sees each only once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from minqat.core.op import Array

PASSES, BATCHES = 8, 32  # in a round
_ROUND = PASSES * BATCHES
Batch = tuple[Array, ...]


def lessons(
    batch_of: Callable[[int], Batch], teach: Callable[[Iterator[Batch]], Sequence[Array]], first: int, last: int
) -> Iterator[Batch]:
    """Those of steps `first` to `last`. Each depends only on its step, so a run that resumes meets the same ones."""
    taught: dict[int, Array] = {}
    for step in range(first, last):
        if (number := _number(step)) not in taught:
            coming = list(dict.fromkeys(map(_number, range(step, min(last, (step // _ROUND + 1) * _ROUND)))))
            taught = dict(zip(coming, teach(map(batch_of, coming))))
        yield (*batch_of(number), taught[number])


def _number(step: int) -> int:
    return step // _ROUND * BATCHES + step % BATCHES
