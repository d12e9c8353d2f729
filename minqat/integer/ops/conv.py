"""Integer convolution and pooling, with channels last. Padding is the zero point."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minqat.core.op import OPS, Array, Spec, define
from minqat.formats.qparams import QParams
from minqat.integer.fixed_point import (
    code_spec,
    require_fits,
    require_room,
    require_same_grid,
    require_shapes,
    require_single,
    round_shift,
)
from minqat.integer.ops.dense import Constants, int_linear, linear_constants, scaling_constants, shape_of
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import require
from minqat.ops.conv import groups_of
from minqat.ops.pooling import max_pool
from minqat.ops.windows import Margins, Window


def conv_constants(
    source: QParams, weight: Array, weight_grid: QParams, bias: Array | None, out: QParams, taps: int
) -> Constants:
    """Those of a linear layer, whose rows are put in the order of a window in memory: tap after tap."""
    by_tap = weight.reshape(*weight.shape[:-1], -1, taps).swapaxes(-1, -2).reshape(weight.shape)
    return linear_constants(source, by_tap, weight_grid, bias, out)


def split_window(constants: Mapping[str, Any]) -> tuple[Window, Constants]:
    window = Window(*(constants[name] for name in Window._fields))
    return window, {name: value for name, value in constants.items() if name not in Window._fields}


def int_conv(x: Array, **constants: Any) -> Array:
    window, of_linear = split_window(constants)
    groups, zero = groups_of(constants["weight"].shape), constants["grids"][0].zero_point[0]
    taps = window.gather(x, zero).reshape(-1, window.taps, groups, x.shape[3] // groups)
    rows = taps.swapaxes(1, 2).reshape(len(taps), groups, -1)
    return int_linear(rows, **of_linear).reshape(len(x), *window.counts(x.shape), -1)


def _result_spec(float_op: str, x: Spec, *weights: Spec | None, **attrs: Any) -> Spec:
    shape = shape_of(float_op, x, *weights, **attrs)
    require_room(2 * math.prod([*shape[1:3], *attrs["kernel"], x.shape[3]]))  # for the reference's windows
    return code_spec(shape)


def _infer_conv(x: Spec, **constants: Any) -> Spec:
    (window, of_linear), weight = split_window(constants), constants["weight"]
    result = _result_spec("conv", x, code_spec(weight.shape), None, **window._asdict())
    require_single(*constants["grids"], constants["out"])
    OPS["int_linear"].infer(code_spec((1, *weight.shape[:-2], weight.shape[-1])), **of_linear)
    return result


define("int_conv", int_conv, infer=_infer_conv, batch_axis=by_sample(0), exact=True)


def _infer_max_pool(x: Spec, *, grids: Sequence[QParams], out: QParams, **window: Any) -> Spec:
    require_same_grid(grids, out)
    return _result_spec("max_pool", x, **Window(**window)._asdict())


define(
    "int_max_pool",
    lambda x, grids, out, **window: max_pool(x, **window),
    infer=_infer_max_pool,
    batch_axis=by_sample(0),
    exact=True,
)


def avg_pool_constants(source: QParams, sizes: Array, out: QParams) -> Constants:
    """`sizes` has each window's divisor. There is a multiplier for each window, or one if they are alike."""
    constants = scaling_constants(source.scale / sizes.min(), int(sizes.max()) * source.reach, out)
    sizes = sizes[:1] if sizes.min() == sizes.max() else sizes
    return constants | {"multiplier": np.rint(constants["multiplier"] * (sizes.min() / sizes)).astype(np.int64)}


def int_avg_pool(
    x: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array, counted: Margins, **attrs: Any
) -> Array:
    """`counted` only tells exporters which divisors the multipliers hold."""
    window = Window(**attrs)
    totals = window.gather(grids[0].centred(x)).sum(2) * multiplier[:, None]
    return out.place(round_shift(totals, shift)).reshape(len(x), *window.counts(x.shape), -1)


def _infer_avg_pool(
    x: Spec, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array, counted: Margins, **attrs: Any
) -> Spec:
    require(len(counted) == 4 and min(counted) >= 0, "It needs four margins to count.")
    shape, window = _result_spec("avg_pool", x, counted=counted, **attrs).shape, Window(**attrs)
    require_single(*grids, out)
    require(multiplier.shape in ((1,), (math.prod(shape[1:3]),)), "It needs one multiplier, or one for each window.")
    require_shapes((), shift=shift)
    require_fits(shift, (int(window.sizes(x.shape).max()) * grids[0].reach, multiplier))
    return code_spec(shape)


define("int_avg_pool", int_avg_pool, infer=_infer_avg_pool, batch_axis=by_sample(0), exact=True)
