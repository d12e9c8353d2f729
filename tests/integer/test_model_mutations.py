"""Whatever a model file holds, it is refused by name or it runs, with the same bits on every device."""

import faulthandler
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import minqat as mq
from minqat.integer.contents import contents
from tests.support.exporting import SANITIZERS, assert_selftest_passes, with_every_value_as_output
from tests.support.layers import results_of
from tests.support.model_files import MODEL, MODEL_2, TABLE, altered, mutate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # which is how NumPy reports some overflows


def mutant(seed, folder, source):
    """The model, or None if it is refused."""
    path = altered(folder / "mutant.safetensors", partial(mutate, rng=random.Random(seed)), source)
    try:
        return mq.load(path, "numpy")
    except mq.MinqatError as error:
        assert str(path) in str(error)
        return None


def assert_runs(model, seed):
    rng, limits = np.random.default_rng(seed), model.network.index_limits()
    inputs = [
        rng.integers(0, limits[index], (3, *x.shape)) if x.grid is None else rng.normal(0, 2, (3, *x.shape))
        for index, x in enumerate(model.inputs)
    ]
    expected = model.trace(*inputs)
    for name, codes in model.to("cpu").trace(*inputs).items():
        np.testing.assert_array_equal(codes, expected[name], name, strict=True)
    alone = results_of(model.to("cpu"), [x[1:2] for x in inputs])
    np.testing.assert_equal(alone, tuple(y[1:2] for y in results_of(model, inputs)))
    values = list(model.network.values())
    for (name, grid), y in zip(map(values.__getitem__, model.network.outputs), alone):
        np.testing.assert_array_equal(y, grid.dequantize(expected[name][1:2]), name)
    contents(model, 1)


def try_mutants(seeds, folder, source):
    outcomes, original = Counter(), mq.load(source, "numpy")
    assert_runs(original, 0)  # compiles the kernels, which is no hang
    for seed in seeds:
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            if model := mutant(seed, folder, source):
                assert_runs(model, seed)
                if model.about != original.about and source == MODEL:
                    with suppress(mq.MinqatError):
                        mq.forecast.predict(model, TABLE)
        except Exception as error:
            raise AssertionError(f"The mutant of seed {seed} fails.") from error
        finally:
            faulthandler.cancel_dump_traceback_later()
        outcomes["ran" if model else "refused"] += 1
    print(dict(outcomes))
    assert min(outcomes["ran"], outcomes["refused"]) > len(seeds) / 5


each_version = pytest.mark.parametrize("source", [MODEL, MODEL_2], ids=["version 1", "version 2"])


@each_version
def test_100_mutants(source, tmp_path):
    try_mutants(range(100), tmp_path, source)


@pytest.mark.slow
@each_version
def test_many_mutants(source, tmp_path):
    try_mutants(range(100, 2100 if source == MODEL else 700), tmp_path, source)


@pytest.mark.slow
@each_version
def test_accepted_mutants_are_defined_in_c(source, tmp_path):
    models = filter(None, (mutant(seed, tmp_path, source) for seed in range(3000, 3200)))
    for _ in range(20 if source == MODEL else 10):
        assert_selftest_passes(with_every_value_as_output(next(models)), tmp_path / "c", *SANITIZERS)
