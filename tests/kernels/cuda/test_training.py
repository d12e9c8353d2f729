"""Whole steps on the cuda device, against the cpu device and against themselves."""

import copy
import gc
import threading

import numpy as np
import pytest

import minqat as mq
from minqat.core.op import OPS
from minqat.core.tensor import call
from tests.runtime.test_plan import RECIPE, assert_same_state, eager_step, planned, train
from tests.runtime.test_recompute import Deep, X
from tests.support.models import calibrated, quantile_loss, random_batch, random_inputs, small_tft

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]


def test_float_training_follows_the_cpu_with_the_same_dropout():
    ours, theirs = small_tft().to("cuda"), small_tft()
    assert train(ours, 5, planned()) == pytest.approx(train(theirs, 5, planned()), rel=1e-5)
    assert_same_state(ours, theirs, 1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"observer": "percentile"}, {"weight_learned": True, "activation_learned": True}], ids=str
)
def test_a_qat_step_follows_the_cpu(options):
    """A sum in another order may move a value across a tie. At 16 bits that is too small to hide a fault."""
    recipe = mq.Recipe(activation_bits=16, update_every=1, **options)
    ours, theirs = (calibrated(small_tft().to(device), recipe) for device in ("cuda", "cpu"))
    batch = random_batch(ours.model, 6)
    before = theirs.state_dict()
    losses = [mq.nn.TrainStep(quantile_loss(m), mq.nn.SGD(m.parameters(), 1.0))(*batch) for m in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    moves = [
        np.concatenate([(p.numpy() - before[name]).ravel() for name, p in model.named_parameters().items()])
        for model in (ours, theirs)
    ]
    assert np.linalg.norm(moves[0] - moves[1]) < 2e-3 * np.linalg.norm(moves[1])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_training_for_a_microscaled_format_uses_the_weights_that_are_stored(format):
    eye, layer = np.eye(32, dtype=np.float32), mq.nn.Linear(32, 3, bias=False).to("cuda")
    weights_only = {"*": {"enabled": False}, "*.weight": {"enabled": True}}
    model = mq.prepare(layer, eye, mq.Recipe(weight_format=format, overrides=weights_only))
    step = mq.nn.TrainStep(lambda x: model(x).sum(), mq.nn.SGD(model.parameters(), 0.25))
    for _ in range(3):
        weight = model.model.weight.numpy().copy()
        np.testing.assert_array_equal(model(eye).numpy().T, mq.quantize(weight, format=format).dequantize())
        step(eye)
        np.testing.assert_array_equal(model.model.weight.numpy(), weight - np.float32(0.25))


@pytest.mark.parametrize("use_graphs", [True, False])
def test_merged_launches_give_eager_bits_while_rate_data_mode_and_observers_change(gpu, monkeypatch, use_graphs):
    monkeypatch.setattr(gpu, "use_graphs", use_graphs)
    gpu.driver.reversed = use_graphs
    model = calibrated(small_tft().to("cuda"), RECIPE)
    twin = copy.deepcopy(model)
    assert train(model, 5, planned()) == train(twin, 5, eager_step)
    assert_same_state(model, twin)


def test_reusing_every_place_of_the_arena_changes_no_bit(gpu, monkeypatch):
    model = calibrated(small_tft().to("cuda"), RECIPE)
    twin = copy.deepcopy(model)
    expected = train(twin, 3, planned())
    monkeypatch.setattr(gpu, "smallest_reused", 0)
    assert train(model, 3, planned()) == expected
    assert_same_state(model, twin)


def test_micro_batches_change_only_rounding():
    whole, split = small_tft().to("cuda"), small_tft().to("cuda")
    assert train(split, 4, planned(micro_batch=2)) == pytest.approx(train(whole, 4, planned()), rel=1e-5)
    assert_same_state(whole, split, 1e-5)


def test_gradient_checkpointing_changes_no_bit():
    models = [Deep(call).to("cuda") for call in (lambda block, x: block(x), mq.checkpoint)]
    for model in models:
        step = mq.nn.TrainStep(lambda x, model=model: (model(x) ** 2).mean(), mq.nn.SGD(model.parameters()))
        for _ in range(2):
            step(X[:8])
    assert_same_state(*models)


def test_prepare_notices_a_constant_on_the_gpu_that_follows_the_batch():
    class Scaled(mq.nn.Module):
        def forward(self, x):
            return x * mq.Tensor(1 / len(x), device=x.device)

    with pytest.raises(mq.MinqatError, match="depend on the batch size"):
        mq.prepare(Scaled().to("cuda"), X)


def small_cnn():
    mq.manual_seed(0)
    nn = mq.nn
    features = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(36, 5))


def test_a_cnn_trains_and_deploys_as_on_the_cpu():
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((8, 2, 6, 6), np.float32), rng.integers(0, 5, 8)
    models, losses = [small_cnn().to(device) for device in ("cuda", "cpu")], []
    for model in models:
        optimizer = mq.nn.SGD(model.parameters(), 0.1, momentum=0.9)
        step = mq.nn.TrainStep(lambda x, y, model=model: mq.nn.cross_entropy(model(x), y), optimizer)
        losses.append([step(*batch) for _ in range(4)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_same_state(*models, 1e-5)

    prepared = mq.prepare(models[0], batch[0])
    mq.calibrate(prepared, [batch])
    mq.nn.TrainStep(lambda x, y: mq.nn.cross_entropy(prepared(x), y), mq.nn.Adam(prepared.parameters()))(*batch)
    deployed = mq.convert(prepared)
    np.testing.assert_array_equal(deployed.to("cuda")(batch[0]), deployed.to("numpy")(batch[0]))


def test_a_step_is_one_graph_and_only_the_batch_and_the_loss_cross_the_bus(gpu, emulated, monkeypatch):
    model = calibrated(small_tft().to("cuda"), mq.Recipe(update_every=4))
    step, batch = mq.nn.TrainStep(quantile_loss(model), mq.nn.Adam(model.parameters())), random_batch(model.model, 4)
    counts = []
    for _ in range(5):
        emulated.counts.clear()
        step(*batch)
        counts.append(+emulated.counts)
    # The one further upload is all the rates, switches and grids. Observers then cost one more download.
    assert counts[4] - counts[3] == {"launch": 1, "download": 1}
    assert counts[3] == {"graph": 1, "upload": len(batch) + 1, "download": 2}

    emulated.counts.clear()
    monkeypatch.setattr(gpu, "use_graphs", True)  # so that it is put back
    mq.Device("cuda").use_graphs(False)
    step(*batch)
    assert emulated.counts["launch"] > 100 and not emulated.counts["graph"]


def test_a_state_saved_on_one_device_loads_on_another(tmp_path):
    model = calibrated(small_tft().to("cuda"), RECIPE)
    train(model, 2, planned())
    model.save_state(tmp_path / "from_gpu")
    for source, device in (("from_gpu", "cpu"), ("from_cpu", "cuda")):
        other = mq.prepare(small_tft(seed=9).to(device), model.model.example(), RECIPE)
        other.load_state(tmp_path / source)
        other.save_state(tmp_path / "from_cpu")
        assert other.device.kind == device
        assert_same_state(model, other)


def test_mixed_devices_are_named_and_gradients_cross_a_move():
    here, there = mq.Tensor([1.0, 2.0], requires_grad=True), mq.Tensor([3.0, 4.0], device="cuda:0")
    with pytest.raises(mq.MinqatError, match="on cpu and on cuda:0"):
        here * there
    with pytest.raises(mq.MinqatError, match="on cuda:0 and on cuda:1"):
        there * mq.Tensor.wrap(None, there.spec, mq.Device("cuda", 1))
    (here.to("cuda") * there).sum().backward()
    assert (here.grad.device, here.grad.numpy().tolist()) == (here.device, [3, 4])


def test_a_quantizer_moves_its_input():
    y = mq.FakeQuantize(0.5).to("cuda")(mq.Tensor([0.3, 0.75, 99.0]))
    assert (str(y.device), y.numpy().tolist()) == ("cuda:0", [0.5, 1, 63.5])


def test_a_missing_kernel_is_an_error(gpu):
    x = mq.Tensor(np.zeros((1, 32)), device="cuda")
    assert OPS["encode_blocks"].host_only
    with pytest.raises(mq.MinqatError, match="encode_blocks has no kernel for cuda:0"):
        call("encode_blocks", x, format="q4_0")


def test_an_lstm_too_wide_for_shared_memory_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(gpu.driver, "shared_bytes", 16 << 10)
    with pytest.raises(mq.MinqatError, match="width 700 is too wide"):
        mq.nn.LSTM(1, 700).to("cuda")(np.zeros((1, 1, 1), np.float32))


def test_a_gpu_that_is_not_there_is_named(gpu):
    if hasattr(gpu.driver, "counts"):
        pytest.skip("Only the real driver counts GPUs.")
    with pytest.raises(mq.MinqatError, match="There is no cuda:99"):
        mq.Tensor([1.0], device="cuda:99")


def test_running_out_of_memory_is_a_memory_error_and_harms_nothing(gpu):
    with pytest.raises(MemoryError, match="no room for"):
        gpu.allocate(1 << 40)
    assert (mq.Tensor([1.0], device="cuda") * 3).item() == 3


def test_a_step_that_does_not_fit_is_split_until_it_does(emulated, monkeypatch, caplog):
    def loss_and_weight(room):
        weight = mq.Tensor(np.ones(512), requires_grad=True, device="cuda")
        step = mq.nn.TrainStep(lambda x: ((x * weight) ** 2).mean(), mq.nn.SGD([weight], 1.0))
        gc.collect()
        emulated.synchronize()
        monkeypatch.setattr(emulated, "capacity", emulated.used + room)
        return step(np.random.default_rng(0).standard_normal((64, 512), np.float32)), weight.numpy(), step.split

    whole, split = loss_and_weight(1 << 22), loss_and_weight(1 << 18)
    assert split[2].micro_batch < whole[2].micro_batch == 64 and "cuda:0" in caplog.text
    assert split[0] == pytest.approx(whole[0], rel=1e-6)
    np.testing.assert_allclose(split[1], whole[1], 1e-6)


def test_memory_is_given_back(emulated):
    def used_after_training():
        train(small_tft().to("cuda"), 2, planned())
        gc.collect()
        emulated.synchronize()
        return emulated.used

    assert used_after_training() == used_after_training()


def test_copies_longer_than_the_pinned_ring_arrive_whole():
    from minqat.kernels.cuda.transfer import RING_BYTES

    arrays = [
        np.arange(size, dtype=np.int32) + size for size in (RING_BYTES // 6, RING_BYTES // 7, RING_BYTES // 2 + 3)
    ]
    for array, tensor in zip(arrays, [mq.Tensor(array, device="cuda") for array in arrays]):
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_empty_tensors_work():
    assert (mq.Tensor(np.zeros((0, 3)), device="cuda") + 1).numpy().shape == (0, 3)
    assert mq.Tensor(np.zeros((0, 3)), device="cuda").sum(0).numpy().tolist() == [0, 0, 0]


def test_several_threads_share_the_gpu():
    model = small_tft().to("cuda").eval()
    batches, results = [random_inputs(model, 2, seed) for seed in range(3)], {}

    def run(index):
        plan = mq.Plan(model)
        results[index] = [plan(*batches[index]) for _ in range(3)]

    threads = [threading.Thread(target=run, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, batch in enumerate(batches):
        np.testing.assert_array_equal(results[index], [model(*batch).numpy()] * 3)
