"""Files that a release saved open, whole, for good. The integer model's own fixture is in test_model_file.py.

`save_all` wrote the folder once. Never write it again: a later release adds a folder of its own.
"""

import json
import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest

import minqat as mq
from minqat.forecast.saved import TrainingState
from tests.support.paths import FIXTURES

RELEASE = FIXTURES / "release_0.1"
X = (np.arange(128, dtype=np.float32).reshape(4, 32) * 37 % 101 - 40) / 16
TABLE = {"load": (np.arange(120) * 37 % 11 + np.arange(120) % 4 * 5.0), "kind": np.tile(["a", "b", "b"], 40)}
TINY = {"lookback": 6, "horizon": 2, "hidden": 4, "heads": 2, "batch": 4, "steps": 4, "qat_steps": 4, "threads": 1}
OBSERVERS = ["MinMax", "MovingAverage", "Percentile", "MeanStd", "Entropy", "MSE"]
FORMATS = ["int3", "uint8", "bf16", "f8_e4m3", "q4_1"]


def small_model():
    return mq.nn.Sequential(mq.nn.Linear(32, 3), mq.nn.ReLU(), mq.nn.Linear(3, 2)).to("numpy").eval()


def prepared_model():
    return mq.prepare(small_model(), X, mq.Recipe(weight_bits=4, weight_learned=True, observer="percentile"))


def dynamic_model():
    return mq.quantize_dynamic(small_model(), X, device="numpy")


def train(folder, **options):
    return mq.forecast.train(TABLE, "load", observed="kind", bits="w4a4", device="numpy", out=folder, **TINY, **options)


def read_all(folder):
    prepared, dynamic = prepared_model(), dynamic_model()
    prepared.load_state(folder / "prepared.safetensors")
    dynamic.load_state(folder / "dynamic.safetensors")
    observers = {name: mq.observers.load(folder / f"{name}.safetensors") for name in OBSERVERS}
    state = TrainingState.load(folder / "run")
    inputs = [state.states["sample"][name][:2] for name in state.encoding.inputs]
    return {
        "prepared": prepared(X).numpy(),
        "dynamic": dynamic(X),
        "float forecast": state.float_model().to("numpy")(*inputs).numpy(),
        "integer forecast": mq.convert(state.prepared_model().to("numpy"))(*inputs),
        **{name: [*each.range(), each.statistics.mean, each.statistics.count] for name, each in observers.items()},
        **{name: mq.QuantizedTensor.load(folder / f"{name}.safetensors").dequantize()[1] for name in FORMATS},
    }


def save_all(folder):
    def stop_in_qat(phase, done, steps, status):
        if phase.startswith("QAT") and done == 2:
            signal.raise_signal(signal.SIGINT)

    folder.mkdir()
    mq.calibrate(prepared := prepared_model(), X)
    prepared.save_state(folder / "prepared.safetensors")
    dynamic_model().save_state(folder / "dynamic.safetensors")
    for name in OBSERVERS:
        getattr(mq.observers, name)().calibrate(list(X)).save(folder / f"{name}.safetensors")
    for name in FORMATS:
        mq.quantize(X, format=name).save(folder / f"{name}.safetensors")
    train(folder / "run")
    (folder / "run" / "checkpoint.safetensors").unlink()
    with suppress(KeyboardInterrupt):
        train(folder / "stopped", progress=stop_in_qat)
    expected = {name: np.ravel(values).tolist() for name, values in read_all(folder).items()}
    (folder / "expected.json").write_text(json.dumps(expected))


def test_every_kind_of_file_gives_what_it_gave():
    expected, found = json.loads((RELEASE / "expected.json").read_text()), read_all(RELEASE)
    assert found.keys() == expected.keys()
    for name, values in found.items():
        np.testing.assert_allclose(np.ravel(values), expected[name], 1e-4, 1e-5, err_msg=name)


def test_a_checkpoint_resumes_where_it_stopped(tmp_path):
    steps = []
    folder = shutil.copytree(RELEASE / "stopped", tmp_path / "run")
    run = mq.forecast.train(TABLE, out=folder, resume=True, progress=lambda *a: steps.extend([a[:2]] * bool(a[3])))
    assert steps == [("QAT w4a4", 3), ("QAT w4a4", 4)]
    recorded = json.loads((RELEASE / "run" / "metrics.json").read_text())
    assert run.metrics["q_risk"]["float"] == pytest.approx(recorded["q_risk"]["float"], rel=1e-4)


def test_a_run_is_quantized_again_and_reported_on(tmp_path):
    run = mq.forecast.train(TABLE, from_run=RELEASE / "run", bits="w8a8", qat_steps=0, device="numpy")
    assert run.metrics["drift"]["qat"] < 0.05
    assert "Forecasts of load" in mq.forecast.write_report(RELEASE / "run", tmp_path / "report.html").read_text("utf-8")
