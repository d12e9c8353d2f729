"""Everything that needs a real GPU, in under ten minutes: python -m benchmarks.gpu [PART ...]

The parts are `tests` (tests/kernels/cuda), `sanitizer` (the kernel tests under compute-sanitizer), `reference` (the
reference task, which needs hour.csv), `memory` (running out of it) and `speed` (against PyTorch on the same card).
They need pytest-xdist, compute-sanitizer and PyTorch for CUDA. The exit status is 1 if any part fails.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import minqat as mq
from minqat.core.device import backend
from minqat.core.op import OPS, Spec
from minqat.forecast.deployed import windows_for
from minqat.forecast.split import TEST
from minqat.forecast.tft import TFT
from minqat.ops.grid import PER_TENSOR
from minqat.runtime.backend import Call
from tests.support.models import QUANTILES, calibrated, quantile_loss, random_batch
from tests.support.samples.common import sample_grid

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-m", "slow or not slow", "-p", "no:cacheprovider", "--tb=short"]
REFERENCE_TASK = (
    "--target cnt --known hr,weekday,holiday,workingday --categorical hr,weekday,holiday,workingday "
    "--observed temp,hum,windspeed,weathersit --lookback 168 --horizon 24 --hidden 32 --heads 4 --batch 64"
)
BATCH, HORIZON = 64, 24


def passes(title, command):
    """Print the end of a command's output, or much more of it if it fails."""
    start = time.perf_counter()
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = result.stdout.splitlines()[-200 if result.returncode else -2 :]
    verdict = "FAILED" if result.returncode else "passed"
    print(f"{title}: {verdict} in {time.perf_counter() - start:.0f} s", *lines, sep="\n  ", flush=True)
    return not result.returncode


def tests(_):
    return passes("Device tests", [*PYTEST, "-n", str(min(12, os.cpu_count())), "tests/kernels/cuda"])


def sanitizer(_):
    def check(tool):
        options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        chosen = "test_kernels or test_micro_batches or test_a_forecast"  # every kernel, and whole graphs
        command = ["compute-sanitizer", *options, *PYTEST, "tests/kernels/cuda", "-k", chosen]
        return passes(f"compute-sanitizer {tool}", command)

    with ThreadPoolExecutor() as pool:
        return all(list(pool.map(check, ("memcheck", "racecheck", "synccheck"))))


def reference(arguments):
    """Train on the GPU, then check the saved integer model against the CPU on every test window."""
    if not arguments.data.is_file():
        print(f"Reference task: FAILED, because there is no {arguments.data}. Give its place with --data.")
        return False
    with tempfile.TemporaryDirectory() as folder:
        train = [sys.executable, "-m", "minqat", "train", arguments.data.absolute(), *REFERENCE_TASK.split()]
        if not passes("Reference task", [*train, "--device", "cuda", "--out", folder]):
            return False
        metrics = json.loads(Path(folder, "metrics.json").read_text())
        models = [mq.load(Path(folder, "model.safetensors"), device) for device in ("cuda", "cpu")]
    print(*(f"  {name}: {metrics[name]}" for name in ("device", "q_risk", "ms_per_step")), sep="\n")
    windows = windows_for(models[1], arguments.data, {})
    inputs = windows.cut(windows.origins(TEST, HORIZON)).inputs
    ours, theirs = (model.trace(*inputs) for model in models)
    differing = sum(np.count_nonzero(ours[name] != theirs[name]) for name in theirs)
    print(f"  {differing} of {sum(codes.size for codes in theirs.values()):,} codes differ from the CPU's")
    for batch in (1, len(inputs[0])):
        gpu, cpu = median_ms(*[functools.partial(model, *[x[:batch] for x in inputs]) for model in models])
        print(f"  Integer forecast, batch {batch}: {gpu:.2f} ms, and {cpu:.2f} ms on {os.cpu_count()} CPU threads")
    return not differing


def memory(_):
    """A batch of about 800 GB must be split until it fits. Its tensors hold more than 2**31 values too."""
    x = np.random.default_rng(0).integers(0, 4, (64, 1 << 15)).astype(np.float32)  # sums of these are exact
    plan = mq.Plan(lambda x: (x[:, :, None] * x[:, None]).sum(2), "cuda")
    right = np.array_equal(plan(x), x * x.sum(1, keepdims=True)) and plan.split.micro_batch < len(x)
    print(f"Out of memory: {'passed' if right else 'FAILED'}, in micro-batches of {plan.split.micro_batch}")
    return right


def median_ms(*functions, rounds=5, calls=10):
    """Each function's mean time over `calls`, in its median round. They take turns, so a slow spell hits them all."""
    times = [[timeit.timeit(function, number=calls) for function in functions] for _ in range(1 + rounds)]
    return (1000 * np.median(times[1:], 0) / calls).tolist()


def reference_model(hidden):
    return TFT(168, HORIZON, known_categories=(24, 7, 2, 2), observed_reals=5, hidden=hidden, heads=4)


def our_step(model, batch):
    step = mq.nn.TrainStep(quantile_loss(model), mq.nn.Adam(model.parameters(), 1e-4, clip_norm=1.0))
    return lambda: step(*batch)


def pytorch_step(model, batch, quantized):
    """Like ours, it takes a batch from the host, and returns the loss to it."""
    import torch

    from tests.support.twin import Twin, pinball_loss

    twin = Twin(model, dropout=0.1, quantized=quantized).cuda()
    parameters = [parameter for parameter in twin.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, 1e-4, fused=True)

    def step():
        *inputs, target = (torch.from_numpy(array).cuda() for array in batch)
        optimizer.zero_grad()
        loss = pinball_loss(twin(*inputs), target, QUANTILES)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return loss.item()

    return step


def time_steps(hidden):
    model = reference_model(hidden).to("cuda")
    batch = random_batch(model, BATCH, horizon=HORIZON)
    every_step, by_default = (calibrated(model, recipe) for recipe in (mq.Recipe(update_every=1), mq.Recipe()))
    peers = [pytorch_step(model, batch, quantized) for quantized in (False, True)]
    ours = [our_step(each, batch) for each in (model, every_step, by_default)]
    float_peer, qat_peer, *times = median_ms(*peers, *ours)
    titles = "float", "QAT, observing every step", "QAT, observing every tenth step"
    for title, our, their in zip(titles, times, (float_peer, qat_peer, qat_peer)):
        print(f"Hidden {hidden}, {title}: {our:.2f} ms, PyTorch {their:.2f} ms, {their / our:.1f}x", flush=True)


def time_fake_quantization(size=1 << 28, repeats=10):
    """In bytes read and written. Ours also writes one byte a value, for the gradient."""
    import torch

    gpu, values = (
        backend(mq.Device("cuda")),
        np.tile(np.random.default_rng(0).standard_normal(1 << 20, np.float32), 256),
    )
    x, source = mq.Tensor(values, device="cuda"), torch.from_numpy(values).cuda()
    target, outputs = torch.empty_like(source), [gpu.empty(x.spec), gpu.empty(Spec(x.shape, np.dtype(np.uint8)))]
    call = Call(OPS["fake_quantize"], [x.data, sample_grid(0.02, bits=8)], outputs, {"axes": PER_TENSOR})
    program = gpu.bind([call] * repeats)

    def repeated(function):
        return lambda: ([function() for _ in range(repeats)], torch.cuda.synchronize())

    times = median_ms(
        lambda: (program(), gpu.driver.synchronize()),
        repeated(lambda: target.copy_(source)),
        repeated(lambda: torch.fake_quantize_per_tensor_affine(source, 0.02, 0, -128, 127)),
        calls=2,
    )
    ours, copy, theirs = (each * size * repeats / ms / 1e6 for each, ms in zip((9, 8, 9), times))
    print(f"Fake quantization: {ours:.0f} GB/s, {ours / copy:.0%} of a copy's {copy:.0f}; PyTorch {theirs:.0f}")


def speed(_):
    import torch

    print(f"PyTorch {torch.__version__}, eager. Steps of the reference model at batch {BATCH}.")
    for hidden in (32, 160):
        time_steps(hidden)
    time_fake_quantization()
    return True


def main():
    parts = {part.__name__: part for part in (tests, sanitizer, reference, memory, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data/hour.csv")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"There is no part {unknown.pop()!r}.")
    try:
        print(f"{backend(mq.Device('cuda')).driver.name}, Python {sys.version.split()[0]}, NumPy {np.__version__}")
    except mq.MinqatError as error:
        parser.error(str(error))
    sys.exit(not all([parts[name](arguments) for name in arguments.parts]))  # noqa: C419, a failure stops no part


if __name__ == "__main__":
    main()
