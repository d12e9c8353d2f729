"""One function for each integer op: it writes the layer's constants, and its call into minqat_ops.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Shape
from minqat.export.c.program import Program
from minqat.export.c.workspace import scratch
from minqat.formats.qparams import QParams
from minqat.integer.file import stored
from minqat.integer.fixed_point import CODE, Q12, table_spacing
from minqat.integer.ops.conv import split_window
from minqat.integer.ops.dense import accumulator_bound, centred_weight
from minqat.integer.steps import Step, Value

Fields = dict[str, Any]
Writer = Callable[[Program, Step], None]
WRITERS: dict[str, Writer] = {}


def writes(function: Writer) -> Writer:
    WRITERS[function.__name__.removeprefix("_")] = function
    return function


def _typed(step: Step, **dtypes: type) -> Fields:
    return {name: step[name].astype(dtype) for name, dtype in dtypes.items() if step.get(name) is not None}


def _scaling(step: Step) -> Fields:
    return _typed(step, multiplier=np.int32, shift=np.uint8)


def _one_scaling(step: Step) -> Fields:
    return {"multiplier": int(step["multiplier"]), "shift": int(step["shift"])}


def _rows(value: Value) -> Fields:
    return {"rows": math.prod(value.shape[:-1]), "width": math.prod(value.shape[-1:])}


def _weight(step: Step) -> Fields:
    codes, bits = stored("weight", step["weight"])
    zero = _typed(step, weight_zero=np.int16).get("weight_zero")
    return {"width": step["weight"].shape[-1], "bits": bits or 8 * codes.itemsize, "codes": codes, "zero": zero}


def _is_narrow(source: QParams, centred: Array) -> bool:
    """Whether mq_dot may work in 16 and 32 bits."""
    return max(source.reach, np.abs(centred).max()) < 2**15 and accumulator_bound(source, centred).max() < 2**31


def _lookup(table: Array, source: QParams) -> Fields:
    spacing = table_spacing(table, source)
    return {"rows": len(table), "length": table.shape[1], "spacing": spacing, "codes": table.astype(CODE)}


def _exponential(step: Step) -> Fields:
    table = step["exp_table"].astype(np.int32)
    return {"multiplier": int(step["score_multiplier"]), "shift": int(step["score_shift"]), "table": table}


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _view(shape: Shape, strides: Sequence[int]) -> Fields:
    """Outer axes that follow one another in memory are merged, so that a row is found with few divisions."""
    *outer, (width, step) = list(zip(shape, strides)) or [(1, 0)]
    merged: list[list[int]] = []
    for size, stride in reversed(outer):
        if merged and stride == math.prod(merged[-1]):
            merged[-1][0] *= size
        elif size > 1:
            merged.append([size, stride])
    axes = dict(zip(("sizes", "strides"), np.array(merged, np.uint32).T))
    return {"rows": math.prod(shape[:-1]), "width": width, "step": step, "axes": len(merged), **axes}


def _broadcast(value: Value, shape: Shape) -> Fields:
    padded = (1,) * (len(shape) - len(value.shape)) + value.shape
    return _view(shape, [stride * (size > 1) for size, stride in zip(padded, _strides(padded))])


@writes
def _constant(c: Program, step: Step) -> None:
    c.places[step.out] = c.array("codes", step["codes"].astype(CODE))


@writes
def _reshape(c: Program, step: Step) -> None:
    c.places[step.out] = c[step.inputs[0]]


@writes
def _transpose(c: Program, step: Step) -> None:
    (x,) = step.inputs
    view = _view(step.out.shape, [_strides(x.shape)[axis] for axis in step["axes"]])
    c.call("transpose", c.define("view", **view), x, step.out, x.tensor.dtype.itemsize)


@writes
def _slice(c: Program, step: Step) -> None:
    (x,), axis = step.inputs, step["axis"]
    rows, start = math.prod(x.shape[:axis]), f"{c[x]} + {step['start'] * _strides(x.shape)[axis]}"
    width = step.out.size // rows
    c.call("copy_rows", step.out, width, start, x.size // rows, rows, width, x.tensor.dtype.itemsize)


@writes
def _concat(c: Program, step: Step) -> None:
    rows, start = math.prod(step.out.shape[: step["axis"]]), 0
    for x in step.inputs:
        width, item = x.size // rows, x.tensor.dtype.itemsize
        c.call("copy_rows", f"{c[step.out]} + {start}", step.out.size // rows, x, width, rows, width, item)
        start += width


@writes
def _take(c: Program, step: Step) -> None:
    (x,), axis, indices = step.inputs, step["axis"], step["indices"].astype(np.int32)
    sizes = {"stacks": math.prod(x.shape[:axis]), "size": x.shape[axis], "width": _strides(x.shape)[axis]}
    layer = c.define("take_layer", **sizes, count=indices.size, indices=indices, zero=x.grid.zero_point[0])
    c.call("take", layer, x, step.out)


def _windows(step: Step) -> Fields:
    (x,), (window, _) = step.inputs, split_window(step.layer.constants)
    axes = zip(step.out.shape[1:3], x.shape[1:3], window.kernel, window.stride, window.padding, window.dilation)
    down, across = (dict(zip(("count", "size", "kernel", "stride", "padding", "dilation"), axis)) for axis in axes)
    return {"stacks": x.shape[0], "channels": x.shape[3], "down": down, "across": across}


@writes
def _max_pool(c: Program, step: Step) -> None:
    c.call("max_pool", c.define("windows", **_windows(step)), *step.inputs, step.out)


@writes
def _avg_pool(c: Program, step: Step) -> None:
    (x,), multiplier = step.inputs, step["multiplier"].astype(np.int32)
    scaling = {"multipliers": multiplier.size, "multiplier": multiplier, "shift": int(step["shift"])}
    layer = c.define("avg_pool_layer", windows=_windows(step), x=x.grid, out=step.out.grid, **scaling)
    c.call("avg_pool", layer, x, step.out)


@writes
def _patches(c: Program, step: Step) -> None:
    (x,), (stacks, *counts, channels, _) = step.inputs, step.out.shape
    axes = zip(counts, x.shape[2:], step["kernel"], step["stride"], step["padding"])
    down, across = (dict(zip(("count", "size", "kernel", "stride", "padding"), axis)) for axis in axes)
    fields = {"down": down, "across": across, "edge": step["edge"], "zero": x.grid.zero_point[0]}
    c.call("patches", c.define("patches_layer", stacks=stacks, channels=channels, **fields), x, step.out)


@writes
def _row_max(c: Program, step: Step) -> None:
    (x,) = step.inputs
    c.call("row_max", x, step.out, step.out.size, x.shape[-1])


def _products(step: Step) -> Fields:
    """A linear layer's members."""
    (x,), shape = step.inputs, step["weight"].shape
    sizes = {"rows": step.out.size // math.prod(shape[:-1]), "groups": math.prod(shape[:-2]), "outputs": shape[-2]}
    narrow = _is_narrow(x.grid, centred_weight(step["weight"], step.get("weight_zero")))
    constants = {"weight": _weight(step), **_typed(step, bias=np.int32), **_scaling(step)}
    return {**sizes, "narrow": narrow, "x": x.grid, "out": step.out.grid, **constants}


@writes
def _linear(c: Program, step: Step) -> None:
    c.call("linear", c.define("linear_layer", **_products(step)), *step.inputs, step.out, scratch(step))


@writes
def _conv(c: Program, step: Step) -> None:
    layer = c.define("conv_layer", windows=_windows(step), linear=_products(step))
    c.call("conv", layer, *step.inputs, step.out, scratch(step))


@writes
def _embedding(c: Program, step: Step) -> None:
    (indices,), sizes = step.inputs, np.array(step["sizes"], np.int32)
    counts = {"rows": indices.size // sizes.size, "columns": sizes.size, "sizes": sizes}
    layer = c.define("embedding_layer", **counts, out=step.out.grid, weight=_weight(step), **_scaling(step))
    c.statements.append(f"if (!{c.expression('embedding', layer, indices, step.out)}) return MINQAT_BAD_CATEGORY;")


@writes
def _weighted_sum(c: Program, step: Step) -> None:
    weights, values = step.inputs
    grids = {"weights": weights.grid, "values": values.grid, "out": step.out.grid}
    scaling = {"multiplier": step["multiplier"].astype(np.int32), "shift": int(step["shift"])}
    layer = c.define("weighted_sum_layer", **_rows(step.out), terms=weights.shape[-1], **grids, **scaling)
    c.call("weighted_sum", layer, weights, values, step.out, scratch(step))


@writes
def _matmul(c: Program, step: Step) -> None:
    a, b = step.inputs
    sizes = {"stacks": math.prod(a.shape[:-2]), "rows": a.shape[-2], "terms": a.shape[-1], "width": b.shape[-1]}
    layer = c.define("matmul_layer", **sizes, a=a.grid, b=b.grid, out=step.out.grid, **_one_scaling(step))
    c.call("matmul", layer, a, b, step.out)


@writes
def _sum(c: Program, step: Step) -> None:
    (x,), axis = step.inputs, step["axis"]
    sizes = {"stacks": math.prod(x.shape[:axis]), "terms": x.shape[axis], "width": _strides(x.shape)[axis]}
    c.call("sum", c.define("matmul_layer", **sizes, b=x.grid, out=step.out.grid, **_one_scaling(step)), x, step.out)


def _pair(c: Program, step: Step, multiplier: Array) -> None:
    a, b, out = step.inputs[0], step.inputs[-1], step.out
    views = {"a_view": _broadcast(a, out.shape), "b_view": _broadcast(b, out.shape)}
    scaling = _scaling(step) | {"multiplier": multiplier.astype(np.int32)}
    layer = c.define("pair_layer", groups=step["shift"].size, a=a.grid, b=b.grid, out=out.grid, **views, **scaling)
    c.call(step.layer.op, layer, a, b, out)


@writes
def _add(c: Program, step: Step) -> None:
    _pair(c, step, np.pad(step["multiplier"], [(0, 2 - len(step.inputs)), (0, 0)]))


@writes
def _multiply(c: Program, step: Step) -> None:
    _pair(c, step, step["multiplier"])


@writes
def _divide(c: Program, step: Step) -> None:
    _pair(c, step, step["multiplier"])


@writes
def _table(c: Program, step: Step) -> None:
    (x,) = step.inputs
    layer = c.define("table_layer", **_rows(x), qmin=x.grid.qmin, table=_lookup(step["table"], x.grid))
    c.call("table", layer, x, step.out)


@writes
def _layer_norm(c: Program, step: Step) -> None:
    (x,) = step.inputs
    counts = {"gain_rows": math.prod(step["gain"].shape[:-1]), "epsilons": step["epsilon"].size}
    constants = _typed(step, gain=np.int16, bias=np.int32, epsilon=np.int64) | _scaling(step)
    layer = c.define(
        "layer_norm_layer", **_rows(x), **counts, precision=step["precision"], out=step.out.grid, **constants
    )
    c.call("layer_norm", layer, x, step.out)


@writes
def _softmax(c: Program, step: Step) -> None:
    x, *masks = step.inputs
    fields = _rows(x) | {"exponential": _exponential(step)}
    if masks:
        fields |= {
            "mask": masks[0].grid,
            "mask_view": _broadcast(masks[0], x.shape),
            "threshold": int(step["threshold"]),
        }
    layer = c.define("softmax_layer", **fields)
    c.call("masked_softmax" if masks else "softmax", layer, *step.inputs, step.out, scratch(step))


@writes
def _attention(c: Program, step: Step) -> None:
    (query, key, value), heads = step.inputs, step["heads"]
    (stacks, queries, width), (_, keys, value_width) = query.shape, value.shape
    layer = c.define(
        "attention_layer",
        **{"stacks": stacks, "queries": queries, "keys": keys, "heads": heads, "depth": width // heads},
        value_width=value_width,
        causal=step["causal"],
        shared_value=step["shared_value"],
        narrow=_is_narrow(query.grid, np.full(width // heads, key.grid.reach)),
        **{"query": query.grid, "key": key.grid, "value": value.grid, "out": step.out.grid},
        exponential=_exponential(step),
        **_one_scaling(step),
    )
    c.call("attention", layer, query, key, value, step.out, scratch(step))


def _recurrence(step: Step, *names: str) -> Fields:
    """What an LSTM and a GRU share. `names` are those of the grids of the inputs, and then of the results."""
    grids = {name: value.grid for name, value in zip(names, (*step.inputs, *step.outputs)) if value}
    centred = centred_weight(step["weight"], step.get("weight_zero"))
    return {
        "stacks": step.out.shape[0],
        "steps": step.out.shape[1],
        "narrow": all(_is_narrow(grid, centred) for name, grid in grids.items() if name.endswith("hidden")),
        **grids,
        "weight": _weight(step),
        **_typed(step, recurrent_multiplier=np.int32),
        **{name: _lookup(step[name], Q12) for name in ("sigmoid_table", "tanh_table")},
    }


@writes
def _lstm(c: Program, step: Step) -> None:
    layer = c.define(
        "lstm_layer",
        **_recurrence(step, "projected", "first_hidden", "first_cell", "hidden", "cell"),
        **dict(zip(("from_input", "kept_first", "kept", "from_candidate", "to_tanh", "to_hidden"), step["multiplier"])),
        **dict(zip(("gate_shift", "cell_shift", "tanh_shift", "hidden_shift"), step["shift"])),
    )
    c.call("lstm", layer, *step.inputs, *step.outputs, scratch(step))


@writes
def _gru(c: Program, step: Step) -> None:
    layer = c.define(
        "gru_layer",
        **_recurrence(step, "projected", "first_hidden", "hidden"),
        **_typed(step, bias=np.int32),
        **dict(zip(("from_input", "kept_first", "kept", "from_candidate"), step["multiplier"])),
        **dict(zip(("gate_shift", "hidden_shift"), step["shift"])),
    )
    c.call("gru", layer, *step.inputs, step.out, scratch(step))
