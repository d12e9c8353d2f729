"""Tensors, the tape and autograd."""

import gc
import operator
import weakref

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.core.graph import capture
from minqat.core.tensor import call

DEVICES = ["numpy", "cpu"]


def leaf(*shape, device="numpy", seed=0):
    return mq.Tensor(np.random.default_rng(seed).standard_normal(shape), requires_grad=True, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_of_broadcast_and_reused_values(device):
    a, b = leaf(3, 1, device=device), leaf(4, device=device, seed=1)
    (a * b + a).sum().backward()
    np.testing.assert_allclose(a.grad, np.full((3, 1), b.numpy().sum() + 4), 1e-6)
    np.testing.assert_allclose(b.grad, np.full(4, a.numpy().sum()), 1e-6)
    assert a.grad.dtype == (np.float64 if device == "numpy" else np.float32)


@pytest.mark.parametrize(
    "gradient", [[1.0, 2], np.array([1, 2]), mq.Tensor([1.0, 2]), mq.Tensor([1.0, 2], True, "numpy")]
)
def test_backward_adds_a_given_gradient(gradient):
    x = leaf(2)
    for _ in range(2):
        (3 * x).backward(gradient)
    np.testing.assert_array_equal(x.grad, [6, 12])
    assert not x.grad.requires_grad


def test_a_long_tape_needs_no_recursion():
    x = y = leaf(1)
    for _ in range(3000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


def test_a_tape_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        y = nn.tanh(leaf(2) * 2)
        node = weakref.ref(y.node)
        del y
        assert node() is None
    finally:
        gc.enable()


def test_no_grad_and_detach_record_nothing():
    x = leaf(2)
    with mq.no_grad():
        assert (x * 2).node is None
    (x * x.detach()).sum().backward()
    np.testing.assert_array_equal(x.grad, x)


@pytest.mark.parametrize("index", [1, -1, (..., 2), (slice(1, None), None, 0), (0, slice(None, -1), slice(1, 3))])
def test_indexing_is_numpys(index):
    x, expected = leaf(3, 4, 5), np.zeros((3, 4, 5))
    np.testing.assert_array_equal(x[index], x.numpy()[index], strict=True)
    x[index].sum().backward()
    expected[index] = 1
    np.testing.assert_array_equal(x.grad, expected)


def test_a_tensor_shares_no_memory_with_the_caller():
    array = np.ones(3, np.float32)
    x = mq.Tensor(array)
    array[0], x.numpy()[1] = 5, 5
    np.testing.assert_array_equal(x, [1, 1, 1])


def test_gradients_flow_between_devices():
    x = leaf(3)
    (x.to("cpu") * 2).sum().backward()
    assert x.grad.device == x.device
    np.testing.assert_array_equal(x.grad, [2, 2, 2])


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "matmul"])
def test_an_operator_takes_a_constant_on_either_side(name):
    apply, x, constant = getattr(operator, name), leaf(2, 2), np.array([[1.0, 2], [3, 5]])
    np.testing.assert_allclose(apply(x, constant), apply(x.numpy(), constant))
    np.testing.assert_allclose(apply(constant, x), apply(constant, x.numpy()))


def test_whole_numbers_are_held_up_to_the_ends_of_int32():
    assert mq.Tensor([-(2**31), 2**31 - 1]).numpy().tolist() == [-(2**31), 2**31 - 1]
    for beyond in (-(2**31) - 1, 2**31):
        with pytest.raises(mq.MinqatError, match="must fit int32"):
            mq.Tensor([0, beyond])


def test_a_module_that_moves_leaves_no_gradient_on_the_old_device():
    layer, x = nn.Linear(2, 1), np.ones((3, 2), np.float32)
    layer(x).sum().backward()
    assert layer.to("numpy").weight.grad is None
    layer(x).sum().backward()
    assert layer.weight.grad.numpy().tolist() == [[3, 3]]


@pytest.mark.parametrize("changed", range(3))
def test_backward_refuses_a_change_to_any_input(changed):
    inputs = leaf(2, 3), leaf(4, 3), leaf(4)
    y = call("linear", *inputs).sum()
    inputs[changed].assign(0)
    with pytest.raises(mq.MinqatError, match="changed after it ran"):
        y.backward()


def test_what_was_detached_stays_so_when_its_graph_is_called():
    x = leaf(2)
    graph = capture(lambda x: x * x.detach(), [x.spec], x.device)
    graph(x).sum().backward()
    np.testing.assert_array_equal(x.grad, x)


def changed_before_backward():
    x = leaf(2)
    y = (x * x).sum()
    x.assign(0)
    y.backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: leaf(2, 3) + leaf(2), r"Shapes \(2, 3\) and \(2,\) do not broadcast"),
        (lambda: nn.Sequential(nn.Linear(4, 2))(np.ones((5, 3))), r"0.linear: .* end in \(4,\), but is \(5, 3\)"),
        (lambda: leaf(2) + leaf(2, device="cpu"), "on numpy and on cpu"),
        (lambda: leaf(2).backward(), "needs a scalar"),
        (lambda: leaf(2).backward([1.0]), r"gradient has shape \(1,\)"),
        (lambda: mq.Tensor([1.0]).backward(), "requires_grad"),
        (lambda: mq.Tensor([1], requires_grad=True), "Only real values"),
        (lambda: mq.Tensor(["a"]), "real or whole numbers"),
        (lambda: mq.Tensor([1.0], device="metal"), "no device 'metal'"),
        (lambda: leaf(2, 3).reshape(4), "Cannot reshape"),
        (lambda: leaf(2, 3).sum(2), "no axis 2"),
        (lambda: leaf(4)[::2], "step of 1"),
        (changed_before_backward, "changed after it ran"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(mq.MinqatError, match=message):
        mistake()


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_threads_share_a_large_eager_call(axis):
    values = np.random.default_rng(0).standard_normal((1025, 2049), np.float32)
    scale = np.float32(0.1) if axis is None else np.linspace(0.05, 0.2, values.shape[axis], dtype=np.float32)
    results = []
    for device in DEVICES:
        x = mq.Tensor(values, requires_grad=True, device=device)
        y = mq.fake_quantize(x, scale, 1, -8, 7, axis)
        y.backward(values)
        results.append([y.numpy(), x.grad.numpy()])
    assert np.array_equal(*results)
