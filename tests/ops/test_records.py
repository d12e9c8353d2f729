"""Tests generated from the op records."""

import numpy as np
import pytest

from minqat.core.device import CPU, backend
from minqat.core.op import OPS, Spec
from minqat.core.tensor import State, Tensor, call, call_all
from tests.support.records import KERNEL_OPS, assert_matches_reference, samples
from tests.support.samples.common import normal
from tests.support.surrogate import Surrogate


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_cpu_kernel_matches_reference(name):
    assert_matches_reference(backend(CPU), name)


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_inferred_shapes_are_the_references(name):
    op = OPS[name]
    for sample in samples(name):
        with np.errstate(all="ignore"):
            results = op.reference(*sample.inputs, **sample.attrs)
        specs = op.infer(*[None if a is None else Spec(a.shape, a.dtype) for a in sample.inputs], **sample.attrs)
        shapes = [specs.shape] if isinstance(specs, Spec) else [spec.shape for spec in specs]
        assert shapes == [np.shape(r) for r in (results if isinstance(results, tuple) else [results])]


# These round in float32, which has no surrogate. They have a test of their own below.
BLOCK_OPS = ["fake_blocks", "fake_microscaled"]
DIFFERENTIABLE_OPS = sorted({name for name, op in OPS.items() if op.gradient} - {"move", *BLOCK_OPS})
# The inputs that have a gradient, where that is not every real one. Switches, rates and fixed grids have none.
LEARNED_INPUTS = {
    "attention": (0, 1, 2),
    "batch_norm": (0, 1, 2),
    "dropout": (0,),
    "fake_float": (0,),
    "glu": (0, 1),
    "gru": (0, 1, 2, 3),
    "hide": (0,),
    "off_zero": (0,),
    "learned_grids": (0,),
    "lstm": (0, 1, 2, 3, 7),
}
# The input that is a learned grid. Its scale and its zero point are moved in turn, and its other rows never.
LEARNED_GRID = {"fake_quantize": 1, "pin": 1, "lstm": 7}


def is_real(array):
    return array is not None and array.dtype.kind == "f"


def smooth_points(name):
    """The inputs, in float64, and the attrs of each sample at which the op has a slope."""
    for sample in samples(name):
        if sample.smooth and any(map(is_real, sample.inputs)):
            yield [np.asarray(a, np.float64) if is_real(a) else a for a in sample.inputs], sample.attrs


def directions(rng, name, index, shape):
    for _ in range(3):
        direction = rng.standard_normal(shape)
        if LEARNED_GRID.get(name) == index:
            yield from (direction * row[:, None] for row in np.eye(len(direction))[:2])
        else:
            yield direction


def slope_along(surrogate, arrays, index, direction, weights):
    """Outputs are subtracted before they are summed, since a hidden score would drown the others."""
    after, before = (
        surrogate([*arrays[:index], arrays[index] + step * direction, *arrays[index + 1 :]]) for step in (1e-6, -1e-6)
    )
    return sum(((a - b) * weight).sum() for a, b, weight in zip(after, before, weights)) / 2e-6


@pytest.mark.parametrize("name", DIFFERENTIABLE_OPS)
def test_gradient_matches_finite_differences(name):
    op, rng, checked = OPS[name], np.random.default_rng(1), 0
    for arrays, attrs in smooth_points(name):
        tensors = [None if a is None else Tensor(a, is_real(a), "numpy") for a in arrays]
        outputs = call_all(name, *tensors, **attrs)[: op.results]
        weights = [rng.standard_normal(output.shape) for output in outputs]
        sum((output * weight).sum() for output, weight in zip(outputs, weights)).backward()

        surrogate = Surrogate(op, arrays, attrs)
        damping = attrs.get("damping", 1)  # a learned grid's gradient is this share of its slope
        for index in LEARNED_INPUTS.get(name, range(len(arrays))):
            if not is_real(arrays[index]):
                continue
            gradient = tensors[index].grad.numpy()
            assert gradient.shape == arrays[index].shape
            for direction in directions(rng, name, index, gradient.shape):
                slope = slope_along(surrogate, arrays, index, direction, weights)
                assert (gradient * direction).sum() / damping == pytest.approx(slope, rel=1e-5, abs=1e-6), index
                checked += 1
    assert checked


def test_every_op_that_rounds_has_a_sample_that_clips_at_each_site():
    """Otherwise the check above could not tell whether clipping stops the gradient."""
    clips_everywhere = {}
    for name in DIFFERENTIABLE_OPS:
        for point in smooth_points(name):
            if (surrogate := Surrogate(OPS[name], *point)).residuals:
                partly = all(0 < np.mean(below | above) < 1 for below, above in surrogate.sides)
                clips_everywhere[name] = clips_everywhere.get(name) or partly
    rounding_ops = "attention", "fake_float", "fake_quantize", "glu", "gru", "learned_grids", "lstm", "pin"
    assert clips_everywhere == dict.fromkeys(rounding_ops, True)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("name", BLOCK_OPS)
def test_a_block_passes_its_gradient_through_untouched(name, device):
    """A block's scale follows its values, so nothing counts as clipped."""
    rng = np.random.default_rng(1)
    for sample in samples(name):
        x, arriving = Tensor(sample.inputs[0], True, device), normal(rng, *sample.inputs[0].shape)
        call(name, x, *[None if a is None else State(a) for a in sample.inputs[1:]], **sample.attrs).backward(arriving)
        np.testing.assert_array_equal(x.grad, arriving)
