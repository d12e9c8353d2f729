"""Gradient checkpointing changes memory, and nothing else."""

import re
import tracemalloc

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.runtime.memory import parse_bytes
from tests.runtime.test_plan import assert_same_state, eager_step, planned, train
from tests.support.models import calibrated, quantile_loss, random_batch, small_tft
from tests.support.runs import TINY, outcome, write_table

X = np.random.default_rng(0).standard_normal((512, 32), np.float32)


class Deep(nn.Module):
    def __init__(self, call):
        mq.manual_seed(0)
        self.call = call
        self.blocks = [
            nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.GELU(), nn.Dropout(0.2))])
            for _ in range(6)
        ]

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


def deep_pair(quantized):
    models = [Deep(call).to("numpy") for call in (lambda block, x: block(x), mq.checkpoint)]
    if quantized:
        models = [mq.prepare(model, X) for model in models]
        for model in models:
            mq.calibrate(model, X[:8])
    return models


@pytest.mark.parametrize("quantized", [False, True])
def test_eager_gradients_masks_and_observers_are_the_same_in_half_the_memory(quantized):
    models, peaks = deep_pair(quantized), []
    for model in models:
        tracemalloc.start()
        (model(X) ** 2).mean().backward()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    for ours, theirs in zip(*[model.parameters() for model in models], strict=True):
        assert ours.grad.numpy().any() and ours.grad.numpy().tobytes() == theirs.grad.numpy().tobytes()
    assert_same_state(*models)
    assert {int(value) for name, value in models[1].state_dict().items() if name.endswith(".calls")} == (
        {1} if quantized else set()
    )
    assert peaks[1] <= peaks[0] / 2


def planned_bytes(loss, model, batch):
    step = nn.TrainStep(loss, nn.SGD(model.parameters()), micro_batch=len(batch[0]))
    return step.nbytes(*batch)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_plan_of_a_deep_model_takes_at_most_half_the_memory(quantized):
    plain, checkpointed = (planned_bytes(lambda x, m=m: m(x).mean(), m, [X]) for m in deep_pair(quantized))
    assert checkpointed <= plain / 2


def tft_pair(recipe, device="numpy", **sizes):
    models = [small_tft(**sizes).to(device) for _ in range(2)]
    models[1].checkpoint_activations()
    return models if recipe is None else [calibrated(model, recipe, batches=1) for model in models]


@pytest.mark.parametrize(
    ("recipe", "make_step", "device"),
    [
        (None, eager_step, "numpy"),
        (mq.Recipe(weight_bits=4), eager_step, "numpy"),
        (mq.Recipe(weight_bits=4), planned(micro_batch=2, threads=2), "cpu"),
        pytest.param(
            mq.Recipe(weight_learned=True, activation_learned=True),
            planned(micro_batch=3),
            "numpy",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_tft_trains_to_the_same_bits(recipe, make_step, device):
    plain, checkpointed = tft_pair(recipe, device)
    assert train(plain, 2, make_step) == train(checkpointed, 2, make_step)
    assert_same_state(plain, checkpointed)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_plan_of_a_tft_takes_about_half_the_memory(quantized):
    """It is not deep: most of what is left is one block, which selects among the past variables."""
    models = tft_pair(None, hidden=32, heads=4, lookback=168, horizon=24)
    batch = random_batch(models[0], 64, horizon=24)
    for index, model in enumerate(models if quantized else ()):
        models[index] = mq.prepare(model, model.example())
        models[index].quantizing = False  # a switch, so the plan is the same and needs no calibration
    plain, checkpointed = (planned_bytes(quantile_loss(model), model, batch) for model in models)
    assert checkpointed <= 0.6 * plain


def test_nested_calls_several_results_keywords_and_a_second_backward():
    def gradients(call):
        def inner(x, scale):
            y = nn.tanh(x * weight)
            return y, nn.exp(y) * scale

        def outer(x):
            first, second = call(inner, nn.sigmoid(x), scale=3.0)
            return (first * second.to("cpu").to("numpy") + first.detach() * x).sum()

        x, weight = (mq.Tensor(X[row], requires_grad=True, device="numpy") for row in (0, 1))
        loss = call(outer, x)
        loss.backward()
        loss.backward()
        return x.grad.numpy().tolist(), weight.grad.numpy().tolist()

    assert gradients(mq.checkpoint) == gradients(lambda function, *inputs, **options: function(*inputs, **options))


def test_a_weight_that_changed_before_the_backward_pass_is_caught():
    model = nn.Sequential(nn.Linear(32, 4), nn.Tanh()).to("numpy")
    loss = mq.checkpoint(model, X).sum()
    model[0].weight.assign(0)
    with pytest.raises(mq.MinqatError, match="changed after it ran"):
        loss.backward()


def test_the_flag_lowers_what_a_run_needs():
    def needed(**flag):
        with pytest.raises(mq.MinqatError, match="One sample at a time needs") as refusal:
            mq.forecast.train(table, max_memory="150kB", **TINY | {"lookback": 2000, "batch": 1}, **flag)
        return parse_bytes(re.search(r"needs (\S+),", str(refusal.value))[1])

    table = pytest.importorskip("pandas").DataFrame({"load": np.random.default_rng(0).random(2900)})
    assert needed(checkpoint_activations=True) < 0.6 * needed()


@pytest.mark.slow
def test_the_flag_changes_no_bit_of_a_run(tmp_path):
    table, options = write_table(tmp_path / "load.csv"), TINY | {"steps": 1, "qat_steps": 2}
    for flag in (False, True):
        mq.forecast.train(table, out=tmp_path / str(flag), checkpoint_activations=flag, **options)
    assert outcome(tmp_path / "False") == outcome(tmp_path / "True")
