"""Compiling C exports, and integer models to export."""

import ctypes
import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

import minqat as mq
from minqat.integer.encoding import Encoding, Variable
from tests.support.models import QUANTILES, calibrated, small_tft

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def build_and_run(folder, *flags, compiler="cc", runner=(), sources=None):
    sources = sources or sorted(folder.glob("*.c"))
    built = subprocess.run(
        [tool(compiler), *STRICT, *flags, *sources, "-lm", "-o", folder / "program"], capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    # The leak checker needs ptrace, which containers may forbid, and an export has no heap to leak.
    return subprocess.run(
        [*runner, folder / "program"], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )


def assert_selftest_passes(model, folder, *flags, **tools):
    mq.export.to_c(model, folder)
    result = build_and_run(folder, *flags, **tools)
    assert (result.returncode, result.stdout[:6]) == (0, "OK: 0 "), result.stdout + result.stderr


def run_in_c(model, inputs, folder):
    """What `model(*inputs)` gives, as a list, with the network run by its C export. A folder serves one call."""

    def struct(arrays):
        return np.dtype([(str(n), each.dtype, each.shape[1:]) for n, each in enumerate(arrays)], align=True)

    work = np.full(mq.export.to_c(model, folder).workspace_bytes, 0x55, np.uint8)
    subprocess.run([tool("cc"), *STRICT, "-shared", "-fPIC", "model.c", "-o", "model.so"], cwd=folder, check=True)
    run, codes = ctypes.CDLL(folder / "model.so").model_run, model.quantize_inputs(*inputs)
    outputs = np.zeros(len(codes[0]), struct(model.network.graph()[0].outputs))
    for number, sample in enumerate(zip(*codes)):
        buffers = np.array([sample], struct(codes)), outputs[number:], work
        assert run(*[ctypes.c_void_p(each.ctypes.data) for each in buffers]) == 0
    grids = [grid for _, grid in model.network.values()]
    return [grids[index].dequantize(outputs[str(n)]) for n, index in enumerate(model.network.outputs)]


def with_every_value_as_output(model):
    """So that a wrong bit in any layer shows, though later layers might round it away."""
    graph, values = model.network.graph()
    wanted = [
        index
        for index, (value, (_, grid)) in enumerate(zip(values, model.network.values()))
        if grid and graph.is_batched(value) and value.shape[0] == 1
    ]
    return mq.IntegerModel(dataclasses.replace(model.network, outputs=tuple(wanted), given_names=()), {}, "numpy")


def forecaster(names=("sales", "size", "shop", "region", "price", "discount", "heat", "sky"), labels="abc", **recipe):
    """An untrained TFT with input scaling, and every kind of column."""
    target, size, shop, region, price, discount, heat, sky = names
    variables = (
        Variable(target, "observed"),
        Variable(size, "static", None, 3.0, 0.7),
        Variable(shop, "static", tuple(labels)),
        Variable(region, "static", ("north", "south")),
        Variable(price, "known", None, 19.99, 4.1),
        Variable(discount, "known", None, -0.1, 1e-3),
        Variable("calendar.month", "known", ("4", "0", "11", "1")),
        Variable(heat, "observed", None, 1e9, 3e7),
        Variable(sky, "observed", ("1", "2", "true")),
    )
    bare = mq.convert(calibrated(small_tft(), mq.Recipe(**recipe)))
    encoding = dataclasses.asdict(Encoding(variables, 7, 3, QUANTILES))
    return mq.IntegerModel(bare.network, bare.about | {"encoding": encoding}, "numpy")
