"""Copies, pickles, other processes, and Ctrl-C."""

import copy
import dataclasses
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.core.op import OPS
from tests.support.models import calibrated, random_inputs, small_tft
from tests.support.runs import ENVIRONMENT

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)


@pytest.fixture(scope="module")
def models():
    model = small_tft("one of each").eval()
    prepared = calibrated(model, mq.Recipe(weight_learned=True, observer="percentile"), 1)
    found = {"float": model, "prepared": prepared, "integer": mq.convert(prepared), "plan": mq.Plan(model)}
    return found | {"dynamic": mq.quantize_dynamic(model, model.example())}, random_inputs(model, 4)


def result(model, inputs):
    return np.asarray(model(*inputs))


@pytest.mark.parametrize("twin_of", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_that_has_run_gives_the_same_bits(models, twin_of):
    kinds, inputs = models
    for name, model in kinds.items():
        expected = result(model, inputs)
        np.testing.assert_array_equal(result(twin_of(model), inputs), expected, name)


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_models_work_in_a_pool_of_processes(models, method):
    kinds, inputs = models
    with multiprocessing.get_context(method).Pool(1) as pool:
        found = pool.starmap_async(result, [(model, inputs) for model in kinds.values()]).get(200)
    np.testing.assert_array_equal(found, [result(model, inputs) for model in kinds.values()])


def test_an_unpickled_model_and_optimizer_train_on_in_another_process():
    def steps(model, optimizer):
        step = nn.TrainStep(lambda x: nn.mse_loss(model(x), x), optimizer, micro_batch=2)
        return [step(X) for _ in range(2)]

    model = mq.prepare(nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)).to("numpy"), X, mq.Recipe(update_every=1))
    mq.calibrate(model, [X])
    steps(model, optimizer := nn.Adam(model.parameters()))
    program = """
import pickle, sys
from minqat import nn
model, optimizer, x = pickle.load(sys.stdin.buffer)
step = nn.TrainStep(lambda x: nn.mse_loss(model(x), x), optimizer, micro_batch=2)
print([step(x) for _ in range(2)])
model(x).sum().backward()
"""
    given = pickle.dumps((model, optimizer, X))
    child = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True, env=ENVIRONMENT)
    assert (child.returncode, child.stdout.decode().strip()) == (0, str(steps(model, optimizer))), child.stderr


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="There is no fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_while_another_thread_is_in_a_plan_can_use_it():
    inside, leave = threading.Event(), threading.Event()

    def function(x):
        if threading.current_thread().name == "busy":
            inside.set()
            leave.wait()
        return x * 2

    plan = mq.Plan(function, "numpy")
    (busy := threading.Thread(target=plan, args=(X,), name="busy")).start()
    inside.wait()
    (child := multiprocessing.get_context("fork").Process(target=plan, args=(X,))).start()
    child.join(30)
    child.kill()
    leave.set()
    busy.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("op_name", ["linear_backward_weight", "adam"])
def test_ctrl_c_leaves_the_weights_the_optimizer_and_its_count_in_step(op_name, planned, monkeypatch):
    def trainer():
        mq.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.0), nn.Linear(3, 3)).to("numpy")
        optimizer = nn.Adam(model.parameters(), 0.1)

        def eager_step(x):
            optimizer.zero_grad()
            nn.mse_loss(model(x), x).backward()
            optimizer.step()

        step = nn.TrainStep(lambda x: nn.mse_loss(model(x), x), optimizer, micro_batch=2) if planned else eager_step
        return step, optimizer, lambda: model.state_dict() | optimizer.state_dict()

    def interrupting(*arrays, **attrs):
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return op.reference(*arrays, **attrs)

    op, calls = OPS[op_name], iter(range(999))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(OPS, op_name, dataclasses.replace(op, reference=interrupting))
        step, optimizer, state = trainer()
        step(X)
    straight, _, expected = trainer()
    for _ in range(optimizer.steps):
        straight(X)
    np.testing.assert_equal(state(), expected())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


GAIN = 1.0


class Scaled(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(3, 3).to("numpy")

    def forward(self, x):
        return self.layer(x) * GAIN


def test_an_unpickled_prepared_model_reads_the_globals_that_it_finds(monkeypatch):
    x = np.ones((2, 3), np.float32)
    qat = mq.prepare(Scaled(), x).eval()
    qat.quantizing = False
    saved = pickle.dumps(qat)
    monkeypatch.setitem(globals(), "GAIN", 0.5)
    twin = pickle.loads(saved)
    np.testing.assert_allclose(twin(x).numpy(), twin.model(x).numpy(), 1e-6)


def test_a_plan_in_a_copied_model_runs_the_copy():
    x, model = np.ones((2, 3), np.float32), Scaled()
    model.predict = mq.Plan(lambda x: nn.sigmoid(model(x)), "numpy")
    twin, expected = copy.deepcopy(model), model.predict(x)
    model.layer.bias.assign(9)
    np.testing.assert_array_equal(twin.predict(x), expected)
