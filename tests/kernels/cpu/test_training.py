"""Float convolutions against their references, and plans that are rearranged and fused against eager code."""

import copy

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.core.device import CPU, backend
from minqat.core.op import OPS
from minqat.kernels.cpu import CpuBackend, pieces, winograd
from minqat.ops.windows import Window
from tests.support.random_windows import random_convolution
from tests.support.records import assert_matches_reference
from tests.support.samples.common import Sample, normal
from tests.support.samples.conv import weight_shape

pytestmark = pytest.mark.usefixtures("guarded_memory")


def assert_convolution_matches(rng, convolution):
    images, window, shape = convolution[0], convolution[3]._asdict(), weight_shape(*convolution)
    x, weight, bias = normal(rng, *images), normal(rng, *shape) / shape[-1] ** 0.5, normal(rng, *shape[:-1])
    g = normal(rng, *OPS["conv"].reference(x, weight, bias, **window).shape)
    for name, sample in {
        "conv": Sample(x, weight, bias, **window),
        "conv_backward_input": Sample(g, weight, size=images[1:3], **window),
        "conv_backward_weight": Sample(g, x, shape=shape, **window),
    }.items():
        assert_matches_reference(backend(CPU), name, [sample])


@pytest.mark.parametrize("seed", range(60))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    assert_convolution_matches(rng, random_convolution(rng))


@pytest.mark.parametrize(
    ("images", "outputs", "padding"),
    [((5, 16, 16, 32), 16, (1, 1, 1, 1)), ((1, 9, 31, 16), 48, (0, 0, 0, 0)), ((2, 7, 8, 64), 64, (2, 0, 2, 2))],
)
def test_winograds_gradients(images, outputs, padding):
    convolution = images, 1, outputs, Window((3, 3), (1, 1), padding, (1, 1))
    assert winograd.suits(images, weight_shape(*convolution), convolution[3])
    assert_convolution_matches(np.random.default_rng(0), convolution)


class Branches(nn.Module):
    """Between its layers for images stands each kind of op that can keep channels last, and one that cannot."""

    def __init__(self):
        self.stem, self.body = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.excite, self.depthwise = nn.Conv2d(16, 16, 1), nn.Conv2d(24, 24, 3, 2, 1, groups=24)
        self.gain, self.head = nn.Parameter(np.linspace(0.5, 2, 16).reshape(16, 1, 1)), nn.Linear(24, 5)

    def forward(self, images):
        x = nn.relu(self.stem(images))
        x = nn.relu(self.body(x) * self.gain + x)
        x = x * nn.sigmoid(self.excite(x.mean((2, 3), keepdims=True)))
        y = self.depthwise(nn.concat([x, x[:, 3:11]], 1))
        return self.head(nn.relu(y).mean((2, 3)) + nn.softmax(y).sum(3).mean(2))


IMAGES = np.random.default_rng(0).standard_normal((6, 3, 9, 10), np.float32)


def planned_ops(monkeypatch):
    names, rearranged = [], CpuBackend.rearranged

    def noting(self, graph):
        graph = rearranged(self, graph)
        names[:] = [node.op.name for node in graph.needed()]
        return graph

    monkeypatch.setattr(CpuBackend, "rearranged", noting)
    return names


@pytest.mark.parametrize("micro_batch", [2, 6])
@pytest.mark.parametrize(
    "recipe",
    [None, {}, {"activation_per_channel": True}, {"activation_learned": True}, {"observer": "percentile"}],
    ids=str,
)
def test_a_step_is_that_of_the_numpy_device(recipe, micro_batch, monkeypatch):
    """At 16 bits, so that a value which rounds the other way moves nothing far. Narrowed grids make some clip."""
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 1)
    mq.manual_seed(0)
    model, names = Branches(), planned_ops(monkeypatch)
    if recipe is not None:
        model = mq.prepare(model, IMAGES, mq.Recipe(activation_bits=16, **recipe))
        mq.calibrate(model, IMAGES * 0.5)
    states = []
    for each in (copy.deepcopy(model).to("numpy"), model):
        optimizer = nn.SGD(each.parameters(), 1.0)
        nn.TrainStep(lambda x, each=each: (each(x) ** 2).mean(), optimizer, micro_batch=micro_batch)(IMAGES)
        states.append(each.state_dict())
    for name in [name for name in states[0] if not name.endswith(("buckets", "zero_point"))]:
        np.testing.assert_allclose(states[1][name], states[0][name], 2e-3, 2e-4, err_msg=name)
    assert names.count("transpose") <= 5, "the images, and the softmax's input and result, forward and backward"
    assert ("fused product" in names) == (recipe is not None)


def test_a_plain_network_moves_only_its_input_and_has_no_relu_left(monkeypatch):
    names, layers = (
        planned_ops(monkeypatch),
        [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.ReLU(), nn.MaxPool2d(2)],
    )
    model = mq.prepare(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), IMAGES)
    mq.calibrate(model, IMAGES)
    nn.TrainStep(lambda x: model(x).mean(), nn.SGD(model.parameters()))(IMAGES)
    assert names.count("transpose") == 1
    assert not {"relu", "relu_backward", "conv", "conv_backward_input"} & set(names)


def test_a_fused_observer_still_sees_nan():
    model = mq.prepare(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1)), IMAGES)
    mq.calibrate(model, IMAGES)
    model.parameters()[0].assign(np.full((4, 3, 3, 3), np.nan))
    with pytest.raises(mq.MinqatError, match=r"NaN|nan"):
        nn.TrainStep(lambda x: model(x).mean(), nn.SGD(model.parameters()))(IMAGES)


def test_a_blank_background_passes_no_gradient_through_a_relu():
    x = np.zeros((8, 16, 28, 28), np.float32)
    x[:, :, 7:21, 6:19] = np.random.default_rng(0).random((8, 16, 14, 13))
    model = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())
    model[0].bias.assign(np.zeros(16))
    mq.calibrate(qat := mq.prepare(model, x), [x])
    biases = []
    for each in (copy.deepcopy(qat).to("numpy"), qat):
        nn.TrainStep(lambda x, each=each: each(x).mean(), nn.SGD(each.parameters(), 1.0))(x)
        biases.append(next(value for key, value in each.state_dict().items() if key.endswith("bias")))
    np.testing.assert_allclose(*biases, rtol=2e-3)
