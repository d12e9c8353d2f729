"""Run the samples of an op's record on a back end, and compare with its reference."""

import numpy as np

from minqat.core.device import NUMPY
from minqat.core.op import OPS, Spec
from minqat.runtime.backend import Call
from tests.support.samples.common import SAMPLES

# The engine carries these out itself, so no device has a kernel for them.
ENGINE_OPS = {"move", "all_reduce", "reshape"}
KERNEL_OPS = sorted(set(OPS) - ENGINE_OPS)
GPU_OPS = [name for name in KERNEL_OPS if not OPS[name].host_only]
GUARD = 256  # bytes on each side of an output, which a kernel must leave alone


def samples(name, seed=0):
    return list(SAMPLES[name](np.random.default_rng(seed)))


def run(backend, op, sample):
    """The op's outputs. They start as garbage, between guard bytes that must survive."""

    def upload(array):
        buffer = backend.empty(Spec(array.shape, array.dtype))
        backend.write(buffer, array)
        return buffer

    arrays = [None if array is None else np.asarray(array) for array in sample.inputs]
    specs = op.infer(*[None if a is None else Spec(a.shape, a.dtype) for a in arrays], **sample.attrs)
    specs = [specs] if isinstance(specs, Spec) else specs
    inputs = [None if array is None else upload(array) for array in arrays]
    blocks = [upload(np.full(spec.nbytes + 2 * GUARD, 0x7F, np.uint8)) for spec in specs]
    outputs = [inputs[i] for i in op.updates] or [backend.view(b, s, GUARD) for b, s in zip(blocks, specs)]
    backend.bind([Call(op, inputs, outputs, sample.attrs)])()
    for block in map(backend.read, blocks):
        assert (block[:GUARD] == 0x7F).all() and (block[-GUARD:] == 0x7F).all(), "wrote out of bounds"
    results = [backend.read(output) for output in outputs]

    if op.overwrites and Spec(arrays[0].shape, arrays[0].dtype) == specs[0]:
        backend.bind([Call(op, inputs, [inputs[0], *outputs[1:]], sample.attrs)])()
        for again, result in zip([inputs[0], *outputs[1:]], results):
            np.testing.assert_array_equal(backend.read(again), result, "differs when run in place")
    return results


def assert_matches_reference(backend, name, cases=None):
    op, cases = OPS[name], cases or samples(name)
    assert cases, "an op needs samples"
    for number, sample in enumerate(cases):
        for got, expected in zip(run(backend, op, sample), run(NUMPY.memory, op, sample), strict=True):
            if op.exact:
                np.testing.assert_array_equal(got, expected, f"sample {number}")
            else:
                largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(got, expected, 1e-5, 2e-6 * largest, err_msg=f"sample {number}")
