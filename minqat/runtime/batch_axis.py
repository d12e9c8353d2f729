"""The proof that running a function on equal micro-batches gives what the whole batch would.

It has two halves. The function must record the same graph at both sizes, which rules out anything that its Python
does with the batch size. And the record of each op must say how its results for the micro-batches make up that of the
whole batch. Where either fails, the batch runs whole.
"""

from __future__ import annotations

import numpy as np

from minqat.core.graph import Graph
from minqat.core.op import Array, Shape
from minqat.core.reports import MICRO_BATCH
from minqat.core.rules import Part
from minqat.core.tensor import Tensor
from minqat.runtime.agreement import RESULT, disagreement, same_values


def split_obstacle(whole: Graph, piece: Graph, returns_mean: bool = False) -> str | None:
    """Why a batch cannot be run as micro-batches of the size of `piece`, if it cannot. It is a clause for a message.

    The outputs must be rows of the batch or, with `returns_mean`, a mean over it. Either may also be constant.
    """
    count = len(whole.inputs[0]) // len(piece.inputs[0])

    def joined(shape: Shape) -> Shape:
        return (count * shape[0], *shape[1:]) if shape else (-1,)

    def same_or_repeated(of_whole: Array, of_piece: Array) -> bool:
        """A constant such as `np.zeros((len(x), 8))` is rows of the batch, which happen to be alike."""
        repeats = of_whole.shape == joined(of_piece.shape)
        return same_values(of_whole, np.concatenate([of_piece] * count) if repeats else of_piece)

    parts = dict.fromkeys([MICRO_BATCH.key, *(tensor.key for tensor in whole.inputs)], Part.ROWS)

    def part_of(of_whole: Tensor | None, of_piece: Tensor | None) -> Part:
        if of_whole is None or of_piece is None:
            return Part.SHARED
        return parts.get(of_whole.key, Part.SHARED if of_whole.shape == of_piece.shape else Part.ROWS)

    name = disagreement(whole, piece, same_or_repeated)
    if name not in (None, RESULT):
        return f"{name} depends on the batch size"
    for node, twin in zip(whole.needed(), piece.needed()):
        given = list(map(part_of, node.inputs, twin.inputs))
        part: Part | None = Part.SHARED
        if any(each is not Part.SHARED for each in given):
            part = node.op.batch_axis(node, given) if node.op.batch_axis else None
        shapes = [joined(output.shape) if part is Part.ROWS else output.shape for output in twin.outputs]
        # What is made of constants alone is computed once, and so would be counted once.
        undercounted = part is Part.SUM and not piece.is_batched(twin.outputs[0])
        if part is None or undercounted or shapes != [output.shape for output in node.outputs]:
            return f"{node.name} mixes samples"
        if part is Part.MEAN and not returns_mean:
            return f"{node.name} mixes samples"
        parts.update((output.key, part) for output in node.outputs)
    for index, (result, twin_result) in enumerate(zip(whole.results(), piece.results())):
        part = part_of(result, twin_result)
        gathered = Part.MEAN if returns_mean else Part.ROWS
        if part is not Part.SHARED and not (
            part is gathered and index < len(whole.outputs) and piece.is_batched(twin_result)
        ):
            name = RESULT
    return name and f"{name} depends on the batch size"
