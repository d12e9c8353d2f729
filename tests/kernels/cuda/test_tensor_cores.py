"""With `use_tensor_cores`, integer products and convolutions keep every bit, and no window is stored."""

import numpy as np
import pytest

import minqat as mq
from minqat.core.op import OPS, Spec
from minqat.formats.qparams import QParams
from minqat.integer.ops.conv import conv_constants
from minqat.kernels.cuda.intrinsics import load_quad, store_quad, thread, warp_product
from minqat.kernels.cuda.kernel import KERNELS, Ints, IntsOut, Kernel
from minqat.kernels.cuda.program import Program
from minqat.ops.windows import Window
from minqat.runtime.backend import Call
from tests.kernels.cuda.test_integer import assert_same_codes
from tests.kernels.cuda.test_kernels import check, integer_linear
from tests.support import layers
from tests.support.gpu.driver import KernelFault
from tests.support.models import calibrated, random_inputs, small_tft
from tests.support.samples.common import Sample
from tests.support.samples.conv import weight_shape
from tests.support.samples.integer.common import random_codes, random_grid
from tests.support.samples.integer.conv import conv_sample
from tests.support.samples.integer.dense import random_weight

pytestmark = pytest.mark.slow
INT8, UINT8 = QParams(0.02, -5, -128, 127), QParams(0.02, 200, 0, 255)
INT4, SHIFTED = QParams(0.3, 3, -8, 7), QParams(0.02, 300, 100, 355)  # the last is neither int8 nor uint8
SAME = Window((3, 3), (1, 1), (1, 1, 1, 1), (1, 1))
ALIGNED, RAGGED, DIRECT = ["int_tensor_cores"], ["int_tensor_cores_ragged"], ["int_conv_direct"]


def bound(gpu, name, sample, x=None):
    """The op's program, and its output. `x` is the input's buffer, if that matters."""
    spec = Spec(sample.inputs[0].shape, sample.inputs[0].dtype)
    x, y = x or gpu.empty(spec), gpu.empty(OPS[name].infer(spec, **sample.attrs))
    gpu.write(x, sample.inputs[0])
    return gpu.bind([Call(OPS[name], [x], [y], sample.attrs)]), y


def kernels_of(gpu, name, sample):
    return [job.kernel.name for job in bound(gpu, name, sample)[0]._jobs]


def convolution(rng, source, *sizes):
    """Its outputs have 16 bits, so that a sum which is off by one product shows."""
    images, _, _, window = sizes
    x, (codes, grid) = random_codes(rng, source, *images), random_weight(rng, 8, *weight_shape(*sizes))
    x[0, :3], x[-1, -3:], codes[..., 0, :], codes[..., -1, :] = source.qmin, source.qmax, 127, -128
    out, bias = random_grid(rng, 16, 30), rng.uniform(-1, 1, codes.shape[:-1])
    constants = conv_constants(source, codes, grid, bias, out, window.taps)
    return Sample(x, grids=[source], out=out, **window._asdict(), **constants)


@pytest.mark.parametrize("name", ["int_linear", "int_conv"])
def test_the_ops_samples(tensor_cores, name):
    check(tensor_cores, name)


@pytest.mark.parametrize(
    ("sizes", "kernels"),
    [
        ((301, 167, 70, (), INT8), RAGGED),
        ((128, 256, 128, (), UINT8), ALIGNED),
        ((131, 68, 65, (3,), UINT8), ALIGNED),
        ((9, 1, 17, (2,), INT4), RAGGED),
        ((9, 40, 17, (), SHIFTED), ["int_linear"]),
        ((2, 2**17, 2, (), INT8), ["int_linear_wide"]),
    ],
    ids=["ragged", "whole tiles", "groups", "one input", "shifted codes", "sums beyond int32"],
)
def test_products(tensor_cores, sizes, kernels):
    ((name, sample),) = integer_linear(np.random.default_rng(0), *sizes)
    assert kernels_of(tensor_cores, name, sample) == kernels
    check(tensor_cores, name, [sample])


def test_the_longest_sum_of_the_largest_products_is_exact(tensor_cores):
    """It is 16,384 short of 2**31. The bias takes it away again, so each unit of it shows."""
    terms = 2**17 - 1
    x, weight = np.full((1, terms), -128, np.int16), np.full((1, terms), -128, np.int8)
    rounding = {"bias": np.array([7 - terms * 2**14]), "multiplier": np.array([1]), "shift": np.array([0])}
    grid = QParams(1, 0, -128, 127)
    program, y = bound(tensor_cores, "int_linear", Sample(x, grids=[grid], out=grid, weight=weight, **rounding))
    program()
    assert [job.kernel.name for job in program._jobs] == RAGGED and tensor_cores.read(y).tolist() == [[7]]


CONVOLUTIONS = {
    "three channels": (RAGGED, UINT8, (3, 17, 15, 3), 1, 16, Window((7, 7), (2, 2), (3, 3, 3, 3), (1, 1))),
    "tiles that span samples": (ALIGNED, INT8, (5, 7, 9, 32), 1, 70, SAME),
    "taps that span steps": (ALIGNED, UINT8, (2, 9, 8, 20), 1, 9, Window((2, 3), (3, 2), (0, 3, 2, 1), (2, 1))),
    "windows of padding": (ALIGNED, INT4, (2, 4, 3, 72), 1, 33, Window((1, 1), (2, 1), (2, 0, 0, 2), (1, 1))),
    "groups": (ALIGNED, INT8, (2, 9, 9, 24), 3, 8, SAME),
    "ragged groups": (RAGGED, UINT8, (2, 9, 9, 14), 2, 67, SAME),
    "depthwise": (DIRECT, UINT8, (2, 9, 9, 40), 40, 1, SAME._replace(stride=(2, 2))),
    "shifted codes": (DIRECT, SHIFTED, (2, 5, 5, 8), 1, 9, SAME),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(tensor_cores, case):
    kernels, *sizes = CONVOLUTIONS[case]
    sample = convolution(np.random.default_rng(0), *sizes)
    assert kernels_of(tensor_cores, "int_conv", sample) == kernels
    check(tensor_cores, "int_conv", [sample])


def test_an_input_at_an_odd_address(tensor_cores):
    sample = convolution(np.random.default_rng(0), INT8, (2, 5, 5, 8), 1, 9, SAME)
    (codes,) = sample.inputs
    x = tensor_cores.view(tensor_cores.allocate(codes.nbytes + 2), Spec(codes.shape, codes.dtype), 2)
    program, y = bound(tensor_cores, "int_conv", sample, x)
    program()
    np.testing.assert_array_equal(tensor_cores.read(y), OPS["int_conv"].reference(codes, **sample.attrs))


def test_they_are_off_by_default(gpu):
    sample = conv_sample(np.random.default_rng(0), ((2, 5, 5, 8), 1, 9, SAME), 8, 8)
    assert kernels_of(gpu, "int_conv", sample) == ["int_gather_rows", "int_linear"]


def test_whole_models(tensor_cores):
    """Their independent products share launches."""
    forecaster = small_tft().to("numpy")
    assert_same_codes(mq.convert(calibrated(forecaster, batches=1)), random_inputs(forecaster, 3))
    for name in ("sequences", "gated images"):
        model, inputs = layers.converted(name)
        assert_same_codes(model, [x[:3] for x in inputs])


def _one_product(block: int, a: Ints, b: Ints, sums: IntsOut, lanes: int) -> None:
    lane = thread()
    if lane < lanes:
        columns = (b[lane],), (b[32 + lane],)
        store_quad(sums, 4 * lane, warp_product((load_quad(sums, 4 * lane),), ((a[lane],),), columns)[0])


def test_lanes_hold_the_fragments_that_cutlass_gives_them(gpu):
    """The emulator follows the PTX ISA. These are the strides of CUTLASS's SM75_8x8x16_S32S8S8S32_TN instead."""

    def fragments(matrix, values):
        lane, value = np.ogrid[:32, :values]
        return matrix.ravel("F")[lane % 4 * 8 * values + lane // 4 + 8 * value]

    def run(lanes):
        program = Program(gpu)
        arrays = [program.constant(each) for each in (a_words, b_words, np.hstack([fragments(m, 2) for m in c]))]
        program.add(kernel, 1, *arrays, lanes)
        program.link()()
        return gpu.read(arrays[2])

    rng, kernel = np.random.default_rng(0), Kernel(_one_product)
    del KERNELS[kernel.name]
    (a, *b), c = rng.integers(-128, 128, (3, 8, 16), np.int8), rng.integers(-9999, 9999, (2, 8, 8), np.int32)
    a_words, b_words = fragments(a, 4).view(np.int32), np.vstack([fragments(m, 4) for m in b]).view(np.int32)
    np.testing.assert_array_equal(run(32), np.hstack([fragments(a.astype(int) @ m.T + n, 2) for m, n in zip(b, c)]))
    if hasattr(gpu.driver, "counts"):  # a real GPU might hang
        with pytest.raises(KernelFault, match="part of a warp"):
            run(31)
