"""The faults that `planted_faults.py` plants: slips that a maintainer could make, and that some test must notice.

A fault with an edit in a reference and another in its kernels leaves the two in agreement, so only a test that knows
the right value can catch it.
"""

from typing import NamedTuple


class Edit(NamedTuple):
    file: str  # under minqat/
    old: str  # occurs exactly once there
    new: str


class Fault(NamedTuple):
    name: str
    nearest_tests: str  # arguments for pytest
    edits: tuple[Edit, ...]

    @property
    def package(self) -> str:
        return self.edits[0].file.partition("/")[0]


FAULTS: list[Fault] = []


def fault(name: str, nearest_tests: str, *edits: tuple[str, str, str]) -> None:
    FAULTS.append(Fault(name, nearest_tests, tuple(Edit(*edit) for edit in edits)))


def ops(keyword: str) -> str:
    """The tests of ops that have this in their names."""
    return f"tests/ops -k {keyword}"


FORMULAS, ACTIVATIONS = "kernels/formulas.py", "kernels/activations.py"

# The tape, tensors and graphs.

fault(
    "backward-overwrites-grad",
    "tests/core",
    ("core/tensor.py", "total if leaf.grad is None else leaf.grad + total", "total"),
)
fault(
    "backward-needs-first-result",
    "tests/nn/test_modules.py",
    ("core/autograd.py", "all(gradient is None for gradient in arriving)", "arriving[0] is None"),
)
fault(
    "backward-misses-changed-weight",
    "tests/core",
    ("core/autograd.py", "for tensor in node.operands):", "for tensor in node.operands[:1]):"),
)
fault(
    "relocate-keeps-stale-grad",
    "tests/core",
    ("core/storage.py", "self.device, self.grad = device, None", "self.device = device"),
)
fault(
    "int32-limit-off-by-one",
    "tests/core",
    ("core/storage.py", "int(values.max()) < 2**31", "int(values.max()) <= 2**31"),
)
fault("axis-limit-off-by-one", "tests/core", ("core/shapes.py", "<= axis < len(shape)", "<= axis <= len(shape)"))
fault(
    "ellipsis-one-axis-short",
    "tests/core",
    ("core/shapes.py", "(len(shape) - len(parts) + 1)", "(len(shape) - len(parts))"),
)
fault(
    "number-over-tensor-swapped",
    "tests/core",
    ("core/tensor.py", "return self._lift(other) / self", "return self / other"),
)
fault(
    "replay-ignores-no-grad", "tests/core", ("core/graph.py", "context.gradients and node.tracked", "context.gradients")
)
fault(
    "match-ignores-other-readers",
    "tests/core",
    ("core/rewrite.py", "if len(self.consumers(tensor)) != 1:", "if not self.consumers(tensor):"),
)

# Ops: the reference and its kernels alike.

fault(
    "fake-float-gradient-unclipped",
    ops("fake_float"),
    ("ops/floats.py", "(rounded == clamped).reshape(x.shape)", "(rounded == rounded).reshape(x.shape)"),
    ("kernels/format_formulas.py", "rounded == clamped", "rounded == rounded"),
)
fault(
    "glu-gradient-unclipped",
    ops("glu"),
    ("ops/elementwise.py", "g * value * inside * opening", "g * value * opening"),
    (FORMULAS, "where(inside, g * value * opening * (ONE - opening), ZERO)", "g * value * opening * (ONE - opening)"),
)
fault(
    "glu-gradient-of-unrounded-gate",
    ops("glu"),
    ("ops/elementwise.py", "return g * rounded,", "return g * opening,"),
    (FORMULAS, "return g * rounded,", "return g * opening,"),
)
fault(
    "lstm-gates-gradient-unclipped",
    ops("'lstm and not int_'"),
    ("ops/lstm.py", "derivative(x) * (x_inside & y_inside)", "derivative(x)"),
    (FORMULAS, "where(x_inside & y_inside, y * (ONE - y), ZERO)", "y * (ONE - y)"),
    (FORMULAS, "where(x_inside & y_inside, ONE - y * y, ZERO)", "ONE - y * y"),
)
fault(
    "lstm-cell-gradient-unclipped",
    ops("'lstm and not int_'"),
    ("ops/lstm.py", " * cell_inside[:, step]", ""),
    (
        FORMULAS,
        "where(cell_inside, fma(d_hidden * output_gate, squashed_slope, d_cell), ZERO)",
        "fma(d_hidden * output_gate, squashed_slope, d_cell)",
    ),
)
fault(
    "attention-gradient-unclipped",
    ops("'attention and not int_'"),
    ("ops/attention.py", "v.swapaxes(2, 3) * inside", "v.swapaxes(2, 3)"),
    ("kernels/cpu/attention.py", "where(inside, load(d_scores, i, size - i), ZERO)", "load(d_scores, i, size - i)"),
    ("kernels/cuda/attention.py", "where(inside, g[start + i], ZERO)", "g[start + i]"),
)
fault(
    "zero-point-gradient-unscaled",
    ops("fake_quantize"),
    ("ops/rounding.py", "np.where(inside, 0, -scale)", "np.where(inside, 0, -1)"),
    (FORMULAS, "where(code == clamped, ZERO, -scale)", "where(code == clamped, ZERO, -ONE)"),
)
fault(
    "zero-point-added-before-rounding",
    ops("ties"),
    ("ops/rounding.py", "np.rint(x / scale) + zero_point", "np.rint(x / scale + zero_point)"),
    (FORMULAS, "rint(steps) + zero_point", "rint(steps + zero_point)"),
    (FORMULAS, "rint(exact) + zero_point", "rint(exact + zero_point)"),
)
fault(
    "learned-zero-point-unclipped",
    ops("learned_grids"),
    ("ops/weight_grids.py", "np.where((code < qmin) | (code > qmax), 0, reach)", "reach"),
    (FORMULAS, "ZERO if code < qmin or code > qmax else reach", "reach"),
)
fault(
    "learned-scale-slope-below-floor",
    ops("learned_grids"),
    (
        "ops/weight_grids.py",
        "np.where(wanted < floor, 0, np.where(stretch < 0, wanted * factor, scale))",
        "np.where(stretch < 0, wanted * factor, scale)",
    ),
    (FORMULAS, "ZERO if wanted < floor else wanted * factor", "wanted * factor"),
)
fault(
    "learned-scale-slope-when-shrinking",
    ops("learned_grids"),
    ("ops/weight_grids.py", "wanted * factor, scale)", "wanted, scale)"),
    (FORMULAS, "factor if stretch < ZERO else scale", "ONE if stretch < ZERO else scale"),
)
fault(
    "fitted-zero-point-rounded-down",
    ops("fitted_zero_point"),
    ("ops/grid.py", "qmin - np.rint(low / scale)", "qmin - np.floor(low / scale)"),
    (FORMULAS, "qmin - rint(low / scale)", "qmin - round_down(low / scale)"),
)
fault(
    "bias-floor-ignores-negative-bias",
    ops("bias"),
    ("ops/weight_grids.py", "np.abs(bias.ravel())", "bias.ravel()"),
    (FORMULAS, "absolute(bias) / input_scale", "bias / input_scale"),
)
fault(
    "adam-epsilon-under-the-root",
    ops("adam"),
    (
        "ops/training.py",
        "(np.sqrt(square * square_correction) + epsilon)",
        "np.sqrt(square * square_correction + epsilon)",
    ),
    (FORMULAS, "(sqrt(square * settings[6]) + epsilon)", "sqrt(square * settings[6] + epsilon)"),
)
fault(
    "clipping-ignores-infinite-loss",
    ops("clipping"),
    ("ops/training.py", " and (loss is None or np.isfinite(loss))", ""),
    (FORMULAS, " and absolute(loss) < INFINITY", ""),
)
fault(
    "relu-slope-at-zero",
    ops("kink"),
    ("ops/elementwise.py", "lambda x: x > 0)", "lambda x: x >= 0)"),
    (ACTIVATIONS, "where(x > ZERO, g, ZERO)", "where(x >= ZERO, g, ZERO)"),
)
fault(
    "gelu-digit-dropped",
    ops("gelu"),
    ("ops/elementwise.py", "(x + 0.044715 * x**3)", "(x + 0.04715 * x**3)"),
    ("ops/elementwise.py", "3 * 0.044715", "3 * 0.04715"),
    (ACTIVATIONS, "F(0.044715)", "F(0.04715)"),
    (ACTIVATIONS, "F(3 * 0.044715)", "F(3 * 0.04715)"),
)
fault(
    "tied-maxima-all-get-the-gradient",
    ops("tied"),
    ("ops/pooling.py", "is_largest & (is_largest.cumsum(2) == 1)", "is_largest"),
    ("kernels/cpu/pooling.py", "unclaimed = where(claims, ZERO, unclaimed)", "pass"),
)
fault(
    "windows-ignore-their-dilation",
    ops("shifted_images"),
    ("ops/windows.py", "np.arange(self.kernel[axis]) * self.dilation[axis]", "np.arange(self.kernel[axis])"),
)

# Ops: gradient rules, which every device shares.

fault(
    "lstm-grid-gradient-of-rounded-state",
    ops("'lstm and not int_'"),
    ("ops/lstm.py", "d_hiddens, raw[2], grids[3]", "d_hiddens, hiddens, grids[3]"),
)
fault(
    "fake-blocks-rounds-its-gradient",
    ops("fake_blocks"),
    (
        "ops/blocks.py",
        "lambda node, g: [g, None]",
        'lambda node, g: [call("fake_blocks", g, node[1], **node.attrs), None]',
    ),
    ("ops/blocks.py", "from minqat.ops.batch_axis", "from minqat.core.tensor import call\nfrom minqat.ops.batch_axis"),
)
fault(
    "transpose-gradient-not-inverted",
    ops("transpose"),
    ("ops/movement.py", 'np.argsort(node.attrs["axes"]).tolist()', 'node.attrs["axes"]'),
)

# Quantizers, observers and passes.

FAKE_QUANTIZE, PREPARE = "tests/quant/test_fake_quantize.py", "tests/quant/test_prepare.py"
OBSERVERS = "tests/quant/observers/test_observers.py"
fault(
    "freezes-one-step-late",
    FAKE_QUANTIZE,
    ("quant/fake_quantize.py", "self._steps >= self.freeze_after", "self._steps > self.freeze_after"),
)
fault(
    "evaluation-counts-as-a-step",
    FAKE_QUANTIZE,
    ("quant/fake_quantize.py", "if self.training and self.observing:", "if self.observing:"),
)
fault("recalibration-remembers-the-past", PREPARE, ("quant/fake_quantize.py", "        self.observer.reset()\n", ""))
fault(
    "new-grid-keeps-learned-shifts",
    FAKE_QUANTIZE,
    (
        "quant/learned.py",
        "super()._set_qparams(qparams)\n        self.shifts.assign(0)",
        "super()._set_qparams(qparams)",
    ),
)
fault("learned-gradient-half-damped", FAKE_QUANTIZE, ("quant/learned.py", "PACE**-2", "PACE**-1"))
fault(
    "frozen-weight-ignores-its-switch",
    "tests/quant/test_prepared.py",
    ("quant/weights.py", " * (1 - switched + self._enabled * switched)", ""),
)
fault(
    "folding-drops-epsilon",
    "tests/nn/test_images.py",
    ("quant/passes/folding.py", 'sqrt(variance + norm.attrs["epsilon"])', "sqrt(variance)"),
)
fault(
    "lstm-state-ignores-symmetric",
    PREPARE,
    (
        "quant/passes/placement.py",
        "else Codes(recipe.activation_bits, symmetric=recipe.activation_symmetric)",
        "else Codes(recipe.activation_bits)",
    ),
)
fault(
    "calibration-drops-leftover-samples",
    "tests/quant/test_prepared.py",
    (
        "quant/ptq/calibration.py",
        "[*self._last_group, *(self._quantizer.recorded or ())]",
        "self._last_group or self._quantizer.recorded",
    ),
)
fault(
    "mean-std-passes-the-extremes", OBSERVERS, ("quant/observers/clipping.py", "*self._seen.ends)", "-np.inf, np.inf)")
)
fault(
    "merge-ignores-batch-counts",
    OBSERVERS,
    ("quant/observers/observer.py", "new.batches / batches if equally", "1 / (old.batches + 1) if equally"),
)
fault(
    "earlier-override-wins",
    PREPARE,
    (
        "quant/recipe.py",
        "in self.overrides.items():\n            if any(",
        "in reversed(self.overrides.items()):\n            if any(",
    ),
)

# Integer arithmetic and conversion.

CONVERT, ARITHMETIC = "tests/integer/test_convert.py", "tests/integer/test_arithmetic.py"
fault(
    "interpolation-truncates",
    ARITHMETIC,
    (
        "integer/fixed_point.py",
        "round_shift((table[row, index + 1] - below) * (position - (index << spacing)), spacing)",
        "((table[row, index + 1] - below) * (position - (index << spacing)) >> spacing)",
    ),
    (
        "kernels/integer_formulas.py",
        "round_shift(rise * (position & ((1 << spacing) - 1)), spacing)",
        "(rise * (position & ((1 << spacing) - 1)) >> spacing)",
    ),
)
fault(
    "probability-limit-off-by-one",
    ARITHMETIC,
    ("integer/ops/normalize.py", "RECIPROCAL_BITS - 15), Q15.qmax)", "RECIPROCAL_BITS - 15), Q15.qmax - 1)"),
    ("kernels/integer_formulas.py", "RECIPROCAL_BITS - 15), 2**15 - 1)", "RECIPROCAL_BITS - 15), 2**15 - 2)"),
)
fault(
    "shift-rounds-ties-down",
    CONVERT,
    ("integer/fixed_point.py", "((1 << shift) >> 1)", "(((1 << shift) - 1) >> 1)"),
)
fault(
    "overflow-proof-too-loose",
    ARITHMETIC,
    ("integer/fixed_point.py", "np.all(total <= MAX_TOTAL)", "np.all(total <= 4 * MAX_TOTAL)"),
)
fault("multiplier-too-short", ARITHMETIC, ("integer/fixed_point.py", "out.bits + 7", "out.bits + 3"))
fault("table-too-coarse", CONVERT, ("integer/fixed_point.py", "<= 1.45:", "<= 2.45:"))
fault(
    "accumulator-bound-omits-bias", ARITHMETIC, ("integer/ops/dense.py", " + (0 if bias is None else np.abs(bias))", "")
)
fault(
    "bias-code-truncated",
    CONVERT,
    ("integer/ops/dense.py", "np.rint(bias.astype(np.float64) / scale)", "np.trunc(bias.astype(np.float64) / scale)"),
)
fault(
    "layer-norm-epsilon-in-wrong-unit",
    CONVERT,
    ("integer/ops/normalize.py", "epsilon * (width / source.scale) ** 2", "epsilon * width / source.scale**2"),
)
fault("first-cell-on-the-wrong-grid", CONVERT, ("integer/ops/lstm.py", "[grids[2] or cell, cell]", "[cell, cell]"))
fault("divisor-loses-its-sign", CONVERT, ("integer/rules.py", "np.sign(divisor)", "np.ones_like(divisor)"))
fault(
    "gru-carries-too-little",
    ARITHMETIC,
    ("integer/ops/gru.py", "CARRIED_LIMIT = 2**30", "CARRIED_LIMIT = 2**15"),
)
fault(
    "mean-counts-the-padding",
    CONVERT,
    (
        "integer/rules.py",
        'window.sizes(node[0].shape, node.attrs["counted"])',
        "window.sizes(node[0].shape, window.padding)",
    ),
)
fault(
    "layout-keeps-the-old-axis",
    "tests/integer/test_layout.py",
    ("integer/layout.py", 'order.index(layer.constants["axis"])', 'layer.constants["axis"]'),
)
fault(
    "masked-softmax-written-as-version-1",
    "tests/integer/test_version_2.py",
    ("integer/file.py", ' or "threshold" in layer.constants', ""),
)

# CPU kernels and the shared formulas, with the references left right.

fault(
    "keep-where-misses-its-tail",
    ops("keep_where"),
    (
        "kernels/cpu/rounding.py",
        "for i in range(0, size, LANES):\n        kept",
        "for i in range(0, size - size % LANES, LANES):\n        kept",
    ),
)
fault(
    "grid-gradient-leaves-stale-rows",
    ops("grid_gradient"),
    ("kernels/cpu/rounding.py", "range(5 * channels)", "range(2 * channels)"),
)
fault(
    "extremes-count-spare-lanes",
    ops("extremes"),
    ("kernels/cpu/rounding.py", "load(x, run + i, size - i), x[run])", "load(x, run + i, size - i), ZERO)"),
)
fault(
    "softmax-peak-counts-spare-lanes",
    ops("'softmax and not int_'"),
    ("kernels/cpu/normalize.py", "where(first(width - i), load(x, i, width - i), -INFINITY)", "load(x, i, width - i)"),
)
fault(
    "layer-norm-clears-one-group",
    ops("layer_norm_backward"),
    ("kernels/cpu/normalize.py", "range(groups * width)", "range(width)"),
)
fault(
    "gradient-norm-is-stale",
    ops("clip_factor"),
    ("kernels/cpu/training.py", "gradient.size, index == 0)", "gradient.size, False)"),
)
fault(
    "integer-padding-ignores-zero-point",
    ops("int_patches"),
    ("kernels/cpu/integer/patches.py", "_patches, out.zero_point[0], x", "_patches, 0, x"),
)
fault(
    "convolution-pads-with-code-zero",
    ops("int_conv"),
    ("kernels/cpu/integer/conv.py", "padding_stage(x.dtype, stored, zero)", "padding_stage(x.dtype, stored, 0)"),
)
fault(
    "mask-hides-at-its-threshold",
    ops("int_softmax"),
    ("kernels/cpu/integer/softmax.py", "flags > highest_seen", "flags >= highest_seen"),
)
fault(
    "requantizer-ignores-relu",
    ops("int_add"),
    ("kernels/cpu/integer/requantize.py", "zero_point), by_group(out.lows)", "zero_point), out.qmin"),
)
fault(
    "bytes-pad-with-the-unshifted-zero-point",
    "tests/kernels/cpu/test_integer.py",
    ("kernels/cpu/integer/codes.py", "grid.zero_point - start,", "grid.zero_point,"),
)
fault(
    "fused-relu-passes-its-gradient",
    "tests/kernels/cpu/test_training.py",
    ("kernels/cpu/fusion.py", "in_range & passes if rectifies else in_range", "in_range"),
)
fault("maximum-loses-nan", ops("maximum"), (FORMULAS, "where(a != a, a, maximum(a, b))", "maximum(a, b)"))
fault(
    "exp-series-one-term-short",
    ops("exponential"),
    (FORMULAS, "fma(r, F(1 / 720), F(1 / 120))", "fma(r, ZERO, F(1 / 120))"),
)

# Formats and layers.

fault(
    "reach-looks-only-upwards",
    ARITHMETIC,
    (
        "formats/qparams.py",
        "max(self.qmax - int(self.zero_point.min()), int(self.zero_point.max()) - self.qmin)",
        "self.qmax - int(self.zero_point.min())",
    ),
)
fault("packing-leaks-sign-bits", "tests/formats/test_formats.py", ("formats/packing.py", " & unsigned.qmax", ""))
fault(
    "running-variance-biased", "tests/nn/test_images.py", ("nn/images.py", "variance * count / (count - 1)", "variance")
)
fault(
    "warmup-starts-at-zero",
    "tests/nn/test_modules.py",
    ("nn/optim.py", "peak * (step + 1) / warmup", "peak * step / warmup"),
)
fault(
    "dropout-advances-in-eval",
    "tests/nn/test_modules.py",
    ("nn/dropout.py", "self.advancing * len(calls)", "len(calls)"),
)
