"""The layers of format version 1 that read an image's windows, as ONNX's Conv, MaxPool and AveragePool."""

from __future__ import annotations

import math

from minqat.export.onnx.builder import Builder
from minqat.integer.steps import Step


def windows_read_by(g: Builder, step: Step, width: int) -> Step | None:
    """The `patches` step behind a layer that takes `width` values at a time, if ONNX's own op computes the same.

    A linear layer must take all of a window's channels, and pooling only one.
    """
    maker = g.makers.get(step.inputs[0])
    while maker and maker.layer.op == "reshape":
        maker = g.makers.get(maker.inputs[0])
    if maker is None or maker.layer.op != "patches":
        return None
    pools = step.layer.op != "linear"
    whole = width == math.prod(maker.out.shape[-1 if pools else -2 :])
    pads_alike = maker["edge"] == (step.layer.op == "row_max")
    touches_image = all(margin < size for margin, size in zip(maker["padding"], maker["kernel"]))
    return maker if whole and pads_alike and (touches_image or not pools) else None


def over_windows(g: Builder, op: str, patches: Step, step: Step, *weights: str, **attributes: int) -> str:
    window = {"kernel_shape": patches["kernel"], "strides": patches["stride"], "pads": 2 * patches["padding"]}
    y = g("Transpose", g(op, g[patches.inputs[0]], *weights, **window, **attributes), perm=(0, 2, 3, 1))
    return y if step.out.shape[:-1] == patches.out.shape[:3] else g.reshape(y, step.out.shape)
