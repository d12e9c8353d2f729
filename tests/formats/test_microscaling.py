"""MX and NVFP4: by value, against an exact reading of the specification, and against torchao and gguf."""

import math

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import minqat as mq
from minqat.formats.arrays import PIECE
from minqat.formats.packing import unpack
from minqat.ops.microscaling import MICRO_FORMATS
from tests.support.arrays import same_bits
from tests.support.microscaling import MX_FORMATS, edge_blocks, magnitudes

LARGEST = np.finfo(np.float32).max
TORCHAO_FORMATS = [name for name in MICRO_FORMATS if name != "mxint8"]


def block(*values):
    return np.float32([[*values, *[0] * (32 - len(values))]])


def stored_bytes(q, part):
    return q.parts[part].view(np.uint8).ravel().tolist()


def specified(row, format):
    """The exponent of a block's scale, and its values, by a search in float64."""
    grid, peak = magnitudes(format).astype(float), float(np.abs(row).max())
    exponent = max(-127, math.frexp(peak)[1] - math.frexp(grid[-1])[1]) if peak else -127
    distances = np.abs(np.abs(row.astype(float))[:, None] / 2.0**exponent - grid)
    nearest = [min(np.flatnonzero(each == each.min()), key=lambda code: code % 2) for each in distances]
    return exponent, np.copysign(grid[nearest] * 2.0**exponent, row)


def everywhere(x, format):
    """What is stored, once training on each device is seen to agree with it."""
    q = mq.quantize(x, format=format)
    for device in ("numpy", "cpu"):
        assert same_bits(mq.fake_quantize(mq.Tensor(x, device=device), format=format).numpy(), q.dequantize())
    return q


@pytest.mark.parametrize("format", MX_FORMATS)
def test_mx_follows_the_specification_at_every_magnitude(format):
    edges = edge_blocks(format) / np.float32(MICRO_FORMATS[format].largest_power)
    x = np.vstack([*(np.ldexp(edges, power) for power in (-149, -135, -127, -126, -120, 0, 127)), block(), -block()])
    x = np.vstack([x, block(LARGEST, -LARGEST), block(np.nextafter(np.float32(8), 0))])
    q, (exponents, values) = everywhere(x, format), zip(*[specified(row, format) for row in x])
    assert stored_bytes(q, "scale") == [exponent + 127 for exponent in exponents]
    assert same_bits(q.dequantize(), np.float32(values) + np.float32(0 if format == "mxint8" else -0.0))
    assert same_bits(q.codes.astype(np.float32) * q.scale, q.dequantize())
    assert (q.codes.min(), q.codes.max()) == (q.qmin, q.qmax)


def test_blocks_by_value():
    q = mq.quantize(block(15, -1, 1.5, 2.5, -0.1), format="mxfp4")  # 7.5 saturates, .75 and 1.25 are ties, -0 stays
    assert stored_bytes(q, "scale") == [128] and stored_bytes(q, "data")[:3] == [0x97, 0x22, 0x08]
    q = mq.quantize(block(15, -1, 1.5, 2.5, -0.1), format="mxfp4_ggml")
    assert stored_bytes(q, "data")[:6] == [128, 7, 9, 1, 2, 0] and q.codes[0, :3].tolist() == [6, -0.5, 0.5]
    q = mq.quantize(block(7.5, -0.125, 1, 0), format="mxfp6_e2m3")  # 011111, 100001, 001000, from the lowest bit up
    assert stored_bytes(q, "data")[:3] == [0b01011111, 0b10001000, 0] and q.data.shape == (1, 24)
    q = mq.quantize(block(-3.999, 1, 3 / 64), format="mxint8")
    assert stored_bytes(q, "scale") == [128] and q.data[0, :3].tolist() == [-127, 32, 2]


def test_nvfp4_by_value():
    x = np.zeros((4, 16), np.float32)
    x[:3, :3] = [[-1344, 280, 100], [3.1, 0.375, -0.1], [0.01, 0, 0]]
    q = everywhere(x, "nvfp4")
    assert q.parts["tensor_scale"] == 0.5 and q.parts["scale"].ravel().tolist() == [448, 1, 2**-6, 2**-6]
    assert q.codes[:3, :3].tolist() == [[-6, 1, 0.5], [6, 1, 0], [1.5, 0, 0]]
    assert q.dequantize()[:2, :3].tolist() == [[-1344, 224, 112], [3, 0.5, 0]]


@pytest.mark.parametrize("peak", [0, 1e-45, 1e-38, 1e-35, 1e-32, LARGEST])
def test_nvfp4_is_finite_at_the_ends_of_float32(peak):
    x = block(peak, -peak / 2)
    np.testing.assert_allclose(everywhere(x, "nvfp4").dequantize(), x, 0.07, 2.0**-128)


@pytest.mark.parametrize("format", [*MICRO_FORMATS, "mxfp4_ggml"])
def test_a_large_array_is_its_rows(format):
    rows = np.random.default_rng(0).standard_normal((7, 96), np.float32)
    small, large = (mq.quantize(np.tile(rows, (n, 1, 1)), format=format) for n in (1, PIECE // rows.size + 2))
    assert (large.data.view(np.uint8) == small.data.view(np.uint8)).all()
    assert (large.dequantize() == small.dequantize()).all()


@pytest.mark.parametrize("format", [*MICRO_FORMATS, "mxfp4_ggml"])
def test_bad_input_is_refused(format):
    for x, options, message in [
        (block(1, np.nan), {}, "holds NaN"),
        (block(-np.inf), {}, "infinite"),
        (np.full(32, 1e39), {}, "beyond float32"),
        (np.zeros((0, 32)), {}, "empty"),
        (np.ones((4, 8)), {}, f"do not divide into {format} blocks"),
        (block(1), {"axis": 0}, "takes no axis"),
        (block(1), {"group_size": 8}, "takes no axis or group size"),
        (block(1), {"scale": 1}, "takes no scale"),
    ]:
        with pytest.raises(mq.MinqatError, match=message):
            mq.quantize(x, format=format, **options)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_plan_follows_its_input_and_does_not_hide_nan(format):
    plan = mq.Plan(lambda x: mq.fake_quantize(x, format=format))
    for x in (edge_blocks(format), edge_blocks(format) * np.float32(0.013)):
        assert same_bits(plan(x), mq.quantize(x, format=format).dequantize())
    for bad in (np.nan, np.inf):
        x[0, 3] = bad
        assert np.isnan(plan(x)[0, :16]).all()


def test_a_scale_that_is_nan_is_damage(tmp_path):
    q = mq.quantize(block(1), format="mxfp4")
    q.parts["scale"].view(np.uint8).fill(255)
    q.save(tmp_path / "q")
    with pytest.raises(mq.MinqatError, match="damaged"):
        mq.QuantizedTensor.load(tmp_path / "q")


def assert_equals_gguf(x):
    gguf = pytest.importorskip("gguf")
    q, kind = mq.quantize(x, format="mxfp4_ggml"), gguf.GGMLQuantizationType.MXFP4
    with np.errstate(over="ignore"):
        assert same_bits(q.data, gguf.quantize(x.astype(np.float32), kind))
    assert same_bits(q.dequantize(), gguf.dequantize(q.data, kind))


def test_ggmls_mxfp4_is_the_gguf_packages_on_edge_values():
    scaled = [np.ldexp(edge_blocks("mxfp4"), power) for power in (-127, -126, -9, 0, 125)]
    under_a_power = [block(np.nextafter(np.float32(2.0**power), 0)) for power in (-100, -9, 0, 1, 9, 100)]
    assert_equals_gguf(np.vstack([*scaled, *under_a_power, block(), -block(), block(LARGEST, 1e38)]))


def test_ggmls_mxfp4_does_not_wrap_a_scale_below_its_range():
    assert mq.quantize(block(2.0**-127), format="mxfp4_ggml").dequantize()[0, 0] == 2.0**-127


def test_mxfp4_goes_into_ggmls_form_and_back_with_no_loss():
    values = mq.fake_quantize(np.random.default_rng(0).standard_t(2, (50, 64)).astype(np.float32), format="mxfp4")
    for format in ("mxfp4_ggml", "mxfp4"):
        np.testing.assert_array_equal(mq.fake_quantize(values, format=format), values)


def torchao_result(x, format):
    """Its elements, its scales, and its values."""
    torch, mx = pytest.importorskip("torch"), pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    if format == "nvfp4":
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        tensor = torch.from_numpy(x.astype(np.float32))
        result = NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=per_tensor_amax_to_scale(tensor.abs().max()))
    else:
        kinds = {"mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2, "mxfp4": torch.float4_e2m1fn_x2}
        result = mx.MXTensor.to_mx(torch.from_numpy(x.astype(np.float32)), kinds.get(format, format[2:]), 32)
    elements, scales = (part.view(torch.uint8).numpy() for part in (result.qdata, result.scale))
    return elements, scales, result.dequantize(torch.float32).numpy()


def assert_equals_torchao(x, format):
    q, (elements, scales, values) = mq.quantize(x, format=format), torchao_result(x, format)
    data = unpack(q.data.ravel(), 6, x.shape, signed=False) if q.bits == 6 else q.data  # it gives each a byte
    assert same_bits(data.view(np.uint8), elements) and same_bits(q.parts["scale"].view(np.uint8), scales)
    assert same_bits(q.dequantize(), values)


@pytest.mark.slow
@pytest.mark.parametrize("format", TORCHAO_FORMATS)
def test_the_bytes_are_torchaos_on_edge_values(format):
    edges, rng = edge_blocks(format) / np.float32(MICRO_FORMATS[format].largest_power), np.random.default_rng(0)
    for power in (-100, -9, 0, 60, 127):
        assert_equals_torchao(np.vstack([np.ldexp(edges, power), block(), -block()]), format)
    if format == "nvfp4":  # a tensor scale of 1 leaves the ties as they are, both of elements and of scales
        assert_equals_torchao(
            np.vstack([edge_blocks(format), edge_blocks("mxfp8_e4m3")[:, :1] * block(6), block(2688)]), format
        )
    wide = rng.standard_normal((999, 32)) * 2.0 ** rng.integers(-20, 9, (999, 1))
    assert_equals_torchao(wide.astype(ml_dtypes.bfloat16), format)


@pytest.mark.slow
def test_where_torchao_differs_as_the_docs_say():
    tiny = block(2.0**-125)
    assert mq.fake_quantize(tiny, format="mxfp4")[0, 0] == 2.0**-125 == 2 * torchao_result(tiny, "mxfp4")[2][0, 0]
    assert np.isnan(torchao_result(block(), "nvfp4")[2]).all()
    assert torchao_result(block(np.nan), "mxfp4")[1].tolist() == [[255]]
    assert torchao_result(block(np.inf), "mxfp4")[1].tolist() == [[253]]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"])
def test_the_bytes_are_the_peers_on_real_weights(model):
    hub = pytest.importorskip("huggingface_hub")
    try:
        tensors = load_file(hub.hf_hub_download(model, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    matrices = [x.reshape(len(x), -1)[:2048] for x in tensors.values() if x.ndim > 1 and x.dtype.kind == "f"]
    matrices = [x for x in matrices if x.shape[1] % 32 == 0]
    assert len(matrices) >= 20
    for index, x in enumerate(matrices):
        x = x.astype(ml_dtypes.bfloat16) if index % 2 else x  # whose short mantissas give many ties
        assert_equals_gguf(x)
        for format in TORCHAO_FORMATS:
            assert_equals_torchao(x, format)
