"""Whole integer models on the cuda device give the references' bits, in every layer."""

import numpy as np
import pytest
from hypothesis import given, settings

import minqat as mq
from minqat.forecast.tables.synthetic import COLUMNS, synthetic_sales
from tests.support import layers
from tests.support.model_files import INPUTS_2, MODEL_2
from tests.support.models import TFT_INPUTS, calibrated, random_inputs, small_tft
from tests.support.random_models import calibrated_chains

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]


def assert_same_codes(model, inputs):
    expected = model.to("numpy").trace(*inputs)
    for name, codes in model.to("cuda").trace(*inputs).items():
        np.testing.assert_array_equal(codes, expected[name], name, strict=True)


@pytest.mark.parametrize(("inputs", "bits"), list(zip(TFT_INPUTS, [(8, 8), (8, 16), (2, 4)])))
def test_a_forecast_has_the_references_bits(inputs, bits, tmp_path):
    model = small_tft(inputs).to("cuda")
    mq.convert(calibrated(model, mq.Recipe(weight_bits=bits[0], activation_bits=bits[1]))).save(tmp_path / "model")
    ours, theirs = (mq.load(tmp_path / "model", device) for device in ("cuda", "numpy"))
    assert_same_codes(ours, random_inputs(model, 5))
    for seed, batch in enumerate((3, 3, 3, 1)):  # plain launches, then the graph
        arrays = random_inputs(model, batch, seed)
        np.testing.assert_array_equal(ours(*arrays), theirs(*arrays))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(calibrated_chains)
def test_random_models(case):
    assert_same_codes(mq.convert(case[0]), case[1])


@pytest.mark.parametrize("name", layers.MODELS)
@pytest.mark.parametrize("recipe", layers.RECIPES)
def test_each_kind_of_layer(name, recipe):
    model, inputs = layers.converted(name, recipe)
    inputs = [x[:7] for x in inputs]
    assert_same_codes(model, inputs)
    np.testing.assert_equal(model.to("cuda")(*inputs), model(*inputs))


def test_version_2():
    assert_same_codes(mq.load(MODEL_2), INPUTS_2)


def test_the_whole_job_runs_on_the_gpu_and_its_files_serve_the_host(tmp_path):
    table = pytest.importorskip("pandas").DataFrame(synthetic_sales(shops=2, days=2))
    sizes = {"lookback": 4, "horizon": 2, "hidden": 4, "heads": 2, "batch": 2, "steps": 2, "qat_steps": 2}
    run = mq.forecast.train(table, **COLUMNS, **sizes, device="cuda", out=tmp_path)
    assert run.metrics["device"] == str(run.model.device) == "cuda:0"
    assert mq.forecast.evaluate(tmp_path, table, device="numpy")["q_risk"]["model"] == run.metrics["q_risk"]["qat"]
    again = mq.forecast.train(table, from_run=tmp_path, device="numpy").metrics
    assert again["q_risk"]["float"] == pytest.approx(run.metrics["q_risk"]["float"], rel=1e-4)
