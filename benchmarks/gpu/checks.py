"""What only a real GPU can check: the device tests, compute-sanitizer, the reference task and running out of memory."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import minqat as mq
from benchmarks.gpu.timing import median_ms
from minqat.forecast.deployed import windows_for
from minqat.forecast.split import TEST

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-m", "slow or not slow", "-p", "no:cacheprovider", "--tb=short"]
REFERENCE_TASK = (
    "--target cnt --known hr,weekday,holiday,workingday --categorical hr,weekday,holiday,workingday "
    "--observed temp,hum,windspeed,weathersit --lookback 168 --horizon 24 --hidden 32 --heads 4 --batch 64"
)
HORIZON = 24


def passes(title, command):
    """Print the end of a command's output, or much more of it if it fails."""
    start = time.perf_counter()
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = result.stdout.splitlines()[-200 if result.returncode else -2 :]
    verdict = "FAILED" if result.returncode else "passed"
    print(f"{title}: {verdict} in {time.perf_counter() - start:.0f} s", *lines, sep="\n  ", flush=True)
    return not result.returncode


def tests():
    return passes("Device tests", [*PYTEST, "-n", str(min(12, os.cpu_count())), "tests/kernels/cuda"])


def sanitizer():
    def check(tool):
        options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        chosen = "test_kernels or test_tensor_cores or test_micro_batches or test_a_forecast"  # whole graphs too
        command = ["compute-sanitizer", *options, *PYTEST, "tests/kernels/cuda", "-k", chosen]
        return passes(f"compute-sanitizer {tool}", command)

    with ThreadPoolExecutor() as pool:
        return all(list(pool.map(check, ("memcheck", "racecheck", "synccheck"))))


def reference(data):
    """Train on the GPU, then check the saved integer model against the CPU on every test window."""
    if not data.is_file():
        print(f"Reference task: FAILED, because there is no {data}. Give its place with --data.")
        return False
    with tempfile.TemporaryDirectory() as folder:
        train = [sys.executable, "-m", "minqat", "train", data.absolute(), *REFERENCE_TASK.split()]
        if not passes("Reference task", [*train, "--device", "cuda", "--out", folder]):
            return False
        metrics = json.loads(Path(folder, "metrics.json").read_text())
        models = [mq.load(Path(folder, "model.safetensors"), device) for device in ("cuda", "cpu")]
    print(*(f"  {name}: {metrics[name]}" for name in ("device", "q_risk", "ms_per_step")), sep="\n")
    windows = windows_for(models[1], data, {})
    inputs = windows.cut(windows.origins(TEST, HORIZON)).inputs
    ours, theirs = (model.trace(*inputs) for model in models)
    differing = sum(np.count_nonzero(ours[name] != theirs[name]) for name in theirs)
    print(f"  {differing} of {sum(codes.size for codes in theirs.values()):,} codes differ from the CPU's")
    for batch in (1, len(inputs[0])):
        gpu, cpu = median_ms(*[functools.partial(model, *[x[:batch] for x in inputs]) for model in models])
        print(f"  Integer forecast, batch {batch}: {gpu:.2f} ms, and {cpu:.2f} ms on {os.cpu_count()} CPU threads")
    return not differing


def memory():
    """A batch of about 800 GB must be split until it fits. Its tensors hold more than 2**31 values too."""
    x = np.random.default_rng(0).integers(0, 4, (64, 1 << 15)).astype(np.float32)  # sums of these are exact
    plan = mq.Plan(lambda x: (x[:, :, None] * x[:, None]).sum(2), "cuda")
    right = np.array_equal(plan(x), x * x.sum(1, keepdims=True)) and plan.split.micro_batch < len(x)
    print(f"Out of memory: {'passed' if right else 'FAILED'}, in micro-batches of {plan.split.micro_batch}")
    return right
