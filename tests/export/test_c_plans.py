"""The C export's memory plan: layers that run a few lines at a time give the same bits in little RAM."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest

import minqat as mq
from minqat import nn
from minqat.export.c.costs import costs
from minqat.export.c.library import helpers_for
from minqat.formats.qparams import QParams
from minqat.integer.network import Input, Layer, Network
from tests.support import layers
from tests.support.exporting import SANITIZERS, assert_selftest_passes, build_and_run, with_every_value_as_output
from tests.support.model_files import MODEL
from tests.support.paths import FIXTURES
from tests.support.random_networks import paced, random_network

SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))]


def converted(model, *shape, **recipe):
    x = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    prepared = mq.prepare(model.to("numpy"), x, mq.Recipe(**recipe))
    mq.calibrate(prepared, x)
    return mq.convert(prepared)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_in_parts_under_sanitizers(seed, tmp_path):
    with paced(lines=[1, 2, 3, 1, 12][seed % 5], tile_bytes=[64, 4096][seed % 7 % 2]):
        assert_selftest_passes(random_network(seed), tmp_path, *SANITIZERS, compiler="cc" if seed < 15 else "clang")


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in layers.MODELS])
def test_each_kind_of_layer_a_line_at_a_time(name, tmp_path):
    with paced(lines=1):
        assert_selftest_passes(layers.converted(name)[0], tmp_path, *SANITIZERS)


@pytest.mark.parametrize(
    "path", [MODEL, FIXTURES / "release_0.1/layers/model.safetensors"], ids=["forecaster", "patches"]
)
def test_version_1_a_line_at_a_time(path, tmp_path):
    with paced(lines=1):
        assert_selftest_passes(mq.load(path, "numpy"), tmp_path, *SANITIZERS)


def image_classifier():
    body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8))
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), layers.Model(lambda x, body: x + body(x), body), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)),
    )


def sequence_model():
    return layers.Model(lambda x, wide, lstm: lstm(nn.gelu(wide(x)))[0][:, -1], nn.Linear(2, 64), nn.LSTM(64, 16))


@pytest.mark.parametrize(
    ("model", "shape"), [(image_classifier, lambda n: (1, n, 64)), (sequence_model, lambda n: (n, 2))]
)
def test_ram_does_not_grow_with_an_images_height_or_a_sequences_length(model, shape):
    short, long = (mq.export.c.workspace_bytes(converted(model(), *shape(lines))) for lines in (480, 1920))
    assert long <= short < 24_000  # one whole activation of the shorter has 30,720 bytes or more


def test_a_result_takes_the_place_of_an_input_that_nothing_else_reads():
    chain = nn.Sequential(nn.Tanh(), nn.LayerNorm(4000), nn.Sigmoid(), lambda x: x * 3)
    assert mq.export.c.workspace_bytes(converted(chain, 4000, io_bits=8)) == 4000


def test_the_peak_is_named():
    model = converted(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4096), nn.Linear(4096, 16)), 16, io_bits=8)
    facts = costs(model)
    assert facts["peak_layer"] == "1.linear" and facts["operations"] == 16 * 16 + 2 * 16 * 4096


def test_only_the_helpers_that_a_model_uses_are_written(tmp_path):
    written = mq.export.to_c(converted(nn.Linear(16, 4), 16, io_bits=8), tmp_path)
    source = "".join(path.read_text() for path in written.files)
    assert "mq_dot_bytes" in source and not re.search(
        "mq_(root|squash|probabilities|depthwise|hour|moments)|double", source
    )


BAD_INPUTS = """
#include <string.h>
#include "model.h"
int main(void) {
    static model_input_bytes x;
    static model_workspace work;
    model_output_bytes y, untouched;
    memset(&y, 77, sizeof y), memset(&untouched, 77, sizeof y);
    x.input_0_codes[39] = 8;
    const int code = model_run_bytes(&x, &y, &work);
    x.input_0_codes[39] = 7, x.input_1_indices[4] = 2;
    const int category = model_run_bytes(&x, &y, &work), was_written = memcmp(&y, &untouched, sizeof y);
    x.input_1_indices[4] = 1;
    return code != MINQAT_BAD_CODE || category != MINQAT_BAD_CATEGORY || was_written || model_run_bytes(&x, &y, &work);
}
"""


def test_bytes_are_checked_as_codes_are_and_a_failure_writes_nothing(tmp_path):
    inputs = layers.STEPS[:, :5], layers.SEEN[:, :5]
    prepared = mq.prepare(layers.Model(nn.masked_mean).to("numpy"), inputs, mq.Recipe(io_bits=4))
    mq.calibrate(prepared, [inputs])
    mq.export.to_c(mq.convert(prepared), tmp_path)
    (tmp_path / "selftest.c").write_text(BAD_INPUTS)
    assert build_and_run(tmp_path, *SANITIZERS).returncode == 0


@pytest.mark.parametrize("seed", range(3))
def test_any_constants_that_load_are_rounded_exactly(seed, tmp_path):
    """Each of the cheaper roundings, with dead channels, the longest and shortest shifts, and extreme totals."""
    rng, grids = np.random.default_rng(seed), [QParams(1, 3, -128, 127), QParams(1, -9, -(2**15), 2**15 - 1)]
    made = []
    for number in range(24):
        least = rng.choice([0, 5, 17, 31, 33, 45])
        shift = np.minimum(least + rng.integers(0, rng.choice([1, 9, 30]), 6), 62)
        constants = {
            "weight": rng.choice([-128, 127, 0, 1], (6, 16)).astype(np.int8),
            "bias": rng.integers(-1, 2, 6) * rng.choice([9, 2**20, 2**30]),
            "multiplier": rng.choice([-1, 1, 1], 6)
            * rng.integers(0, 2 ** np.clip(shift - rng.integers(-2, 16), 1, 30)),
            "shift": shift,
        }
        made.append(
            Layer("linear", str(number), (number % 2,), (grids[number // 2 % 2].rectify(number % 3 == 0),), constants)
        )
    inputs = Input("bytes", (16,), grids[0]), Input("wide", (5, 16), grids[1])
    network = Network(inputs, tuple(made), tuple(range(2, 26)))
    network.check()
    assert_selftest_passes(mq.IntegerModel(network, {}, "numpy"), tmp_path, *SANITIZERS)


def test_the_root_is_exact_at_every_square_and_beside_it(tmp_path):
    check = """int main(void) {
        for (int64_t root = 2; root <= (int64_t)1 << 31; root += 1 + root / 9973)
            if (mq_root(root * root) != root || mq_root(root * root - 1) != root - 1) return 1;
        return mq_root(1) != 1 || mq_root((int64_t)1 << 62) != (int64_t)1 << 31;
    }"""
    (tmp_path / "root.c").write_text(f"#include <stdint.h>\n{helpers_for(check, 'arithmetic.h')}{check}\n")
    assert build_and_run(tmp_path, *SANITIZERS).returncode == 0


def with_extreme_constants(network, rng):
    """As many changes to its layers' arrays and grids as still load."""
    for at in rng.integers(0, len(network.layers), 40):
        layer = network.layers[at]
        arrays = [name for name, value in layer.constants.items() if isinstance(value, np.ndarray) and name != "weight"]
        if arrays and rng.random() < 0.8:
            old = layer.constants[name := arrays[rng.integers(len(arrays))]]
            extreme = rng.choice([0, 1, -1, 30, 33, 62, 2**15 - 1, 2**31 - 1, 1 - 2**31])
            changed = {name: np.where(rng.random(old.shape) < rng.choice([0.3, 1]), extreme, old)}
            layer = dataclasses.replace(layer, constants={**layer.constants, **changed})
        else:
            ends = [(grid, rng.choice([grid.qmin, grid.qmax])) for grid in layer.grids]
            layer = dataclasses.replace(layer, grids=tuple(QParams(g.scale, end, g.qmin, g.qmax) for g, end in ends))
        candidate = dataclasses.replace(network, layers=(*network.layers[:at], layer, *network.layers[at + 1 :]))
        with contextlib.suppress(mq.MinqatError):
            candidate.check()
            network = candidate
    return network


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_no_network_that_loads_overflows_or_strays(seed, tmp_path):
    extreme = with_extreme_constants(random_network(seed).network, np.random.default_rng(seed))
    assert_selftest_passes(with_every_value_as_output(mq.IntegerModel(extreme, {}, "numpy")), tmp_path, *SANITIZERS)


def test_a_name_cannot_take_another_models_file(tmp_path):
    model = converted(nn.Linear(4, 2), 4)
    mq.export.to_c(model, tmp_path, name="net")
    with pytest.raises(mq.MinqatError, match="belongs to another model"):
        mq.export.to_c(model, tmp_path, name="net_scaling")
