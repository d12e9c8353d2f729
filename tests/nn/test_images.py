"""Convolutions, pooling and batch norm: as layers, and through `prepare`."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from tests.support.images import IMAGES, MODELS, trained_a_little
from tests.support.observing import assert_same_state
from tests.support.paths import ROOT

DIGITS = ROOT.parent / "shared/data/digits.csv"


def windows(images, size, stride, padding, fill):
    padded = np.pad(images, [(0, 0), (0, 0), *[(margin, margin) for margin in padding]], constant_values=fill)
    starts = [range(0, length - each + 1, step) for length, each, step in zip(padded.shape[2:], size, stride)]
    return np.array([[padded[..., i : i + size[0], j : j + size[1]] for j in starts[1]] for i in starts[0]])


@pytest.mark.parametrize(
    ("stride", "padding", "groups"), [((1, 1), (0, 0), 1), ((2, 3), (1, 2), 2), ((1, 2), (3, 0), 4)]
)
def test_a_convolution_is_the_sum_over_each_window(stride, padding, groups):
    layer = nn.Conv2d(4, 8, (3, 2), stride, padding, groups=groups)
    seen, weight = windows(IMAGES, (3, 2), stride, padding, 0), layer.weight.numpy()
    found = layer(IMAGES).numpy()
    for output, bias in enumerate(layer.bias.numpy()):
        own = np.split(seen, groups, 3)[output * groups // 8]
        np.testing.assert_allclose(found[:, output], np.einsum("ijbchw,chw->bij", own, weight[output]) + bias, 0, 1e-5)


@pytest.mark.parametrize(("layer", "fill", "reduce"), [(nn.MaxPool2d, -np.inf, np.max), (nn.AvgPool2d, 0, np.mean)])
def test_pooling_reduces_each_window(layer, fill, reduce):
    images = IMAGES - 9  # below zero, where padding with zeros would win a maximum
    expected = reduce(windows(images, (3, 2), (2, 1), (1, 1), fill), (4, 5)).transpose(2, 3, 0, 1)
    np.testing.assert_allclose(layer((3, 2), (2, 1), 1)(images).numpy(), expected, 1e-6)


def test_batch_norm_learns_running_statistics_in_training_only_and_alike_in_a_plan():
    eager, planned, images = nn.BatchNorm(4, momentum=1), nn.BatchNorm(4, momentum=1), 3 * IMAGES + 5
    normalised = eager(images).numpy()
    np.testing.assert_allclose([normalised.mean((0, 2, 3)), normalised.std((0, 2, 3))], [[0] * 4, [1] * 4], 0, 1e-5)
    mq.Plan(planned, threads=2)(images)
    eager.eval()(IMAGES)
    state = eager.state_dict()
    np.testing.assert_allclose(state["running_mean"], images.mean((0, 2, 3)), 1e-5)
    np.testing.assert_allclose(state["running_var"], images.var((0, 2, 3), ddof=1), 1e-5)
    assert_same_state(planned.state_dict(), state)
    np.testing.assert_allclose(mq.Plan(planned, micro_batch=2)(images), normalised, 0, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_folding_keeps_the_function_and_the_gradients_of_eval_mode(name):
    model = trained_a_little(name)
    prepared = mq.prepare(model, IMAGES)
    prepared.train().quantizing = False
    outputs = [each(IMAGES) for each in (model, prepared)]
    assert "batch_norm" not in {node.op.name for node in prepared.graph.nodes}
    np.testing.assert_allclose(outputs[1].numpy(), outputs[0].numpy(), 0, 1e-4)
    for output in outputs:
        (output**2).mean().backward()
    for ours, theirs in zip(prepared.model.parameters(), model.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), 1e-3, 1e-5)
    assert_same_state(prepared.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("before", [lambda: nn.Linear(2, 2), nn.Tanh], ids=["into a layer", "on its own"])
def test_a_folded_norm_is_its_formula_even_where_epsilon_is_all_the_variance(before):
    mq.manual_seed(0)
    first, norm, x = before(), nn.BatchNorm(2, epsilon=0.25), np.float32([[1, -2], [0.5, 3]])
    norm.load_state_dict({"weight": [2, -3], "bias": [1, 4], "running_mean": [5, -1], "running_var": [0, 3.75]})
    prepared = mq.prepare(nn.Sequential(first, norm), x)
    prepared.eval().quantizing = False
    np.testing.assert_allclose(prepared(x), (first(x).numpy() - [5, -1]) / [0.5, 2] * [2, -3] + [1, 4], 1e-5)


def test_a_block_of_convolution_norm_relu_and_pooling_rounds_once():
    prepared = mq.prepare(trained_a_little("plain"), IMAGES)
    assert list(prepared.quantizers) == ["input.0", "0.linear.weight", "2.relu", "5.linear.weight", "5.linear"]


def test_grids_by_channel_follow_the_channels_of_an_image():
    prepared = mq.prepare(trained_a_little("plain"), IMAGES, mq.Recipe(activation_per_channel=True))
    mq.calibrate(prepared, IMAGES)
    by_channel = prepared.quantizers["2.relu.channels"]
    assert by_channel.axis == 1 and len(set(by_channel.scale)) == 5


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("3 groups must divide", lambda: nn.Conv2d(4, 6, 3, groups=3)),
        ("kernel_size must be a whole number", lambda: nn.Conv2d(4, 6, 0)),
        ("stride must be a whole number", lambda: nn.MaxPool2d(2, 1.5)),
        ("with a stride of 1, 'same'", lambda: nn.Conv2d(4, 6, 3, 2, padding="same")),
        ("at most half the window", lambda: nn.AvgPool2d(2, padding=2)),
        (r"takes \(batch, 3, height, width\)", lambda: nn.Conv2d(3, 6, 3)(IMAGES)),
        (r"must be \(batch, channels, height, width\)", lambda: nn.Conv2d(4, 6, 3)(IMAGES[0])),
        ("does not fit", lambda: nn.MaxPool2d(8)(IMAGES)),
        (r"must be \(batch, 3, ...\)", lambda: nn.BatchNorm(3)(IMAGES)),
        ("one value a channel", lambda: nn.BatchNorm(4)(IMAGES[:1, :, 0, 0])),
        ("holds NaN", lambda: nn.BatchNorm(4)(IMAGES * np.nan)),
    ],
)
def test_bad_input_is_named(message, mistake):
    with pytest.raises(mq.MinqatError, match=message):
        mistake()


@pytest.mark.slow
def test_outputs_gradients_and_running_statistics_match_pytorch():
    torch = pytest.importorskip("torch")

    def layers(library, norm):
        convolutions = library.Conv2d(4, 6, (3, 2), (1, 2), 2, groups=2), library.Conv2d(6, 3, 2, bias=False)
        pools = library.MaxPool2d(3, 2, 1), library.AvgPool2d(2, 1, 1)
        return library.Sequential(
            *itertools.chain(*zip(convolutions, (norm(6), norm(3)), pools)), library.ReLU(), library.Flatten()
        )

    ours, theirs = layers(nn, nn.BatchNorm), layers(torch.nn, torch.nn.BatchNorm2d)
    theirs.load_state_dict({name: torch.tensor(array) for name, array in ours.state_dict().items()}, strict=False)
    for training in (True, False):
        found, expected = ours.train(training)(IMAGES), theirs.train(training)(torch.tensor(IMAGES))
        np.testing.assert_allclose(found.numpy(), expected.detach(), 0, 1e-5)
        for output in (found, expected):
            (output**2).mean().backward()
        for name, parameter in theirs.named_parameters():
            np.testing.assert_allclose(ours.named_parameters()[name].grad.numpy(), parameter.grad, 1e-3, 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not DIGITS.exists(), reason="needs ../shared/data/digits.csv")
def test_the_digits_example_stays_within_a_point_of_float_at_w4a4(tmp_path):
    command = [sys.executable, ROOT / "examples/digits.py", DIGITS, "--seeds", "3", "--out", tmp_path / "model"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    _, in_float, _, _, in_integers = np.loadtxt(lines[2:]).T
    assert len(in_float) == 3 and (in_float >= 97).all() and (in_float - in_integers <= 1).all()
    assert mq.load(tmp_path / "model").inputs[0].shape == (1, 8, 8)
