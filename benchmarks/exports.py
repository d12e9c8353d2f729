"""A trained model's exports on the test rows of its table: how close ONNX Runtime is, and how fast the C is.

python -m benchmarks.exports TABLE RUN [RUN ...]
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import minqat as mq
from benchmarks.speed.harness import medians
from minqat.forecast.deployed import model_path, windows_for
from minqat.forecast.scores import central, drift, q_risks
from minqat.forecast.split import TEST


def in_onnx_runtime(model, folder):
    """With ONNX Runtime's default optimizations."""
    mq.export.to_onnx(model, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return lambda *inputs: session.run(None, {spec.name: x for spec, x in zip(model.inputs, inputs)})[0]


def in_c(model, folder):
    """`model_run` at -O2, between the Python model's own scaling."""
    work = np.zeros(mq.export.to_c(model, folder).workspace_bytes // 8, np.int64)
    subprocess.run(["cc", "-std=c99", "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so"], cwd=folder, check=True)
    run, encoding = ctypes.CDLL(str(folder / "model.so")).model_run, model.encoding
    grid = [grid for _, grid in model.network.values()][model.network.outputs[0]]

    def forecast(*inputs):
        codes = model.quantize_inputs(*inputs)
        layout = np.dtype([(str(n), x.dtype, x.shape[1:]) for n, x in enumerate(codes)], align=True)
        samples = np.array(list(zip(*codes)), layout)
        outputs = np.zeros((len(samples), encoding.horizon, len(encoding.quantiles)), np.int16)
        for at in range(len(samples)):
            assert run(samples[at:].ctypes, outputs[at].ctypes, work.ctypes) == 0
        return grid.dequantize(outputs)

    return forecast


def measure(table, run, folder):
    model = mq.load(model_path(run), threads=1)
    windows = windows_for(model, table, {})
    origins, quantiles = windows.origins(TEST, model.encoding.horizon), model.encoding.quantiles
    networks = {"ours": model, "onnx": in_onnx_runtime(model, folder), "c": in_c(model, folder)}
    forecasts = {name: windows.forecast(network, origins) for name, network in networks.items()}
    ours, onnx, _ = (q_risks(x, windows.actual(origins), quantiles)[central(quantiles)] for x in forecasts.values())
    window = windows.cut(origins[:1]).inputs
    times = medians({name: lambda network=network: network(*window) for name, network in networks.items()}, seconds=2)
    return [
        model.about["bits"],
        f"{ours:.4f}",
        f"{onnx / ours - 1:+.2%}",
        f"{drift(forecasts['onnx'], forecasts['ours']):.2%}",
        f"{(forecasts['c'] != forecasts['ours']).sum()} of {forecasts['c'].size:,}",
        *(f"{times[name]:.2f}" for name in networks),
    ]


def main():
    table, *runs = sys.argv[1:]
    print("| Run | Bits | P50 q-risk | ONNX's | ONNX's drift | Values that differ in C | cpu, ms | ONNX, ms | C, ms |")
    print("|---" * 9 + "|")
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            print("|", " | ".join([Path(run).name, *measure(table, run, Path(folder))]), "|")


if __name__ == "__main__":
    main()
