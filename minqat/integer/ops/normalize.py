"""Integer layer norm, softmax and attention: the ops that need a root, an exponential or a division."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import (
    MAX_TOTAL,
    Q15,
    code_spec,
    fixed_point,
    integer_root,
    interpolate,
    multiplier_bits,
    require_fits,
    require_room,
    require_shapes,
    require_single,
    round_shift,
)
from minqat.integer.ops.dense import Constants, bias_codes, require_scaling, scaling_constants, shape_of
from minqat.ops.attention import join_heads, split_heads, visible
from minqat.ops.batch_axis import broadcasting, by_sample
from minqat.ops.common import require
from minqat.ops.normalize import NORMALISED_SCALE

MAX_NORM_WIDTH = 2**14
NORMALISED_BITS = 16  # fraction bits of a normalised value
INVERSE_BITS = 46  # fraction bits of 1 / sqrt(variance)
BIAS_SHIFT = NORMALISED_BITS + int(math.log2(NORMALISED_SCALE))


def _variance_bound(source: QParams, width: int) -> int:
    """Of width**2 times the variance of a row of codes."""
    return (width * (source.qmax - source.qmin)) ** 2 // 4 + 1


def norm_bound(width: int, gain: Array, bias: Array) -> float:
    """A normalised value is at most sqrt(width). Twice that covers the root's rounding down."""
    return (2 * math.sqrt(width) * np.abs(gain).max() * 2**NORMALISED_BITS + (np.abs(bias).max() << BIAS_SHIFT)).item()


def layer_norm_constants(
    source: QParams, gain: Array, gain_grid: QParams, bias: Array, epsilon: float, out: QParams
) -> Constants:
    width, gain_scale = gain.shape[-1], gain_grid.scale.flat[0]
    floor = np.minimum(epsilon * (width / source.scale) ** 2, 2.0**60)  # epsilon, in the variance's unit
    # Extra fraction bits under the root keep it precise when a row's codes are close together.
    precision = int(np.clip((61 - math.log2(_variance_bound(source, width) + floor.max())) // 2, 0, 16))
    codes = bias_codes(bias, gain_scale * NORMALISED_SCALE)
    factor = gain_scale * 2.0**-NORMALISED_BITS / out.scale
    (multiplier,), shift = fixed_point([factor], [norm_bound(width, gain, codes)], multiplier_bits(out))
    rounded = np.maximum(np.rint(floor * 4.0**precision), 1).astype(np.int64)
    return {
        "gain": gain,
        "bias": codes,
        "epsilon": rounded,
        "precision": precision,
        "multiplier": multiplier,
        "shift": shift,
    }


def int_layer_norm(
    x: Array, *, grids: Sequence[QParams], out: QParams, gain: Array, bias: Array, epsilon: Array, precision: int,
    multiplier: Array, shift: Array,
) -> Array:  # fmt: skip
    """The zero point and the scale cancel, so this works on bare codes, with exact moments."""
    codes, width = x.astype(np.int64), x.shape[-1]
    total = codes.sum(-1, keepdims=True)
    variance = width * (codes * codes).sum(-1, keepdims=True) - total * total
    inverse = (1 << (INVERSE_BITS + precision)) // integer_root((variance << 2 * precision) + by_group(epsilon))
    normalised = round_shift((width * codes - total) * inverse, INVERSE_BITS - NORMALISED_BITS)
    return out.place(round_shift((normalised * gain + (bias << BIAS_SHIFT)) * by_group(multiplier), by_group(shift)))


def _infer_layer_norm(
    x: Spec, *, grids: Sequence[QParams], out: QParams, gain: Array, bias: Array, epsilon: Array, precision: int,
    multiplier: Array, shift: Array,
) -> Spec:  # fmt: skip
    require(gain.ndim in (1, 2) and gain.size, f"Its gain cannot have shape {gain.shape}.")
    require_shapes(x.shape[-gain.ndim :], gain=gain, bias=bias)
    require_shapes((grids[0].groups,), epsilon=epsilon)
    require_shapes((out.groups,), multiplier=multiplier, shift=shift)
    for grid in (grids[0], out):
        grid.require_groups(x.shape)
    width = x.shape[-1]
    require(width <= MAX_NORM_WIDTH, f"Its width {width} is above {MAX_NORM_WIDTH}.")
    require(
        0 <= precision <= 16 and epsilon.min() > 0 and np.abs(gain).max() < 2**15, "Its constants are out of range."
    )
    require(
        (_variance_bound(grids[0], width) << 2 * precision) + int(epsilon.max()) <= MAX_TOTAL,
        "Its variance could overflow.",
    )
    require_fits(shift, (norm_bound(width, gain, bias), multiplier))
    return x


define("int_layer_norm", int_layer_norm, infer=_infer_layer_norm, batch_axis=by_sample(0, rank=2), exact=True)

EXPONENT_BITS = 16  # fraction bits of an exponent of 2
EXPONENTIAL_BITS = 24  # fraction bits of an exponential
EXP_SPACING = 8
RECIPROCAL_BITS = 55
HIDDEN_CODE = -(2**30)  # the score that a mask gives
MAX_THRESHOLD = 2**16  # no code is this far from its zero point


def softmax_constants(factor: Array, bound: float) -> Constants:
    """For scores whose unit is worth `factor`, and that differ by at most `bound`."""
    (multiplier,), shift = fixed_point([factor.item() * math.log2(math.e) * 2**EXPONENT_BITS], [bound])
    fractions = np.arange(2 ** (EXPONENT_BITS - EXP_SPACING) + 1) * 2.0 ** (EXP_SPACING - EXPONENT_BITS)
    table = np.rint(2.0 ** (EXPONENTIAL_BITS - fractions)).astype(np.int64)
    return {"score_multiplier": multiplier, "score_shift": shift, "exp_table": table[None]}


def probabilities(
    scores: Array, seen: Array | bool, score_multiplier: Array, score_shift: Array, exp_table: Array
) -> Array:
    """The softmax, in Q0.15, of the scores that are seen."""
    peak = np.where(seen, scores, scores.min()).max(-1, keepdims=True)
    exponent = round_shift(np.where(seen, peak - scores, 0) * score_multiplier, score_shift)
    # 2**-exponent: a table for its fraction, and a shift for its whole part.
    whole, fraction = np.minimum(exponent >> EXPONENT_BITS, 31), exponent & (2**EXPONENT_BITS - 1)
    exponentials = np.where(seen, interpolate(exp_table, fraction, EXP_SPACING) >> whole, 0)
    reciprocal = (1 << RECIPROCAL_BITS) // exponentials.sum(-1, keepdims=True)
    return np.minimum(round_shift(exponentials * reciprocal, RECIPROCAL_BITS - 15), Q15.qmax)


def _require_softmax(bound: float, score_multiplier: Array, score_shift: Array, exp_table: Array) -> None:
    require_shapes((), score_multiplier=score_multiplier, score_shift=score_shift)
    require_shapes((1, 2 ** (EXPONENT_BITS - EXP_SPACING) + 1), exp_table=exp_table)
    in_range = (
        exp_table.min() >= 2 ** (EXPONENTIAL_BITS - 1) and exp_table.max() == exp_table[0, 0] == 2**EXPONENTIAL_BITS
    )
    smooth = np.abs(np.diff(exp_table)).max() < 2 ** (30 - EXP_SPACING)  # so that int32 can interpolate it
    require(in_range and smooth and score_multiplier >= 0, "Its exponential's constants are out of range.")
    require_fits(score_shift, (bound, score_multiplier))


def masked_softmax_constants(source: QParams, mask: QParams) -> Constants:
    """A hidden score is so far down that its exponential is 0, once a step is worth at least 2**-25."""
    threshold = np.array(min(math.floor(0.5 / mask.scale.item()), MAX_THRESHOLD), np.int64)
    return softmax_constants(np.maximum(source.scale, 2.0**-25), 2**15 - HIDDEN_CODE) | {"threshold": threshold}


def int_softmax(
    x: Array, mask: Array | None = None, *, grids: Sequence[QParams], out: QParams, threshold: Any = None,
    **constants: Array,
) -> Array:  # fmt: skip
    """A score is hidden where its mask is more than `threshold` steps from zero."""
    hidden = mask is not None and np.abs(grids[1].centred(mask)) > threshold
    return probabilities(np.where(hidden, HIDDEN_CODE, x.astype(np.int64)), True, **constants)


def _infer_softmax(
    x: Spec, mask: Spec | None = None, *, grids: Sequence[QParams], out: QParams, threshold: Array | None = None,
    **constants: Array,
) -> Spec:  # fmt: skip
    require(out == Q15 and len(x.shape) > 1, "It normalises within a sample, and its result is Q0.15.")
    require((mask is None) == (threshold is None) == (len(grids) == 1), "A mask and a threshold go together.")
    require_single(*grids)
    require_shapes((), threshold=threshold)
    require(threshold is None or 0 <= threshold <= MAX_THRESHOLD, "Its threshold is out of range.")
    _require_softmax(2 * grids[0].reach if mask is None else 2**15 - HIDDEN_CODE, **constants)
    return x if mask is None else code_spec(shape_of("hide", x, mask))


define("int_softmax", int_softmax, infer=_infer_softmax, batch_axis=broadcasting(), exact=True)


def attention_bounds(grids: Sequence[QParams], depth: int, keys: int, heads: int) -> tuple[int, int]:
    """On the difference of two scores, and on the mixed values. Each probability may be rounded up."""
    return 2 * depth * grids[0].reach * grids[1].reach, heads * (2**15 + keys) * grids[2].reach


def attention_constants(
    grids: Sequence[QParams], width: int, keys: int, heads: int, shared_value: bool, out: QParams
) -> Constants:
    score_bound, mixed_bound = attention_bounds(grids, width // heads, keys, heads)
    scoring = softmax_constants(grids[0].scale * grids[1].scale / math.sqrt(width // heads), score_bound)
    return scoring | scaling_constants(Q15.scale * grids[2].scale / (heads if shared_value else 1), mixed_bound, out)


def int_attention(
    query: Array, key: Array, value: Array, *, grids: Sequence[QParams], out: QParams, heads: int, causal: bool,
    shared_value: bool, multiplier: Array, shift: Array, **scoring: Array,
) -> Array:  # fmt: skip
    q, k = split_heads(grids[0].centred(query), heads), split_heads(grids[1].centred(key), heads)
    weights = probabilities(q @ k.swapaxes(2, 3), visible(query.shape[1], key.shape[1], causal), **scoring)
    mixed = weights @ split_heads(grids[2].centred(value), 1 if shared_value else heads)
    return out.place(round_shift((mixed.sum(1) if shared_value else join_heads(mixed)) * multiplier, shift))


def _infer_attention(
    query: Spec, key: Spec, value: Spec, *, grids: Sequence[QParams], out: QParams, heads: int, causal: bool,
    shared_value: bool, multiplier: Array, shift: Array, **scoring: Array,
) -> Spec:  # fmt: skip
    shape = shape_of("attention", query, key, value, None, heads=heads, causal=causal, shared_value=shared_value)
    require_room(8 * heads * query.shape[1] * key.shape[1])  # for the scores
    score_bound, mixed_bound = attention_bounds(grids, key.shape[2] // heads, key.shape[1], heads)
    _require_softmax(score_bound, **scoring)
    require_scaling(mixed_bound, grids, out, multiplier, shift)
    return code_spec(shape)


define("int_attention", int_attention, infer=_infer_attention, batch_axis=by_sample(0, 1, 2), exact=True)
