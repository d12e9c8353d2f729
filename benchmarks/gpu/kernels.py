"""Single kernels: fake quantization against a copy, and the tensor cores against the default integer kernels."""

import contextlib
import functools

import numpy as np

import minqat as mq
from benchmarks.gpu.timing import GPU, median_ms
from benchmarks.speed.reference import reference_batch, reference_model
from minqat.core.op import OPS, Spec
from minqat.integer.ops.dense import linear_constants
from minqat.ops.grid import PER_TENSOR
from minqat.ops.windows import Window
from minqat.runtime.backend import Call
from tests.support.models import calibrated
from tests.support.samples.common import Sample, sample_grid
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.conv import conv_sample
from tests.support.samples.integer.dense import random_weight

REPEATS = 10  # calls in one graph, so that the wait at its end counts for little
PRODUCTS = 128, 256, 512, 1024, 4096  # the sides of square ones
_SAME = Window((3, 3), (1, 1), (1, 1, 1, 1), (1, 1))
# The images, the groups, each group's outputs, and the window.
CONVOLUTIONS = {
    "7x7 of stride 2, 3 to 64 channels": ((32, 224, 224, 3), 1, 64, Window((7, 7), (2, 2), (3, 3, 3, 3), (1, 1))),
    "3x3, 64 channels": ((32, 56, 56, 64), 1, 64, _SAME),
    "3x3, 256 channels": ((32, 14, 14, 256), 1, 256, _SAME),
    "1x1, 128 to 256 channels": ((32, 16, 16, 128), 1, 256, Window((1, 1), (1, 1), (0, 0, 0, 0), (1, 1))),
    "3x3 depthwise, 128 channels": ((32, 16, 16, 128), 128, 1, _SAME),
}
WINDOWS = 144  # of the reference model, as in its test set


def repeated(call):
    """A function that makes the call `REPEATS` times, and waits."""
    program = GPU.memory.bind([call] * REPEATS)
    return lambda: (program(), GPU.memory.driver.synchronize())


def fake_quantization(size=1 << 28):
    """In bytes read and written. Ours also writes one byte a value, for the gradient."""
    import torch

    from benchmarks.gpu.peers import DEVICE

    values = np.resize(np.random.default_rng(0).standard_normal(1 << 20, np.float32), size)
    x, source = mq.Tensor(values, device=GPU), torch.from_numpy(values).to(DEVICE)
    outputs = [GPU.memory.empty(Spec(x.shape, np.dtype(kind))) for kind in (np.float32, np.uint8)]
    target = torch.empty_like(source)

    def in_pytorch(function):
        return lambda: ([function() for _ in range(REPEATS)], torch.cuda.synchronize())

    times = median_ms(
        repeated(Call(OPS["fake_quantize"], [x.data, sample_grid(0.02, bits=8)], outputs, {"axes": PER_TENSOR})),
        in_pytorch(lambda: target.copy_(source)),
        in_pytorch(lambda: torch.fake_quantize_per_tensor_affine(source, 0.02, 0, -128, 127)),
        calls=2,
    )
    ours, copy, theirs = (each * size * REPEATS / ms / 1e6 for each, ms in zip((9, 8, 9), times))
    print(f"Fake quantization: {ours:.0f} GB/s, {ours / copy:.0%} of a copy's {copy:.0f}; PyTorch {theirs:.0f}")
    return True


@contextlib.contextmanager
def using_tensor_cores(on):
    GPU.use_tensor_cores(on)
    try:
        yield
    finally:
        GPU.use_tensor_cores(False)


def product_sample(rng, size):
    source, out = random_grid(rng, 8), random_grid(rng, 8, 12)
    constants = linear_constants(source, *random_weight(rng, 8, size, size), rng.uniform(-1, 1, size), out)
    return Sample(random_codes(rng, source, size, size), grids=[source], out=out, **constants)


def _verdict(differing, default_ms, switched_ms):
    bits = f"FAILED, {differing:,} codes differ" if differing else "the same bits"
    return f"{bits}; {default_ms:.3f} ms by default, {switched_ms:.3f} ms switched on, {default_ms / switched_ms:.2f}x"


def op_agrees(title, name, sample, limit):
    """Time one op both ways. `limit` is the card's rate for int8 in TOP/s, or None."""
    gpu, (codes,) = GPU.memory, sample.inputs
    x = gpu.empty(spec := Spec(codes.shape, codes.dtype))
    gpu.write(x, codes)
    results, runs = [gpu.empty(OPS[name].infer(spec, **sample.attrs)) for _ in range(2)], []
    for on, y in enumerate(results):
        gpu.write(y, np.array(1000 + on))  # no code, so that what is never written differs
        with using_tensor_cores(bool(on)):
            runs.append(repeated(Call(OPS[name], [x], [y], sample.attrs)))
    times = [ms / REPEATS for ms in median_ms(*runs, calls=2)]
    differing = np.count_nonzero(gpu.read(results[0]) != gpu.read(results[1]))
    rate = 2e-9 * results[0].size * sample.attrs["weight"].shape[-1] / times[1]
    share = f", {rate / limit:.1%} of cuBLAS's {limit:.0f}" if limit else ""
    print(f"  {title}: {_verdict(differing, *times)}, {rate:.1f} TOP/s{share}", flush=True)
    return not differing


def forecaster_agrees():
    model = reference_model().to(GPU)
    inputs, deployed = reference_batch(model, WINDOWS)[:-1], mq.convert(calibrated(model))
    traces, runs = [], []
    for on in (False, True):
        with using_tensor_cores(on):
            loaded = deployed.to(GPU)
            traces.append(loaded.trace(*inputs))
            runs.append(functools.partial(loaded, *inputs))
            runs[-1]()  # which chooses its kernels
    differing = sum(np.count_nonzero(codes != traces[1][name]) for name, codes in traces[0].items())
    print(f"  The reference model on {WINDOWS} windows: {_verdict(differing, *median_ms(*runs))}", flush=True)
    return not differing


def int8_limit():
    try:
        from benchmarks.gpu.peers import best_teraops

        return best_teraops("int8")
    except (ImportError, AssertionError, RuntimeError) as error:  # no PyTorch, none for CUDA, or no such product
        print(f"  The card's limit is not known: {error}")
        return None


def tensor_cores():
    print("Tensor cores, against the default kernels:", flush=True)
    rng, limit = np.random.default_rng(0), int8_limit()
    agree = [op_agrees(f"Product of side {size}", "int_linear", product_sample(rng, size), limit) for size in PRODUCTS]
    for title, sizes in CONVOLUTIONS.items():
        agree.append(op_agrees(f"{title}, on {sizes[0][:3]}", "int_conv", conv_sample(rng, sizes, 8, 8), limit))
    return all([*agree, forecaster_agrees()])
