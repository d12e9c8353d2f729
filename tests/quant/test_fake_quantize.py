"""The modules that round: from explicit parameters, from an observer, on a weight, and with a learned grid."""

import numpy as np
import pytest

import minqat as mq
from minqat.core.tensor import State
from minqat.formats.codes import Codes
from minqat.formats.qparams import QParams
from minqat.ops.weight_grids import BIAS_LIMIT
from minqat.quant.learned import PACE, least_error_grid
from minqat.quant.observers import MinMax, MovingAverage
from minqat.quant.weights import WeightQuantizer
from tests.support.observing import KINDS, assert_same_state

UNIT = np.linspace(0, 1, 11, dtype=np.float32)


def following(kind=MinMax, **options):
    return mq.FakeQuantize.from_observer(kind().calibrate(UNIT), **options)


@pytest.mark.parametrize(
    ("values", "grid", "scale", "zero_point"),
    [
        ([0, 5], {}, 5 / 255, -128),
        ([-3, 1], {"signed": False}, 4 / 255, 191),
        ([0.5, 1.5, 2.5], {}, 2.5 / 255, -128),
        ([0, 1], {"symmetric": True}, 1 / 127, 0),
        ([0, 1], {"symmetric": True, "signed": False}, 1 / 127, 128),
        ([0, 4], {"bits": 16}, 4 / 65535, -32768),
        ([-1, 1], {"bits": 2, "symmetric": True}, 1, 0),
    ],
)
def test_the_grid_of_a_range(values, grid, scale, zero_point):
    quantizer = mq.FakeQuantize.from_observer(MinMax().calibrate(values), **grid)
    assert (quantizer.scale, quantizer.zero_point) == (np.float32(scale), zero_point)
    np.testing.assert_allclose(quantizer(np.float32(values)).numpy(), values, 0, scale / 2)


def test_the_gradient_is_one_in_range_and_zero_where_clipped():
    x = mq.Tensor([-9.0, -0.84, 0.26, 0.74, 0.76, 3e9], requires_grad=True)
    y = mq.FakeQuantize(0.1, bits=4)(x)
    y.sum().backward()
    np.testing.assert_allclose(y.numpy(), [-0.8, -0.8, 0.3, 0.7, 0.7, 0.7], 1e-6)
    assert x.grad.numpy().tolist() == [0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("quantizing", [False, True])
@pytest.mark.parametrize(("observing", "training"), [(True, True), (False, True), (True, False)])
def test_the_switches_are_separate_and_evaluation_quantizes_without_observing(kind, quantizing, observing, training):
    quantizer = following(kind).train(training)
    quantizer.quantizing, quantizer.observing, scale = quantizing, observing, quantizer.scale
    highest = quantizer(100 * UNIT).numpy().max()
    assert highest == (pytest.approx(255 * scale) if quantizing else 100)  # on the grid that the call began with
    assert (quantizer.scale != scale) == (observing and training)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_in_training_is_refused_and_poisons_nothing(kind):
    quantizer = following(kind)
    before = quantizer.state_dict()
    with pytest.raises(mq.MinqatError, match="holds NaN"):
        quantizer(np.float32([np.nan, 1]))
    assert_same_state(quantizer.state_dict(), before)


@pytest.mark.parametrize("kind", KINDS)
def test_an_observer_sees_the_same_through_a_plan_as_directly(kind):
    values = np.random.default_rng(0).standard_t(3, (2, 64, 3)).astype(np.float32)
    direct, quantizer = kind(axis=1).calibrate(values[0]), kind(axis=1).calibrate(values[0])
    quantizer = mq.FakeQuantize.from_observer(quantizer)
    mq.Plan(quantizer, micro_batch=8, threads=2)(values[1])
    direct.observe(values[1])
    np.testing.assert_allclose(quantizer.observer.range(), direct.range(), 1e-5)


@pytest.mark.parametrize(
    ("schedule", "highs"),
    [({}, [2, 3, 4, 5, 6]), ({"update_every": 2}, [2, 2, 4, 4, 6]), ({"freeze_after": 3}, [2, 3, 4, 4, 4])],
)
def test_the_schedule_says_which_steps_move_the_grid(schedule, highs):
    quantizer, found = mq.FakeQuantize.from_observer(MovingAverage(0).calibrate(UNIT), **schedule), []
    for high in range(2, 7):
        quantizer.eval()(99 * UNIT)  # a validation is not a step
        quantizer.train()(high * UNIT)
        found.append(quantizer.scale * 255)
    np.testing.assert_allclose(found, highs, 1e-6)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        *(("scale must be positive", lambda scale=scale: mq.FakeQuantize(scale)) for scale in (0, -1, np.nan, np.inf)),
        ("Zero point 8 is off the grid", lambda: mq.FakeQuantize(1, 8, bits=4)),
        ("Zero point 0.5 is off the grid", lambda: mq.FakeQuantize(1, 0.5)),
        ("symmetric grid must be 0", lambda: mq.FakeQuantize(1, 3, symmetric=True)),
        ("2 to 16 bits", lambda: mq.FakeQuantize(1, bits=1)),
        ("which axis", lambda: mq.FakeQuantize([1, 2])),
        ("needs 3 scales, not 2", lambda: mq.FakeQuantize([1, 2], axis=1)(np.ones((2, 3)))),
        ("no axis 2", lambda: mq.FakeQuantize([1, 2], axis=2)(np.ones((2, 3)))),
        ("update_every", lambda: following(update_every=0)),
        ("freeze_after", lambda: following(freeze_after=0.5)),
        ("codes -8 to 7", lambda: following().load_state_dict(following(bits=4).state_dict())),
    ],
)
def test_bad_input_is_named(message, mistake):
    with pytest.raises(mq.MinqatError, match=message):
        mistake()


def test_the_scales_of_a_square_weight_follow_its_outputs():
    weight = np.float32([[1, -0.4], [-100, 30]])
    rounded, _ = WeightQuantizer(Codes(4, symmetric=True), 1, 2)(weight)
    np.testing.assert_allclose(rounded.numpy(), [[1, -3 / 7], [-100, 200 / 7]], 1e-6)


def test_a_weight_scale_is_raised_until_the_bias_fits():
    quantizer, input_grid = WeightQuantizer(Codes(symmetric=True), 1, 2), State(QParams(0.02, 0, -128, 127).rows())
    weight, bias = mq.Tensor([[1e-7], [1.0]]), mq.Tensor([1.0, 1.0])
    scales = quantizer.grids(weight, bias, input_grid)[0].numpy()[0]
    np.testing.assert_allclose(scales, [1 / 0.02 / BIAS_LIMIT, 1 / 127], 1e-6)
    np.testing.assert_allclose(quantizer(weight, bias, input_grid)[1].numpy(), [1, 1], 1e-4)


@pytest.mark.parametrize("rate", [0.01, 1e3, 1e12])
def test_a_learned_step_stays_positive(rate):
    quantizer = mq.LearnedFakeQuantize(0.01, bits=4, symmetric=True)
    optimizer = mq.nn.SGD(quantizer.parameters(), rate)
    quantizer(np.float32([10])).sum().backward()
    optimizer.step()
    assert 0 < quantizer.scale < 0.01 and quantizer.zero_point == 0


def test_the_gradients_are_those_of_lsq_plus():
    quantizer, x = mq.LearnedFakeQuantize(0.5, -2, bits=3), np.float32([-9, 0.2, 0.9, 7, 8])
    quantizer(x).sum().backward()
    by_scale = (-4 + 2) + (0 - 0.4) + (2 - 1.8) + 2 * (3 + 2)
    by_zero_point = 3 * -0.5
    np.testing.assert_allclose(
        quantizer.shifts.grad.numpy().ravel() * PACE, [by_scale * 0.5, by_zero_point * 3.5], 1e-5
    )


def test_a_new_grid_replaces_what_was_learned():
    quantizer = mq.LearnedFakeQuantize(0.5, -2, bits=4)
    quantizer.shifts.assign(0.03)
    quantizer.set_grid(0.25, 1)
    assert (quantizer.scale, quantizer.zero_point) == (0.25, 1)
    assert quantizer(np.float32([-9, 0.3, 9])).numpy().tolist() == [-2.25, 0.25, 1.5]


def test_a_learned_grid_finds_the_scale_and_offset_of_least_error():
    x = np.random.default_rng(0).normal(1, 1, (8, 500)).astype(np.float32)
    quantizer = mq.LearnedFakeQuantize(2.0, 0, bits=3)
    optimizer = mq.nn.Adam(quantizer.parameters(), mq.nn.cosine_schedule(0.03, 300))
    step = mq.nn.TrainStep(lambda x: mq.nn.mse_loss(quantizer(x), x), optimizer)
    losses = [step(x) for _ in range(300)]
    best = mq.FakeQuantize.from_observer(mq.observers.MSE().calibrate(x), bits=3).eval()
    assert quantizer.zero_point == best.zero_point != 0
    assert losses[-1] < 1.05 * mq.nn.mse_loss(best(x), x).item() < losses[0] / 4


def test_a_learned_weight_grid_starts_by_clipping_an_outlier_only_where_that_pays():
    rows = np.float32([[0.3, -0.3] * 20 + [1], [1, -1] * 20 + [0]])
    grid = least_error_grid(rows, Codes(2, symmetric=True))
    np.testing.assert_allclose(grid.scale, [13 / 41, 1], 0.03)
    assert not grid.zero_point.any()


def test_distillation_is_the_softened_divergence_and_leaves_the_teacher_alone():
    logits = np.random.default_rng(0).normal(0, 3, (2, 4, 5))
    student, teacher = (mq.Tensor(each, requires_grad=True) for each in logits)
    q, p = np.exp(logits / 3) / np.exp(logits / 3).sum(-1, keepdims=True)
    loss = mq.nn.distillation_loss(student, teacher, temperature=3)
    loss.backward()
    assert loss.item() == pytest.approx(9 * (p * np.log(p / q)).sum(-1).mean(), 1e-5)
    np.testing.assert_allclose(student.grad.numpy(), 3 * (q - p) / 4, 0, 1e-6)
    assert teacher.grad is None
    assert mq.nn.distillation_loss(mq.Tensor([[0, 1e4]]), [[1e4, 0]], 1).item() == 1e4
    for message, arguments in (("temperature", (teacher, 0)), (r"targets of \(4, 5\)", (teacher[:2],))):
        with pytest.raises(mq.MinqatError, match=message):
            mq.nn.distillation_loss(student, *arguments)
