"""Damaging ONNX and TFLite files, in their structure more often than in their weights."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

import minqat as mq

NUMBERS = [0, 1, -1, 2, 3, -2, 7, 255, 1000, 65536, 2**24, 2**31 - 1, -(2**31)]


def mutated(path, rng):
    content, kind = bytearray(path.read_bytes()), rng.integers(10)
    if kind == 0:
        return content[: rng.integers(len(content))]
    if kind > 4 and path.suffix == ".onnx":
        return _with_a_changed_field(onnx.load(path), rng).SerializeToString()
    words = np.frombuffer(content, "<i4", len(content) // 4)
    small = np.flatnonzero((words > -1000) & (words < 1 << 20) & (words != 0))  # sizes, indices and offsets
    for _ in range(rng.integers(1, 4)):
        if kind > 2 and small.size:
            words[rng.choice(small)] = rng.choice(NUMBERS)
        else:
            content[rng.integers(len(content))] = rng.integers(256)
    return content


def _with_a_changed_field(model, rng):
    def pick(items):
        return items[rng.integers(len(items))]

    graph, number, kind = model.graph, int(rng.choice(NUMBERS)), rng.integers(6)
    node, attributes = pick(graph.node), [each for node in graph.node for each in node.attribute]
    whole = [each for each in (*graph.initializer, *(each.t for each in attributes)) if each.data_type == 7]
    if kind == 0 and attributes:
        attribute = pick(attributes)
        attribute.i, attribute.f = number, number
        attribute.ints[:] = [number if rng.integers(2) else each for each in attribute.ints]
    elif kind <= 2 and whole:
        values = numpy_helper.to_array(tensor := pick(whole))
        changed = np.where(rng.integers(2, size=values.shape), values, number)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    elif kind == 3:
        pick(pick(graph.input).type.tensor_type.shape.dim).dim_value = number
    elif kind == 4 and node.input:
        node.input[rng.integers(len(node.input))] = pick(["", *pick(graph.node).input])
    else:
        node.op_type = pick(graph.node).op_type
    return model


def use(path):
    """Imports a file and, unless its inputs have become huge, runs it."""
    model = mq.import_model(path)
    shapes = [(2, *(size or 3 for size in shape)) for shape in model.input_shapes]
    if sum(map(math.prod, shapes)) < 1 << 18:
        with mq.no_grad():
            model(*map(np.ones, shapes, model.input_dtypes))
