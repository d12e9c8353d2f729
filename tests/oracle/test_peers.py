"""Fresh recordings: the installed libraries run the generated vectors, and must be identified."""

import functools

import pytest

import minqat as mq
from tests.oracle import peers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
BYTES = ["int8", "uint8"]


@pytest.fixture
def torch():
    pytest.importorskip("torch")


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")


def identified(function, op, **how):
    verdict = mq.oracle.check(function, op, seed=7, **how)
    assert verdict.matches, str(verdict)
    return verdict.matches


def test_onnxruntime_quantize(onnxruntime):
    grids = [*BYTES, "int16", "uint16"]
    assert identified(peers.onnxruntime_quantize, "quantize", per="tensor", grids=grids) == ["onnx"]


def test_onnxruntime_qparams(onnxruntime):
    assert identified(peers.onnxruntime_qparams, "qparams", per="row", grids=["uint8"]) == ["onnx"]


def test_onnxruntime_tools_symmetric_qparams(onnxruntime):
    columns = mq.oracle.vectors("qparams")
    rows = {name: column[columns["symmetric"] == 1] for name, column in columns.items()}
    inputs = (rows[name] for name in ("min", "max", "qmin", "qmax", "symmetric"))
    scales, zero_points = zip(*map(peers.onnxruntime_qparams, *inputs))
    assert mq.oracle.check(rows | {"out_scale": scales, "out_zero_point": zero_points}).matches == ["onnx"]


def test_onnxruntime_requantize(onnxruntime):
    assert identified(peers.onnxruntime_requantize, "requantize", per="tensor", grids=BYTES) == ["onnx"]


def test_onnxruntime_dot_may_saturate_but_is_exact_on_unsigned_weights(onnxruntime):
    verdict = mq.oracle.check(peers.onnxruntime_dot, "dot")
    assert verdict.explained and all("each pair of products saturates" in fault for fault in verdict.faults)
    mq.oracle.assert_matches(peers.onnxruntime_dot_of_unsigned_weights, "dot")


def test_torch_fake_quantize_and_its_gradient(torch):
    assert identified(peers.torch_fake_quantize, "quantize", per="tensor") == ["torch-fake-quantize"]
    assert identified(peers.torch_fake_quantize_gradient, "ste", per="tensor") == ["torch-fake-quantize"]


def test_torch_quantize(torch):
    assert identified(peers.torch_per_tensor, "quantize", per="tensor", grids=BYTES) == ["torch-per-tensor"]
    assert identified(peers.torch_per_channel, "quantize", per="tensor", grids=BYTES) == ["torch-per-channel"]


def test_torch_observer(torch):
    assert identified(peers.torch_observer, "qparams", per="row") == ["torch-observer"]


@pytest.mark.parametrize("dialect", mq.oracle.dialects("block"), ids=repr)
def test_gguf(dialect):
    pytest.importorskip("gguf")
    assert identified(functools.partial(peers.gguf_block, dialect.choices["format"]), "block") == [dialect.name]
