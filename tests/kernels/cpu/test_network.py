"""A whole integer model in native code: the reference's bits, whatever is fused, tabulated, batched or threaded."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.kernels.cpu.integer import network
from tests.support.models import TFT_INPUTS, calibrated, random_inputs, small_tft
from tests.support.random_networks import random_network

pytestmark = pytest.mark.usefixtures("guarded_memory", "eager_threads")


def converted(model, x, **recipe):
    prepared = mq.prepare(model, x, mq.Recipe(**recipe))
    mq.calibrate(prepared, x)
    return mq.convert(prepared)


def assert_same_bits(model, inputs, batches=(1, 2, 7), threads=3):
    ours, expected = mq.IntegerModel(model.network, {}, threads=threads), model.to("numpy")(*inputs)
    for batch in batches:
        assert ours(*[x[:batch] for x in inputs]).tobytes() == expected[:batch].tobytes()


def ops_of(model, batch=1):
    return [node.op.name for node in network._stored_graph(model._fewer_moves, batch).nodes if not node.op.builtin]


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_networks(seed):
    model = random_network(seed)
    assert_same_bits(
        model, [np.random.default_rng(0).standard_normal((7, *model.inputs[0].shape))], threads=1 + seed % 3
    )


@pytest.mark.parametrize("inputs", TFT_INPUTS)
def test_forecasters_look_their_categories_up(inputs):
    model = small_tft(inputs)
    integer = mq.convert(calibrated(model))
    assert_same_bits(integer, random_inputs(model, 7))
    graphs = integer.network.graph()[0], network._stored_graph(integer.network, 1)
    written, run = (sum(n.attrs["weight"].size for n in graph.nodes if n.op.name == "int_linear") for graph in graphs)
    assert (run < written) == (inputs != "target only")


class Residual(nn.Module):
    def __init__(self):
        self.first, self.second, self.third = (nn.Linear(40, 40) for _ in range(3))
        self.places = nn.Parameter(np.linspace(-1, 1, 120).reshape(1, 3, 40))

    def forward(self, x):
        x = self.first(x) + self.places
        return nn.tanh(x - self.second(x)) * nn.sigmoid(self.third(x))


def test_the_ops_after_a_product_are_fused_though_that_depends_on_the_batch():
    """A constant is laid out like the result of one sample only, so the sizes of batch have different programs."""
    x = np.random.default_rng(0).standard_normal((7, 3, 40), np.float32)
    model = converted(Residual(), x, io_bits=16, activation_bits=16)
    assert ops_of(model) == ["int_linear"] * 3
    assert ops_of(model, 2).count("int_add") == 1
    assert_same_bits(model, [x], threads=1)
    assert_same_bits(model, [x])


def test_callers_and_helpers_at_once(monkeypatch):
    monkeypatch.setattr(network, "_WORK_A_THREAD", 1)
    x = np.random.default_rng(0).standard_normal((9, 3, 12, 12), np.float32)
    model = converted(
        nn.Sequential(nn.Conv2d(3, 40, 3), nn.ReLU(), nn.Conv2d(40, 40, 3, groups=40), nn.Conv2d(40, 5, 1)), x
    )
    ours, expected = mq.IntegerModel(model.network, {}, threads=3), model.to("numpy")(x)
    parts = [slice(start % 9, start % 9 + (1, 1, 4)[start % 3]) for start in range(150)]
    with ThreadPoolExecutor(4) as pool:
        for part, result in zip(parts, pool.map(lambda part: ours(x[part]), parts)):
            np.testing.assert_array_equal(result, expected[part])


def test_a_small_model_wakes_no_thread(monkeypatch):
    monkeypatch.undo()
    x = np.random.default_rng(0).standard_normal((1, 16, 64, 64), np.float32)
    models = [converted(nn.Conv2d(16, outputs, 3), x) for outputs in (8, 128)]
    woken = []
    monkeypatch.setattr("minqat.kernels.cpu.program.offer", lambda *works: woken.extend(works))  # which never comes
    for model, helpers in zip(models, (0, 1)):
        assert_same_bits(model, [x], batches=[1], threads=2)
        assert len(woken) == helpers


def test_every_kind_of_array_gives_the_same_and_a_bad_one_spoils_nothing():
    model = small_tft("one of each")
    integer, inputs = mq.convert(calibrated(model)), random_inputs(model, 4)
    reference, real = integer.to("numpy"), next(i for i, x in enumerate(inputs) if x.dtype.kind == "f")

    def with_input(index, array):
        return [array if at == index else x for at, x in enumerate(inputs)]

    x, index = inputs[real], next(i for i, x in enumerate(inputs) if x.dtype.kind == "i")
    reals = (
        x.tolist(),
        x.astype(">f4"),
        np.asfortranarray(x),
        x.astype(np.float16),
        x > 0,
        x.astype(float) * 1e300,
        x * np.inf,
    )
    indices = [inputs[index].astype(dtype) for dtype in (np.uint8, np.uint64, np.float32, bool)]
    for at, given in [*((real, each) for each in reals), *((index, each) for each in indices)]:
        np.testing.assert_array_equal(integer(*with_input(at, given)), reference(*with_input(at, given)))
    for at, bad, message in (
        (real, np.nan, "NaN"),
        (index, 3, "index 3"),
        (index, 2**32, "index 4294967296"),
        (index, -1, "index -1"),
    ):
        array = inputs[at].astype(type(bad))
        array.flat[-1] = bad
        with pytest.raises(mq.MinqatError, match=message):
            integer(*with_input(at, array))
        np.testing.assert_array_equal(integer(*inputs), reference(*inputs))
