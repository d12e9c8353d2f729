"""Layers that have PyTorch's names give PyTorch's results and gradients."""

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from tests.support.own_models import normal

pytestmark = pytest.mark.slow
SEQUENCES, IMAGES = normal(3, 4, 11), normal(3, 4, 9, 10)
PLAIN = ["ELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU", "Mish", "ReLU6", "SiLU", "Softplus"]


def both(name, *arguments, **options):
    torch = pytest.importorskip("torch")
    return torch, getattr(nn, name)(*arguments, **options), getattr(torch.nn, name)(*arguments, **options)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        *[(name, (), {}) for name in PLAIN],
        ("GELU", ("none",), {}),
        ("RMSNorm", (10, 1e-3), {}),
        ("Conv1d", (4, 6, 4, 1, "same", 3), {"groups": 2}),
        ("Conv1d", (4, 8, 3, 2, 2), {"groups": 4, "bias": False}),
        ("Conv2d", (4, 6, (2, 3), (2, 1), (0, 3), (3, 2)), {}),
        ("Conv2d", (4, 4, 2, 1, "same"), {"groups": 4}),
        ("MaxPool1d", (3, 2, 1, 2), {"ceil_mode": True}),
        ("MaxPool2d", (2, 3, 1), {"ceil_mode": True}),
        ("AvgPool1d", (4, 3, 1, True, False), {}),
        ("AvgPool2d", (3, 2, 1, True), {}),
        ("AdaptiveAvgPool2d", ((4, 3),), {}),
        ("AdaptiveMaxPool2d", (1,), {}),
        ("AdaptiveMaxPool1d", (4,), {}),
        ("Upsample", ((13, 7),), {}),
        ("Upsample", (), {"scale_factor": 1.7}),
    ],
)
def test_layers(name, arguments, options):
    torch, ours, theirs = both(name, *arguments, **options)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    x = 3 * (SEQUENCES if name.endswith("1d") else IMAGES)
    inputs = mq.Tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
    outputs = ours(inputs[0]), theirs(inputs[1])
    for output in outputs:
        (output * output).sum().backward()
    np.testing.assert_allclose(outputs[0].numpy(), outputs[1].detach(), 1e-5, 1e-5)
    np.testing.assert_allclose(inputs[0].grad.numpy(), inputs[1].grad, 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_recurrent_stacks(name):
    torch, ours, theirs = both(name, 11, 5, 2, bidirectional=True)
    for layer, weights in zip(ours.layers, theirs.all_weights, strict=True):
        from_input, recurrent, bias, recurrent_bias = (each.detach().numpy().copy() for each in weights)
        if name == "GRU":
            layer.bias.assign(recurrent_bias[-5:])
            recurrent_bias[-5:] = 0
        layer.projection.load_state_dict({"weight": from_input, "bias": bias + recurrent_bias})
        layer.weight.assign(recurrent)
    (hiddens, state), (expected, last) = ours(SEQUENCES), theirs(torch.tensor(SEQUENCES).transpose(0, 1))
    np.testing.assert_allclose(hiddens.numpy(), expected.detach().transpose(0, 1), 1e-5, 1e-6)
    for found, wanted in zip(state, last) if name == "LSTM" else [(state, last)]:
        np.testing.assert_allclose(found.numpy(), wanted.detach().transpose(0, 1), 1e-5, 1e-6)
