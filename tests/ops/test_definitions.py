"""Ops against their definitions, worked out here. A kernel that agrees with its reference may share its mistake."""

import math
from fractions import Fraction

import numpy as np
import pytest

from minqat.core.device import CPU, NUMPY, backend
from minqat.core.op import OPS
from minqat.ops.elementwise import UNARY
from minqat.ops.windows import NO_MARGINS, Window
from tests.support.records import run
from tests.support.samples.common import Sample, normal, sample_grid
from tests.support.samples.conv import CONVOLUTIONS


@pytest.fixture(params=["numpy", "cpu"])
def compute(request):
    """A function that gives an op's outputs on one device, for inputs that it makes float32."""
    device = NUMPY.memory if request.param == "numpy" else backend(CPU)

    def compute(name, *inputs, **attrs):
        return run(device, OPS[name], Sample(*[x if x is None else np.asarray(x, np.float32) for x in inputs], **attrs))

    return compute


ACTIVATIONS = {
    "relu": lambda x: max(x, 0),
    "elu": lambda x: x if x > 0 else math.exp(x) - 1,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "tanh": math.tanh,
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "abs": abs,
    "exp": math.exp,
    "log": math.log,
    "sqrt": math.sqrt,
    "erf": math.erf,
    "gelu_erf": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "hardsigmoid": lambda x: min(max(x + 3, 0), 6) / 6,
    "hardswish": lambda x: x * min(max(x + 3, 0), 6) / 6,
    "softplus": lambda x: math.log1p(math.exp(x)),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
}


@pytest.mark.parametrize("name", UNARY)
def test_each_activation_is_its_textbook_formula(compute, name):
    x = np.arange(1 if name in ("log", "sqrt") else -48, 49) / 8
    np.testing.assert_allclose(compute(name, x)[0], [ACTIVATIONS[name](each) for each in x], 1e-6, 1e-6)


def test_the_exponential_inside_activations_is_within_two_ulp(compute):
    x = np.random.default_rng(0).uniform(-87, 0, 4000).astype(np.float32)
    (slope,) = compute("elu_backward", np.ones_like(x), x)  # below zero, it is exp(x) and nothing else
    np.testing.assert_allclose(slope, np.exp(x.astype(np.float64)), 2 * np.finfo(np.float32).eps)


@pytest.mark.parametrize(("name", "slopes"), [("relu", [0, 0, 0, 1]), ("abs", [-1, 0, 0, 1])])
def test_the_slope_at_a_kink_is_zero(compute, name, slopes):
    """Zero lies on every grid, so rounded values meet the kink all the time."""
    assert compute(f"{name}_backward", np.ones(4), [-1e-30, -0.0, 0.0, 1e-30])[0].tolist() == slopes


def test_the_first_of_tied_maxima_gets_the_whole_gradient(compute):
    x, rows = (
        np.reshape([1, 5, 5, 7, 7, 7, 1, np.nan, np.nan], (1, 3, 3, 1)),
        Window((1, 3), (1, 1), NO_MARGINS, (1, 1)),
    )
    (y,) = compute("max_pool", x, **rows._asdict())
    (gradient,) = compute("max_pool_backward", np.reshape([2, 3, 4], y.shape), x, y, **rows._asdict())
    assert gradient.squeeze().tolist() == [[0, 2, 0], [3, 0, 0], [0, 4, 0]]


@pytest.mark.parametrize("case", range(len(CONVOLUTIONS)))
def test_a_convolution_is_a_sum_of_shifted_images(compute, case):
    rng, (images, groups, outputs, window) = np.random.default_rng(0), CONVOLUTIONS[case]
    x, weight = rng.integers(-4, 5, images), rng.integers(-4, 5, (groups, outputs, images[3] // groups, *window.kernel))
    (y,) = compute("grouped_conv", x, weight.reshape(groups, outputs, -1), None, **window._asdict())
    padded = np.pad(x, [(0, 0), window.padding[::2], window.padding[1::2], (0, 0)])
    (down, across), (height, width), expected = window.stride, y.shape[1:3], 0
    for i, j in np.ndindex(window.kernel):
        shifted = padded[:, i * window.dilation[0] :: down, j * window.dilation[1] :: across]
        by_group = shifted[:, :height, :width].reshape(*y.shape[:3], groups, -1)
        expected += np.einsum("bhwgc,goc->bhwgo", by_group, weight[..., i, j])
    assert height == shifted.shape[1] and width == shifted.shape[2]
    np.testing.assert_array_equal(y, expected.reshape(y.shape))


def test_a_maximum_keeps_nan_from_either_side(compute):
    np.testing.assert_array_equal(compute("maximum", [np.nan, 1, 2], [1, np.nan, 3])[0], [np.nan, np.nan, 3])


@pytest.mark.parametrize("zero_point", [-3, 0, 1, 2])
def test_ties_go_to_an_even_step_whatever_the_zero_point(compute, zero_point):
    quarters = range(-50, 51)
    codes = [round(Fraction(quarter, 4)) + zero_point for quarter in quarters]
    y, inside = compute("fake_quantize", np.divide(quarters, 8), sample_grid(0.5, zero_point), axes=(0, 0))
    assert y.tolist() == [(min(max(code, -8), 7) - zero_point) / 2 for code in codes]
    assert inside.tolist() == [-8 <= code <= 7 for code in codes]


def test_a_fitted_zero_point_is_the_nearest_code(compute):
    rows = [[-3.25, 11.75], [-3.75, 11.25], [1, 15], [-15, -1]]  # each spans 15 with zero, so its scale is 1
    (grid,) = compute("weight_grids", rows, None, None, 1, channels=4, qmin=-8, qmax=7, symmetric=False)
    assert grid[:2].tolist() == [[1, 1, 1, 1], [-5, -4, -8, 7]]


def test_a_bias_of_either_sign_raises_a_fitted_or_learned_scale(compute):
    bias, input_grid, tiny = [4, -2], sample_grid(0.25), 2.0**-40
    fitted = compute("weight_grids", [[tiny]] * 2, bias, input_grid, 1, channels=2, qmin=-7, qmax=7, symmetric=True)
    start = sample_grid([tiny] * 2)
    learned = compute("learned_grids", np.zeros((2, 2)), start, bias, input_grid, pace=1, damping=1, symmetric=True)
    for grid, *_, bias_grid in (fitted, learned):
        assert grid[0].tolist() == [2.0**-26, 2.0**-27]
        assert (bias / bias_grid[0]).tolist() == [2**30, -(2**30)]


@pytest.mark.parametrize(
    ("max_norm", "loss", "last", "factor"),
    [(2.5, 1, 4, 0.5), (5, None, 4, 1), (9, -1, 4, 1), (9, 1, np.inf, np.nan)]
    + [(9, loss, 4, np.nan) for loss in (np.inf, -np.inf, np.nan)],
)
def test_clipping_scales_the_joint_norm_and_refuses_what_is_not_finite(compute, max_norm, loss, last, factor):
    np.testing.assert_array_equal(compute("clip_factor", max_norm, loss, [3], [0, last])[0], factor)


def test_sgd_and_adam_are_the_published_updates(compute):
    rng, rate, decay, factor = np.random.default_rng(0), 0.1, 0.3, 0.5
    weight, mean, square, g = normal(rng, 4, 19).astype(np.float64)
    square, clipped = square**2, g * factor

    velocity = 0.9 * mean + clipped + decay * weight
    updated = compute("sgd", weight, mean, g, factor, [rate, decay, 0.9])
    np.testing.assert_allclose(updated, [weight - rate * velocity, velocity], 1e-5, 1e-6)

    step, epsilon = 3, 0.25  # large, so that its place in the formula matters
    new_mean, new_square = 0.9 * mean + 0.1 * clipped, 0.8 * square + 0.2 * clipped**2
    direction = new_mean / (1 - 0.9**step) / (np.sqrt(new_square / (1 - 0.8**step)) + epsilon)
    settings = [rate, decay, 0.1, 0.2, epsilon, 1 / (1 - 0.9**step), 1 / (1 - 0.8**step)]
    updated = compute("adam", weight, mean, square, g, factor, settings)
    np.testing.assert_allclose(
        updated, [weight * (1 - rate * decay) - rate * direction, new_mean, new_square], 1e-5, 1e-6
    )
