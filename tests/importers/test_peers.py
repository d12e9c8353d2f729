"""Imports against the runtimes and exporters themselves. benchmarks/importing has the full runs."""

import numpy as np
import pytest

import minqat as mq
from tests.importers import test_onnx, test_tflite
from tests.support.foreign import normal, write_onnx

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
