"""An observer's own file, and the four vectors that Rust and candle code reads and writes."""

import numpy as np
import pytest
import safetensors.numpy

import minqat as mq
from minqat.io.safetensors import load_tensors, save_tensors
from minqat.quant.observers import MSE, Entropy, MeanStd, MinMax, MovingAverage, Percentile, Ranges, load
from tests.support.observing import assert_same_state

FOREIGN = {
    "observer.min": np.array([-1.0, 0.0]),
    "observer.max": np.array([3.0, 5.0]),
    "observer.scale": np.array([4 / 255, 5 / 255]),
    "observer.zero_point": np.array([64.0, 0.0]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "observer.safetensors"


@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(MinMax, ()), (MovingAverage, (0.5,)), (Percentile, (90,)), (MeanStd, (1.5,)), (Entropy, (4,)), (MSE, (3, True))],
)
def test_a_loaded_observer_goes_on_as_if_it_had_never_stopped(path, kind, settings, axis):
    first, second = np.random.default_rng(0).standard_t(3, (2, 50, 3))
    seen = kind(*settings, axis=axis, name="Logits").calibrate(first)
    seen.save(path)
    loaded = load(path)
    for each in (seen, loaded):
        each.observe(second)
    assert (repr(loaded), loaded.name) == (repr(seen), "Logits")
    assert_same_state(loaded.state_dict(), seen.state_dict())
    np.testing.assert_array_equal(loaded.range(), seen.range())


def test_other_programs_find_four_float64_vectors(path):
    seen = MinMax(axis=0).calibrate(np.array([[-1.0, 3.0], [0.0, 5.0]]))
    seen.ranges(signed=False).save(path)
    written = safetensors.numpy.load_file(path)
    assert written.keys() == FOREIGN.keys()
    for name, vector in FOREIGN.items():
        np.testing.assert_allclose(written[name], vector, 1e-7, strict=True)
    MinMax().calibrate([0.0, 5.0]).save(path)
    assert safetensors.numpy.load_file(path)["observer.zero_point"].tolist() == [-128.0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int32", "uint8"])
def test_a_foreign_file_gives_an_observer_and_its_own_grid(path, dtype):
    safetensors.numpy.save_file(FOREIGN | {"observer.zero_point": FOREIGN["observer.zero_point"].astype(dtype)}, path)
    seen, ranges = load(path), Ranges.load(path)
    np.testing.assert_array_equal(ranges, list(FOREIGN.values()))
    seen.observe([[-2.0], [1.0]])
    np.testing.assert_array_equal(seen.range(), [[-2, 0], [3, 5]])
    assert mq.FakeQuantize(ranges.scale, ranges.zero_point, signed=False, axis=0).zero_point.tolist() == [64, 0]
    with pytest.raises(mq.MinqatError, match="only extremes"):
        _ = seen.statistics


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: None}, f"no tensor named {name}") for name in FOREIGN),
        ({"observer.scale": np.ones(3)}, "equal length.*observer.scale has 3"),
        ({"observer.max": np.ones((2, 1))}, "observer.max must be a vector"),
        ({"observer.max": np.array([np.nan, 1])}, "observer.max holds NaN"),
        ({"observer.min": np.array([4.0, 0])}, "observer.min is above observer.max"),
        ({name: np.zeros(0) for name in FOREIGN}, "are empty"),
    ],
)
def test_a_fault_in_a_foreign_file_is_named(path, changes, message):
    safetensors.numpy.save_file({name: v for name, v in (FOREIGN | changes).items() if v is not None}, path)
    for read in (load, Ranges.load):
        with pytest.raises(mq.MinqatError, match=message):
            read(path)


@pytest.mark.parametrize(
    ("tensors", "header", "message"),
    [
        ({"buckets": np.array([[5, 1]])}, {}, "damaged"),
        ({"buckets": np.zeros((0, 2))}, {}, "no histogram"),
        ({"ends": np.zeros((2, 3))}, {}, "does not fit"),
        ({}, {"observer": "Oracle"}, "does not know"),
        ({}, {"version": 2}, "Upgrade"),
        ({}, {"format": "minqat model"}, "not a minqat observer file"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(path, tensors, header, message):
    Percentile().calibrate([1.0, 2.0]).save(path)
    saved = load_tensors(path)
    save_tensors(path, saved[0] | tensors, saved[1] | header)
    with pytest.raises(mq.MinqatError, match=message):
        load(path)


def test_an_uncalibrated_observer_writes_nothing(path):
    with pytest.raises(mq.MinqatError, match="not calibrated"):
        MinMax().save(path)
    with pytest.raises(mq.MinqatError, match="no file"):
        load(path)
