"""Imports against the runtimes and exporters themselves. benchmarks/importing has the full runs."""

import numpy as np
import pytest

import minqat as mq
from tests.importers import test_onnx, test_tflite
from tests.support.foreign import TFLiteWriter, converted, normal, write_onnx

pytestmark = pytest.mark.slow


@pytest.fixture
def comparing():
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("benchmarks.importing.comparing")


def test_no_node_case_is_wrong():
    from benchmarks.importing.node_cases import verdicts

    found = {case.name: verdict for case, verdict, _ in verdicts()}
    assert not [name for name, verdict in found.items() if verdict == "wrong"]
    assert sum(verdict == "passed" for verdict in found.values()) > len(found) / 2


@pytest.mark.parametrize("write", test_tflite.FILES)
def test_tflite_files_agree_with_litert(write, comparing, tmp_path):
    pytest.importorskip("ai_edge_litert")
    model = mq.import_model(path := write(tmp_path)[0])
    x = normal(3, *model.input_shapes[0])
    assert comparing.largest_error(model(x), comparing.litert(path, [x])) < 1e-6


X = "the input, which is (1, 4, 6, 4)"
STRIDES = {"StrideH": 2, "StrideW": 3}
# An op, its inputs, its options and their settings. Only the first of several outputs is compared.
SINGLE_OPS = [
    *(
        (op, [X, [7, 9]], options, settings)
        for op, options in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for settings in ({}, {"AlignCorners": True}, {"HalfPixelCenters": True})
    ),
    ("TRANSPOSE_CONV", [[1, 8, 17, 2], normal(2, 3, 2, 4), X], "TransposeConv", STRIDES),
    ("TRANSPOSE_CONV", [[1, 10, 19, 2], normal(2, 3, 4, 4), X], "TransposeConv", {"Padding": 1, **STRIDES}),
    ("AVERAGE_POOL_2D", [X], "Pool2D", {"FilterHeight": 3, "FilterWidth": 4, **STRIDES}),
    ("DEPTH_TO_SPACE", [X], "DepthToSpace", {"BlockSize": 2}),
    ("SPACE_TO_DEPTH", [X], "SpaceToDepth", {"BlockSize": 2}),
    ("BATCH_MATMUL", [X, normal(4, 3, 6)], "BatchMatMul", {"AdjX": True, "AdjY": True}),
    ("FULLY_CONNECTED", [X, normal(3, 96), normal(3)], "FullyConnected", {"FusedActivationFunction": 2}),
    ("SOFTMAX", [X], "Softmax", {"Beta": 0.5}),
    ("LOG_SOFTMAX", [X], None, {}),
    ("L2_NORMALIZATION", [X], "L2Norm", {}),
    (
        "LOCAL_RESPONSE_NORMALIZATION",
        [X],
        "LocalResponseNormalization",
        {"Radius": 1, "Bias": 2, "Alpha": 1, "Beta": 0.6},
    ),
    ("GELU", [X], "Gelu", {"Approximate": True}),
    ("CUMSUM", [X, 2], "Cumsum", {"Exclusive": True, "Reverse": True}),
    ("REDUCE_MIN", [X, [-1, 1]], "Reducer", {"KeepDims": True}),
    ("PADV2", [X, [[0, 0], [1, 2], [0, 1], [0, 0]], np.array(1.5, np.float32)], None, {}),
    ("SLICE", [X, [0, 1, 2, 0], [1, -1, 3, 2]], None, {}),
    ("STRIDED_SLICE", [X, [0, 3, 0], [0, 0, 0], [1, -2, 1]], "StridedSlice", {"EllipsisMask": 1, "NewAxisMask": 4}),
    ("SPLIT_V", [X, [-1, 2], 2], "SplitV", {"NumSplits": 2}),
    ("UNPACK", [X], "Unpack", {"Num": 4, "Axis": -1}),
    ("TILE", [X, [1, 2, 1, 3]], None, {}),
    ("SELECT_V2", [normal(6, 1) > 0, X, normal(4)], None, {}),
    ("DYNAMIC_UPDATE_SLICE", [X, normal(1, 2, 3, 4), [0, 1, 5, 0]], None, {}),
]


@pytest.mark.parametrize(("op", "given", "options", "settings"), SINGLE_OPS)
def test_single_tflite_ops_agree_with_litert(op, given, options, settings, comparing, tmp_path):
    pytest.importorskip("ai_edge_litert")
    net, x = TFLiteWriter(), normal(3, 4, 6, 4)
    port = net.tensor((1, 4, 6, 4))
    outputs = [net.tensor(()) for _ in range(settings.get("Num") or settings.get("NumSplits") or 1)]
    net.op(op, [port if each is X else net.constant(each) for each in given], outputs, options, **settings)
    path = net.end_graph([port], outputs[:1]).write(tmp_path)
    kernels = "AUTO" if op == "LOCAL_RESPONSE_NORMALIZATION" else "BUILTIN_REF"  # the two differ on its window
    model, wanted = mq.import_model(path), comparing.litert(path, [x], kernels)
    assert comparing.largest_error(model(x), wanted) < 1e-6
    assert comparing.mean_error(converted(model, x)(x), wanted) < 0.03


def test_unsigned_codes_with_a_zero_point_in_the_weights(comparing, tmp_path):
    """As TensorFlow 1 wrote them."""
    pytest.importorskip("ai_edge_litert")
    net, x = TFLiteWriter(), normal(50, 4, 6, 4)
    port, y = net.tensor((1, 4, 6, 4), "uint8", 0.03, 128), net.tensor((1, 2, 2, 3), "uint8", 0.04, 100)
    weight = net.constant(np.uint8(normal(3, 2, 2, 4) * 25 + 150), scale=0.01, zero_point=150)
    net.op("CONV_2D", [port, weight, net.constant([70, -900, 5], scale=0.0003)], y, "Conv2D", **STRIDES)
    path = net.end_graph([port], [y]).write(tmp_path)
    apart = abs(mq.convert(mq.prepare(mq.import_model(path), x))(x) - comparing.litert(path, [x])[0]) / 0.04
    assert apart.max() < 1.01
    assert apart.mean() < 0.02


@pytest.mark.parametrize("form", ["script", "dynamo"])
@pytest.mark.parametrize("name", ["BatchNorm2d", "GroupNorm", "LSTM stacked", "MultiheadAttention padded"])
def test_pytorch_layers(name, form, comparing, tmp_path):
    pytest.importorskip("onnxscript")
    layers = pytest.importorskip("benchmarks.importing.torch_layers")
    model, inputs = next(case[1:] for case in layers.with_samples() if case[0] == name)
    layers.export(model, inputs, tmp_path / "model.onnx", form)
    errors = comparing.errors(tmp_path / "model.onnx", inputs)
    assert errors.imported < 2e-6
    assert errors.integer < 0.03


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_what_onnx_runtime_quantized(form, comparing, tmp_path):
    from onnxruntime import quantization

    text = f"""({test_onnx.IMAGES}) => (float[N, 3] y) {{
        a = Conv<pads=[1, 1, 1, 1]>(x, w, b)
        r = Relu(a)
        s = Add(r, x)
        m = MaxPool<kernel_shape=[2, 2]>(s)
        p = GlobalAveragePool(m)
        f = Flatten(p)
        y = Gemm<transB=1>(f, dense, bias)
    }}"""
    source, x = write_onnx(tmp_path, text, w=(4, 4, 3, 3), b=(4,), dense=(3, 4), bias=(3,)), normal(64, 4, 6, 5)

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    path = tmp_path / "quantized.onnx"
    options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, path, Reader(), quantization.QuantFormat[form], **options)
    ours = mq.convert(mq.prepare(mq.import_model(path), x))(x)
    assert np.isclose(ours, comparing.onnx_runtime(path, [x])[0]).mean() > 0.95
