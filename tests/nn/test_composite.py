"""The functions that are written in other ops, against their definitions in NumPy."""

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from tests.support.own_models import normal, padding_mask

X = normal(5, 6, 8)
MASK = padding_mask(5, 6)


def softmax(x):
    return np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True)


def tensor(values):
    return mq.Tensor(values, device="numpy")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: nn.amax(x, (1, 2)), X.max((1, 2))),
        (lambda x: nn.amax(x, 1, keepdims=True), X.max(1, keepdims=True)),
        (lambda x: nn.flip(x, 1), X[:, ::-1]),
        (lambda x: nn.index_select(x, -1, [3, 3, 0]), X[..., [3, 3, 0]]),
        (lambda x: nn.pad(x, (1, 2, 3, 0)), np.pad(X, [(0, 0), (3, 0), (1, 2)])),
        (lambda x: nn.pad(x, (2, 1), "reflect"), np.pad(X, [(0, 0), (0, 0), (2, 1)], "reflect")),
        (lambda x: nn.pad(x, (2, 1), "replicate"), np.pad(X, [(0, 0), (0, 0), (2, 1)], "edge")),
        (lambda x: nn.pad(x, (2, 1), "circular"), np.pad(X, [(0, 0), (0, 0), (2, 1)], "wrap")),
        (lambda x: nn.expand_as(X[0, 0], x[:, :1]), np.broadcast_to(X[0, 0], (5, 1, 8))),
        (lambda x: nn.log_softmax(x * 40), np.log(softmax(X.astype(float) * 40))),
        (nn.normalize, X / np.linalg.norm(X, axis=-1, keepdims=True)),
        (lambda x: nn.normalize(x * 0), X * 0),
        (lambda x: nn.rms_norm(x, epsilon=0.5), X / np.sqrt((X**2).mean(-1, keepdims=True) + 0.5)),
        (lambda x: nn.masked_fill(x, tensor(MASK)[..., None], 7), np.where(MASK[..., None], 7, X)),
        (lambda x: nn.masked_mean(x, tensor(MASK)), (X * MASK[..., None]).sum(1) / MASK.sum(1, keepdims=True)),
        (lambda x: nn.masked_mean(x, tensor(MASK * 0)), np.zeros((5, 8))),
        (lambda x: nn.clamp(x, max=0.5), np.minimum(X, 0.5)),
        (lambda x: nn.relu6(x * 9), np.clip(X * 9, 0, 6)),
        (nn.Upsample(scale_factor=2), X.repeat(2, 2)),
        (nn.Upsample(3), X[..., [0, 2, 5]]),
        (nn.AdaptiveAvgPool1d(3), np.stack([X[..., :3].mean(2), X[..., 2:6].mean(2), X[..., 5:].mean(2)], 2)),
        (nn.MaxPool1d(3, ceil_mode=True), np.stack([X[..., :3].max(2), X[..., 3:6].max(2), X[..., 6:].max(2)], 2)),
    ],
)
def test_each_is_its_definition(function, expected):
    found = function(tensor(X)).numpy()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, 1e-5, 2e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_sees_only_what_its_mask_allows(causal):
    q, k, v = (normal(5, 2, 6, 4, seed=seed) for seed in range(3))
    seen = (MASK[:, None, None] == 1) & np.tri(6, 6, 0 if causal else 6, bool)
    expected = softmax(np.where(seen, q @ k.swapaxes(2, 3) / 2, -np.inf)) @ v
    found = nn.scaled_dot_product_attention(*map(tensor, (q, k, v)), tensor(MASK[:, None, None]), causal)
    np.testing.assert_allclose(found.numpy(), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("shared_value", [False, True])
def test_padded_keys_are_as_if_they_were_not_there(shared_value):
    layer = nn.Attention(8, 2, shared_value=shared_value).to("numpy")
    padding = np.broadcast_to(np.arange(6) >= 4, (5, 6))
    np.testing.assert_allclose(layer(X, key_padding_mask=padding).numpy(), layer(X, X[:, :4]).numpy(), 1e-5, 1e-6)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_stack_runs_each_layer_both_ways(kind):
    stack, x = kind(8, 3, 2, bidirectional=True).to("numpy"), X
    hiddens, state = stack(X)
    for forwards, backwards in (stack.layers[:2], stack.layers[2:]):
        x = np.concatenate([forwards(x)[0].numpy(), backwards(x[:, ::-1])[0].numpy()[:, ::-1]], -1)
    np.testing.assert_allclose(hiddens.numpy(), x, 1e-6)
    last = (state[0] if kind is nn.LSTM else state).numpy()
    np.testing.assert_allclose(last[:, 2:], np.stack([x[:, -1, :3], x[:, 0, 3:]], 1), 1e-6)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_stack_carries_on_from_its_state(kind):
    stack = kind(8, 3, 2).to("numpy")
    np.testing.assert_allclose(stack(X[:, 2:], stack(X[:, :2])[1])[0].numpy(), stack(X)[0].numpy()[:, 2:], 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("Mask value 2 is out of range", lambda: nn.as_mask(tensor(MASK * 2))),
        ("only 0 and 1", lambda: nn.scaled_dot_product_attention(*[tensor(X)] * 3, np.full((6, 6), -np.inf))),
        ("not along axis 0", lambda: nn.amax(tensor(X), 0)),
        ("mode must be one of", lambda: nn.pad(tensor(X), (1, 1), "mirror")),
        ("in order", lambda: nn.clamp(tensor(X), 1, 0)),
        ("approximate must be", lambda: nn.gelu(tensor(X), "erf")),
        ("either a positive size", nn.Upsample),
        (r"must be \(batch, 2, width\)", lambda: nn.GRU(8, 3, 2)(X, normal(2, 5, 3))),
        (r"must be \(batch, channels, length\)", lambda: nn.Conv1d(6, 2, 3)(X[0])),
    ],
)
def test_mistakes_are_named(message, mistake):
    with pytest.raises(mq.MinqatError, match=message):
        mistake()
