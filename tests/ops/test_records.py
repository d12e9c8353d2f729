"""Tests generated from the op records."""

import numpy as np
import pytest

from minqat.core.device import CPU, backend
from minqat.core.op import OPS, Spec
from minqat.core.tensor import Tensor, call_all
from tests.support.records import KERNEL_OPS, assert_matches_reference, samples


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


@pytest.mark.parametrize("name", sorted(name for name, op in OPS.items() if op.gradient and name != "move"))
def test_gradient_matches_finite_differences(name):
    op, rng, checked = OPS[name], np.random.default_rng(1), 0
    # Grids are not smooth, and switches and rates have no gradient.
    differentiable = 1 if name in ("fake_quantize", "fake_blocks", "fake_float", "dropout", "learned_grids") else None
    differentiable = 3 if name == "batch_norm" else differentiable

    def objective(arrays, attrs, weights):
        tensors = [None if a is None else Tensor(a, a.dtype.kind == "f", "numpy") for a in arrays]
        outputs = call_all(name, *tensors, **attrs)[: op.results]
        weights += [rng.standard_normal(output.shape) for output in outputs[len(weights) :]]
        return sum((output * weight).sum() for output, weight in zip(outputs, weights)), tensors

    for sample in samples(name):
        if not sample.smooth or all(a is None or a.dtype.kind != "f" for a in sample.inputs):
            continue
        arrays = [a if a is None or a.dtype.kind != "f" else np.asarray(a, np.float64) for a in sample.inputs]
        weights = []
        value, tensors = objective(arrays, sample.attrs, weights)
        value.backward()
        for index, tensor in enumerate(tensors[:differentiable]):
            if tensor is None or not tensor.requires_grad:
                continue
            for _ in range(3):
                direction = rng.standard_normal(tensor.shape)
                ends = [
                    objective(
                        [*arrays[:index], arrays[index] + step * direction, *arrays[index + 1 :]], sample.attrs, weights
                    )[0]
                    for step in (1e-6, -1e-6)
                ]
                assert tensor.grad.shape == tensor.shape
                slope = (ends[0].item() - ends[1].item()) / 2e-6
                assert (tensor.grad.numpy() * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)
                checked += 1
    assert checked
