"""An integer network's float twin is the model that it came from, with its weights as they were rounded."""

import pytest

import minqat as mq
from minqat import nn
from minqat.integer.twin import Twin
from tests.support.own_models import Model, normal, padding_mask, relative_error

X, MASK = normal(16, 6, 8), padding_mask(16, 6)
MODELS = {
    "images": lambda: nn.Sequential(
        lambda x: x[:, None] * 9,
        nn.Conv2d(1, 4, 3, 1, "same", 2),
        nn.ReLU6(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 2, groups=2),
        nn.LeakyReLU(0.2),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.Upsample(5),
        nn.AdaptiveAvgPool2d(1),
    ),
    "recurrent": lambda: Model(lambda self, x: self.gru(self.lstm(x)[0])[0], lstm=nn.LSTM(8, 4), gru=nn.GRU(4, 3, 2)),
    "attention": lambda: nn.Sequential(
        nn.LayerNorm(8), nn.Attention(8, 2, causal=True), nn.Linear(8, 2, groups=6), nn.GELU()
    ),
    "arithmetic": lambda: nn.Sequential(lambda x: (1 - x) / (2 + nn.sigmoid(x)) @ x.transpose(), nn.LogSoftmax()),
    "masks": lambda: Model(
        lambda self, x, mask: nn.masked_mean(
            self.attention(x + self.embedding(mask), None, 1 - nn.as_mask(mask)), mask
        ),
        attention=nn.Attention(8, 2),
        embedding=nn.Embedding(2, 8),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_twin_is_the_float_model_when_weights_have_16_bits(name):
    mq.manual_seed(0)
    model, inputs = MODELS[name]().to("numpy"), (X, MASK)[: 1 + (name == "masks")]
    prepared = mq.prepare(model, inputs, mq.Recipe(weight_bits=16))
    mq.calibrate(prepared, [inputs])
    converted = mq.convert(prepared)
    twin = Twin(converted.network, converted.about.get("saturating", ()))
    found = twin.run(list(map(mq.Tensor, inputs)))[twin.steps.outputs[0]].numpy()
    assert relative_error(found, model(*inputs).numpy()) < 1e-3
    assert relative_error(twin.simulation()(*map(mq.Tensor, inputs))[0].numpy(), converted(*inputs)) < 0.02
