"""Modules, losses and optimizers."""

import copy
import random

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from tests.support.models import random_inputs, small_tft
from tests.support.runs import TINY


def test_state_survives_a_file(tmp_path):
    saved, other = small_tft(seed=1).to("numpy"), small_tft(seed=2).to("numpy")
    inputs = random_inputs(saved, 3)
    saved(*inputs)  # moves dropout on
    saved.save_state(tmp_path / "state.safetensors")
    other.load_state(tmp_path / "state.safetensors")
    np.testing.assert_array_equal(other(*inputs), saved(*inputs))


def test_a_state_that_does_not_fit_changes_nothing():
    model = nn.Linear(3, 2)
    before = model.weight.numpy()
    for state, message in (
        ({"weight": np.zeros((2, 3))}, "lacks entries: bias"),
        ({"weight": np.zeros((2, 3)), "bias": np.zeros(3)}, r"bias has shape \(3,\)"),
    ):
        with pytest.raises(mq.MinqatError, match=message):
            model.load_state_dict(state)
    np.testing.assert_array_equal(model.weight, before)


def test_parameters_are_found_in_containers_and_listed_once():
    class Shared(nn.Module):
        def __init__(self):
            self.layers = {"a": [nn.Linear(2, 2, bias=False)]}
            self.again = self.layers["a"][0]

    assert list(Shared().named_parameters()) == ["layers.a.0.weight"]


def test_dropout_keeps_the_mean_and_is_off_in_eval():
    dropout, ones = nn.Dropout(0.25).to("numpy"), np.ones(40_000, np.float32)
    first, second = dropout(ones).numpy(), dropout(ones).numpy()
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.015)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.005)
    np.testing.assert_array_equal(dropout.eval()(ones), ones)


def test_evaluating_between_steps_changes_no_dropout_mask():
    dropout, ones = nn.Dropout(0.5).to("numpy"), np.ones(100, np.float32)
    undisturbed = copy.deepcopy(dropout)
    dropout.eval()(ones)
    np.testing.assert_array_equal(dropout.train()(ones), undisturbed(ones))


def test_causal_attention_does_not_see_ahead():
    attention = nn.Attention(6, 2, causal=True).to("numpy")
    x = np.random.default_rng(0).standard_normal((1, 5, 6), np.float32)
    before = attention(x).numpy()
    x[:, 3:] += 9
    assert (attention(x).numpy() == before).all(-1).tolist() == [[True, True, True, False, False]]


def test_losses_by_hand():
    prediction = mq.Tensor([[1.0, 3.0]], device="numpy")
    assert nn.mse_loss(prediction, [[2.0, 0.0]]).item() == 5
    assert nn.pinball_loss(prediction, [2.5], [0.1, 0.8]).item() == pytest.approx((0.1 * 1.5 + 0.2 * 0.5) / 2)
    assert nn.cross_entropy(prediction * 1000, [0]).item() == 2000
    assert nn.cross_entropy(prediction, [1]).item() == pytest.approx(np.log(1 + np.exp(-2)))


def step_once(make, gradient):
    weight = mq.Tensor([1.0, 1.0], requires_grad=True, device="numpy")
    (weight * gradient).sum().backward()
    make([weight]).step()
    return weight.numpy()


def test_first_steps_by_hand():
    np.testing.assert_allclose(step_once(lambda p: nn.SGD(p, 0.1), [3.0, -4.0]), [0.7, 1.4], 1e-6)
    np.testing.assert_allclose(step_once(lambda p: nn.SGD(p, 0.1, clip_norm=1), [3.0, -4.0]), [0.94, 1.08], 1e-6)
    np.testing.assert_allclose(step_once(lambda p: nn.Adam(p, 0.1), [3.0, -4.0]), [0.9, 1.1], 1e-6)
    np.testing.assert_allclose(step_once(lambda p: nn.AdamW(p, 0.1), [3.0, -4.0]), [0.899, 1.099], 1e-6)


def test_cosine_schedule():
    rate = nn.cosine_schedule(2.0, 110, warmup=10, final=1.0)
    assert [rate(step) for step in (0, 9, 10, 60, 110, 999)] == pytest.approx([0.2, 2, 2, 1.5, 1, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Attention(10, 4), "4 heads do not divide the width 10"),
        (lambda: nn.Linear(0, 2), "inputs must be a whole number of at least 1"),
        (lambda: nn.Dropout(1), "below 1"),
        (lambda: nn.Embedding(3, 2).to("numpy")(np.array([3])), "Category 3 is out of range"),
        (lambda: nn.mse_loss(mq.Tensor(np.ones((4, 1))), np.ones(4)), r"need targets of \(4, 1\)"),
        (lambda: nn.mse_loss(mq.Tensor([np.nan], device="numpy"), [0.0]), "The loss is nan"),
        (lambda: nn.cross_entropy(mq.Tensor([[0.0, 1.0]]), [2]), "Label 2 is out of range"),
        (lambda: nn.Adam([]), "no parameters"),
        (lambda: step_once(nn.Adam, [np.inf, 0.0]), "gradient is not finite"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(mq.MinqatError, match=message):
        mistake()


def test_pytorchs_count_of_batches_is_accepted_where_it_belongs():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2))
    state = model.state_dict() | {"1.running_mean": np.float32([3, 4])}
    model.load_state_dict(state | {"1.num_batches_tracked": np.array(7)})
    np.testing.assert_equal(model.state_dict(), state)
    with pytest.raises(mq.MinqatError, match=r"unknown entries: 0\.num_batches_tracked"):
        model.load_state_dict(state | {"0.num_batches_tracked": np.array(7)})


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_a_loss_on_an_lstms_cell_alone_has_its_gradient(device):
    lstm, gradients = nn.LSTM(2, 3).to(device), []
    for also_hidden in (False, True):
        lstm.weight.grad, (hiddens, (_, cell)) = None, lstm(np.ones((2, 4, 2), np.float32))
        (cell.sum() + 0 * hiddens.sum() if also_hidden else cell.sum()).backward()
        assert lstm.weight.grad is not None
        gradients.append(lstm.weight.grad.numpy())
    assert gradients[0].any() and np.array_equal(*gradients)


def test_training_a_forecaster_leaves_the_callers_generators_alone():
    def draws():
        return nn.Linear(2, 2).weight.numpy().tolist(), np.random.random(), random.random()

    def seed():
        mq.manual_seed(5), np.random.seed(5), random.seed(5)

    seed()
    expected = draws()
    seed()
    mq.forecast.train({"load": np.sin(np.arange(120))}, **TINY)
    assert draws() == expected
