"""A batch of no rows gets the right result or a message, and a ragged list gets a message."""

import numpy as np
import pytest

import minqat as mq
from minqat import nn

RAGGED = [[1.0, 2.0], [3.0]]
LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (4,)),
    "grouped": (lambda: nn.Linear(4, 3, groups=2), (2, 4)),
    "norm": (lambda: nn.LayerNorm(4), (4,)),
    "attention": (lambda: nn.Attention(4, 2), (3, 4)),
    "convolution": (lambda: nn.Conv2d(2, 4, 3, groups=2), (2, 4, 4)),
    "pooling": (lambda: nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Flatten()), (1, 4, 4)),
    "batch norm": (lambda: nn.BatchNorm(4).eval(), (4,)),
    "lstm": (lambda: nn.Sequential(nn.LSTM(4, 3), lambda result: result[1][0]), (2, 4)),
    "others": (lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.GELU(), nn.Softmax(), lambda x: x[:, 1:]), (4,)),
}


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("name", LAYERS)
def test_no_rows_give_no_rows_and_gradients_of_zero(name, device):
    build, shape = LAYERS[name]
    layer = build().to(device)
    y = layer(np.zeros((0, *shape), np.float32))
    assert y.numpy().shape == (0, *layer(np.zeros((1, *shape), np.float32)).shape[1:])
    (total := y.sum()).backward()
    assert total.item() == 0 and not any(parameter.grad.numpy().any() for parameter in layer.parameters())


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_no_rows_can_be_joined_to_some(device):
    some = mq.Tensor(np.ones((2, 3)), True, device)
    joined = nn.concat([mq.Tensor(np.ones((0, 3)), device=device), some, mq.Tensor(np.ones((0, 3)), device=device)], 0)
    joined.sum().backward()
    assert joined.numpy().tolist() == some.grad.numpy().tolist() == [[1] * 3] * 2


def linear():
    return nn.Linear(2, 2).to("numpy")


def prepared():
    mq.calibrate(model := mq.prepare(linear(), np.eye(2)), [np.eye(2)])
    return model


def step():
    model = linear()
    return nn.TrainStep(lambda x: model(x).mean(), nn.SGD(model.parameters()))


def tensor(x):
    return mq.Tensor(x, device="numpy")


USES = {
    "a mean": lambda x: tensor(x).mean(),
    "a loss": lambda x: nn.mse_loss(tensor(np.ones((len(x), 2))), x),
    "a plan": lambda x: mq.Plan(linear())(x),
    "a step": lambda x: step()(x),
    "calibrate": lambda x: mq.calibrate(prepared(), [(x,)]),
    "a dynamic model": lambda x: mq.quantize_dynamic(linear(), np.eye(2), device="numpy")(x),
    "batch norm": lambda x: nn.BatchNorm(2).to("numpy")(tensor(x)),
    "an observer": lambda x: mq.observers.MinMax().observe(x),
    "quantize": mq.quantize,
    "a fitted grid": mq.fake_quantize,
}
ONLY_RAGGED = {
    "a parameter": nn.Parameter,
    "an operand": lambda x: tensor(np.eye(2)) + x,
    "assign": lambda x: linear().weight.assign(x),
    "a gradient": lambda x: linear()(np.eye(2)).backward(x),
    "labels": lambda x: nn.cross_entropy(tensor(np.eye(2)), x),
    "a state": lambda x: linear().load_state_dict({"weight": x, "bias": [0, 0]}),
    "an example": lambda x: mq.prepare(linear(), (x,)),
    "an integer model": lambda x: mq.convert(prepared())(x),
    "a scale": lambda x: mq.fake_quantize(np.eye(2), x, 0, -8, 7),
    "a given grid": lambda x: mq.quantize(np.eye(2), scale=x),
    "a quantizer": mq.FakeQuantize,
}


@pytest.mark.parametrize("name", USES)
def test_what_needs_a_row_says_so(name):
    with pytest.raises(mq.MinqatError, match=r"empty|no values|one value a channel"):
        USES[name](np.zeros((0, 2), np.float32))


@pytest.mark.parametrize("name", USES | ONLY_RAGGED)
def test_a_ragged_list_is_named(name):
    with pytest.raises(mq.MinqatError, match="rows of different lengths"):
        (USES | ONLY_RAGGED)[name](RAGGED)


def test_a_prepared_model_evaluates_no_rows():
    assert prepared().eval()(np.zeros((0, 2), np.float32)).shape == (0, 2)
