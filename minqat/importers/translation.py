"""From a program and the shapes of its inputs to a graph that takes any number of samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from minqat.core.device import CPU
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph, capture
from minqat.core.op import Shape, Spec
from minqat.core.rewrite import subgraph
from minqat.core.tape import setting
from minqat.core.tensor import Tensor
from minqat.importers.foreign import blaming, dotted
from minqat.importers.program import Program
from minqat.importers.values import (
    REAL,
    Batch,
    MixingError,
    Operand,
    Value,
    beside,
    for_each_sample,
    require_small,
)
from minqat.ops.common import require
from minqat.runtime.agreement import disagreement

_CAPTURED_BATCH = 2  # any size but 1, which is a weight's


class Translated(NamedTuple):
    graph: Graph  # each of its inputs and outputs has the samples on axis 0
    shapes: list[Shape]  # of the source's outputs
    moved: list[str]  # the outputs whose axis 0 is not the batch in the source


def translate(
    program: Program, weights: Mapping[str, Tensor], samples: Sequence[Spec], batch: int | None
) -> Translated:
    """Runs the source on `batch` samples with these specs. With None, a sample is a whole input of the source's."""
    shapes: list[Shape] = []
    moved: list[str] = []

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = [_input(program, index, tensor, batch) for index, tensor in enumerate(tensors)]
        outputs = []
        for name, x in zip(program.outputs, program.run(inputs, weights)):
            with blaming(f"Output {name!r:.80}"), setting(scope=dotted(name)):
                tensor, is_moved = _output(x, inputs, batch)
            outputs.append(tensor)
            shapes.append(x.shape)
            moved.extend([name] * is_moved)
        return tuple(outputs)

    specs = [Spec((_CAPTURED_BATCH, *shape), dtype) for shape, dtype in samples]
    device = next((weight.device for weight in weights.values()), CPU)
    return Translated(subgraph(capture(function, specs, device)), shapes, moved)


def translate_open_batch(program: Program, weights: Mapping[str, Tensor], samples: Sequence[Spec]) -> Translated:
    """For a source that takes any batch size. It must do the same to a sample at each."""
    try:
        first = translate(program, weights, samples, 2)
        second = translate(program, weights, samples, 3)
    except MixingError:
        if _runs_whole(program, weights, samples):
            raise
    except MinqatError:
        pass
    else:
        if where := disagreement(first.graph, second.graph):
            raise MixingError(f"At {where}, what it computes depends on the batch size.")
        return first
    return translate(program, weights, samples, 1)  # exporters often leave the batch open, but build a 1 in


def _runs_whole(program: Program, weights: Mapping[str, Tensor], samples: Sequence[Spec]) -> bool:
    try:
        translate(program, weights, [Spec((3, *shape), dtype) for shape, dtype in samples], None)
    except MinqatError:
        return False
    return True


def _input(program: Program, index: int, tensor: Tensor, batch: int | None) -> Value:
    port, shape = program.inputs[index], tensor.shape[1:] if batch is None else (batch, *tensor.shape[1:])
    x = Value.of(tensor, shape, Batch(0, 1, batch) if batch and batch > 1 else None)
    dtype = port.dtype if port.dtype.kind in "biu" and port.name not in program.quantized else REAL
    if port.name not in program.counts:
        return replace(x, dtype=dtype)
    require_small(program.counts[port.name])
    return replace(x, table=np.arange(program.counts[port.name]).astype(dtype), dtype=dtype)


def _output(result: Operand, inputs: Sequence[Value], batch: int | None) -> tuple[Tensor, bool]:
    """(samples, ...), and whether the source has them elsewhere."""
    x = result
    require(x.size, "It holds no values.")
    if not isinstance(x, Value) or not x.varies:
        if batch and batch > 1 and x.shape[:1] != (batch,):
            raise MixingError("It does not depend on the inputs.")
        x = beside(x, inputs[0].batch)
    x = x.real().repeated(range(x.ndim))
    sizes, axis = list(x.sample), x.batch.axis if x.batch else None
    if batch == 1 and 1 in sizes:
        axis = sizes.index(1)
    is_alone = axis is not None and sizes[axis] == 1
    if axis is not None and is_alone:
        del sizes[axis]
    tensor = x.arranged(range(x.ndim), sizes)
    tensor = tensor if x.varies else for_each_sample(tensor, inputs[0].real().tensor)
    return tensor, batch is not None and not (is_alone and axis == 0)
