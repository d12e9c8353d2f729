"""Limits on memory and on sizes, recovery from a failed allocation, and finding what is not finite."""

import copy
import dataclasses
import json
import re
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.core.op import OPS
from minqat.runtime import schedules, threads
from minqat.runtime.memory import parse_bytes, spelled
from tests.runtime.test_plan import assert_same_state
from tests.support.models import calibrated, quantile_loss, random_batch, small_tft
from tests.support.runs import TINY, command, finish, launch, write_table

X = np.random.default_rng(0).standard_normal((12, 64, 8), np.float32)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a limit on address space.")


def small_step(device="numpy", **options):
    mq.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 1)).to(device)
    return model, nn.TrainStep(lambda x: (model(x) ** 2).mean(), nn.SGD(model.parameters(), 0.1), **options)


@pytest.mark.parametrize(
    ("text", "nbytes"), [(4096, 4096), ("500MB", 5 * 10**8), ("1.5 GiB", 3 << 29), ("2g", 2 * 10**9), ("64kb", 64000)]
)
def test_amounts_of_memory(text, nbytes):
    assert parse_bytes(text) == nbytes <= parse_bytes(spelled(nbytes)) <= 1.1 * nbytes


@pytest.mark.parametrize("text", ["", "0", "0.1", -5, "lots", "2 GB or so", "1e9999", "9" * 400])
def test_what_is_no_amount_of_memory_is_refused(text):
    with pytest.raises(mq.MinqatError, match="such as 500MB"):
        parse_bytes(text)


@pytest.mark.parametrize("size", [1, 3, 6, 12])
def test_max_memory_picks_the_largest_micro_batch_that_fits(size):
    limit = small_step(micro_batch=size)[1].nbytes(X)
    (whole, unlimited), (model, step) = small_step(), small_step(max_memory=limit)
    assert step(X) == pytest.approx(unlimited(X), rel=1e-6)
    assert step.split.micro_batch == size
    assert_same_state(model, whole, 1e-6)


def test_max_memory_gives_up_threads_last_and_then_says_what_is_needed():
    with pytest.raises(mq.MinqatError, match=r"One sample at a time needs .* but max_memory is 1kB") as refusal:
        small_step("cpu", threads=4, max_memory="1kB")[1](X)
    step = small_step("cpu", threads=4, max_memory=re.search(r"needs (\S+)", str(refusal.value))[1])[1]
    step(X)
    assert step.split == (1, 1)


def test_a_batch_that_cannot_be_split_says_why():
    model = nn.Sequential(nn.BatchNorm(64)).to("numpy")
    with pytest.raises(mq.MinqatError, match=r"0\.batch_norm mixes samples, and the whole batch needs"):
        mq.Plan(model, max_memory=1000)(X)


@pytest.mark.slow
def test_what_a_run_says_it_needs_is_enough_for_all_its_plans_together(tmp_path, monkeypatch):
    def counted(self, key, layout, *arguments):
        schedule = bind(self, key, layout, *arguments)
        if layout.graph.inputs[0].dtype == np.float32:  # not an integer model's
            alive[schedule] = self._block
            totals.append(sum({id(block): block.nbytes for block in alive.values()}.values()))
        return schedule

    bind, alive, totals = schedules.Schedules.bind, weakref.WeakKeyDictionary(), []
    monkeypatch.setattr(schedules.Schedules, "bind", counted)
    table, options = write_table(tmp_path / "load.csv", 200), TINY | {"lookback": 60, "steps": 1, "qat_steps": 1}
    with pytest.raises(mq.MinqatError, match="One sample at a time needs") as refusal:
        mq.forecast.train(table, max_memory="1kB", **options)
    needed = parse_bytes(re.search(r"needs (\S+),", str(refusal.value))[1])
    mq.forecast.train(table, max_memory=needed, **options)
    assert 0.99 * needed < max(totals) <= needed


def test_a_failure_in_mid_step_is_retried_and_counted_once(monkeypatch, caplog):
    def scarce(*arrays, **attrs):
        if len(arrays[0]) > 2:
            raise MemoryError
        return backward.reference(*arrays, **attrs)

    model, backward = calibrated(small_tft().to("numpy"), batches=1), OPS["attention_backward"]
    twin, batch = copy.deepcopy(model), random_batch(model.model, 6)
    expected = nn.TrainStep(quantile_loss(twin), nn.Adam(twin.parameters()), micro_batch=2)(*batch)
    monkeypatch.setitem(OPS, backward.name, dataclasses.replace(backward, reference=scarce))
    assert nn.TrainStep(quantile_loss(model), nn.Adam(model.parameters()))(*batch) == expected
    assert_same_state(model, twin)
    assert "Out of memory on numpy. The batch of 6 now runs 2 at a time" in caplog.text


@pytest.mark.parametrize(
    ("batch", "micro_batch", "advice"),
    [(61, 1, "between 1 and 61 divides 61. A batch size with more divisors, such as 64,"), (64, 16, ""), (60, 20, "")],
)
def test_the_warning_says_when_more_divisors_would_help(monkeypatch, caplog, batch, micro_batch, advice):
    def scarce(x):
        if len(x) > 20:
            raise MemoryError
        return np.abs(x)

    monkeypatch.setitem(OPS, "abs", dataclasses.replace(OPS["abs"], reference=scarce))
    plan = mq.Plan(abs, "numpy")
    plan(np.ones((batch, 2)))
    assert plan.split.micro_batch == micro_batch
    assert advice in caplog.text and ("divisors" in caplog.text) == bool(advice)


def test_a_failure_while_updating_is_never_retried(monkeypatch):
    def failing(*_):
        raise MemoryError

    monkeypatch.setitem(OPS, "sgd", dataclasses.replace(OPS["sgd"], reference=failing))
    with pytest.raises(mq.MinqatError, match="in the middle of updating"):
        small_step()[1](X)


def test_threads_that_cannot_start_are_done_without(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    expected = small_step("cpu", micro_batch=2, threads=2)[1](X)
    monkeypatch.setattr(threads, "_pool", threads._pool.__wrapped__)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert small_step("cpu", micro_batch=2, threads=2)[1](X) == expected


LIMITED = """
import json, logging, resource, sys
import numpy as np
import minqat as mq
from minqat import nn

def train(x, **options):
    mq.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 512), nn.Dropout(0.2), nn.ReLU(), nn.Linear(512, 1)).to(sys.argv[1])
    step = nn.TrainStep(lambda x: (model(x) ** 2).mean(), nn.SGD(model.parameters(), 0.01), threads=1, **options)
    return [step(x), model[0].weight.numpy().tolist()], step.split.micro_batch

logging.basicConfig()
x = np.random.default_rng(0).standard_normal((16, 4096, 1), np.float32)
expected, _ = train(x, micro_batch=1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (160 << 20),) * 2)
print(json.dumps([expected, *train(x, micro_batch=16)]))
try:
    train(x.reshape(2, -1, 1).repeat(4, 1))
except mq.MinqatError as error:
    print(error)
"""


@on_linux
@pytest.mark.parametrize("device", ["cpu", pytest.param("numpy", marks=pytest.mark.slow)])
def test_recovery_under_a_real_limit_on_address_space(device):
    output, errors = finish(launch([sys.executable, "-c", LIMITED, device]))
    (loss, weight), (limited_loss, limited_weight), micro_batch = json.loads(output.splitlines()[0])
    assert micro_batch < 16 and f"The batch of 16 now runs {micro_batch} at a time" in errors
    assert limited_loss == pytest.approx(loss, rel=1e-4)
    np.testing.assert_allclose(limited_weight, weight, atol=1e-5)
    assert re.match(rf"One sample at a time needs [0-9.]+[MG]B on {device}, which could not", output.splitlines()[1])


def test_the_command_says_what_one_sample_needs_and_leaves_no_run(tmp_path):
    errors = finish(launch(command(write_table(tmp_path / "a.csv"), out=tmp_path / "run", max_memory=99, **TINY)), 2)[1]
    assert "One sample at a time needs" in errors and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(10**6, 10**6),
        lambda: nn.Linear(1024, 1024, groups=np.int32(4096)),
        lambda: nn.Embedding([10**9, 10**9], 8),
        lambda: nn.LayerNorm(10**10),
        lambda: nn.LSTM(10**5, 10**5),
        lambda: nn.LSTM(1000, 10**5),
        lambda: nn.Attention(10**5, 4),
        lambda: nn.Conv2d(4096, 4096, 99),
        lambda: nn.BatchNorm(10**10),
        lambda: mq.forecast.TFT(8, 2, hidden=10**5),
    ],
)
def test_a_layer_past_the_limit_is_refused_before_it_is_allocated(build):
    tracemalloc.start()
    with pytest.raises(mq.MinqatError, match="the limit is 1,073,741,824"):
        build()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.parametrize("name", ["lookback", "horizon", "hidden", "batch", "steps", "qat_steps"])
def test_a_size_past_its_limit_is_refused_before_the_table_is_read(name):
    with pytest.raises(mq.MinqatError, match=f"{name} is 1,000,000,000,000, and the limit is"):
        mq.forecast.train("absent.csv", **TINY | {name: 10**12})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 2048, "known": [f"x{n}" for n in range(9)]}, "model's weights is .* Lower --hidden"),
        ({"batch": 65536, "lookback": 4000}, "values in a batch is .* Lower --batch"),
        ({"quantiles": np.linspace(0.1, 0.9, 1001)}, "number of quantiles is 1,001"),
        ({"qat_lr": np.inf}, "qat_lr must not be negative or infinite"),
        ({"threads": 0}, "threads must be"),
        ({"checkpoint_every": -1}, "number of seconds"),
    ],
)
def test_sizes_that_are_too_large_together_and_bad_flags_are_refused(options, message):
    rng = np.random.default_rng(0)
    table = pytest.importorskip("pandas").DataFrame(
        rng.random((6000, 10)), columns=["load", *(f"x{n}" for n in range(9))]
    )
    with pytest.raises(mq.MinqatError, match=message):
        mq.forecast.train(table, **TINY | options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda model, x: x[5].fill(-1),
            r"The loss is nan at step 2\. The first tensor at fault is the result of sqrt",
        ),
        (lambda model, x: x[5].fill(0), r"A gradient is not finite at step 2\. .* the result of sqrt\.gradient"),
        (lambda model, x: model[1].bias.assign(np.inf), r"at step 2\. .* a weight of 1\.linear"),
        (lambda model, x: model[1].weight.assign(1e30), r"at step 2\. .* the joint norm"),
    ],
)
def test_the_first_tensor_that_is_not_finite_is_named(spoil, message):
    model, x = nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1)).to("numpy"), np.ones((6, 3), np.float32)
    gain = mq.Tensor(np.ones(3, np.float32), requires_grad=True, device="numpy")
    optimizer = nn.SGD([gain, *model.parameters()])
    step = nn.TrainStep(lambda x: model(nn.sqrt(x * gain)).mean(), optimizer, micro_batch=2)
    step(x)
    spoil(model, x)
    before = copy.deepcopy(model)
    with pytest.raises(mq.MinqatError, match=message):
        step(x)
    assert_same_state(model, before)
    assert optimizer.steps == 1
