"""Small ONNX and TFLite files, written without the frameworks that usually write them."""

import flatbuffers
import numpy as np
import onnx
import tflite
from onnx import numpy_helper
from onnx.parser import parse_model
from onnx.reference import ReferenceEvaluator

import minqat as mq


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def write_onnx(folder, text, opset=20, **constants):
    """`text` is a graph in ONNX's own syntax, from its inputs on. A tuple stands for random weights of that shape."""
    model = parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> model {text}')
    for seed, (name, given) in enumerate(constants.items()):
        values = normal(*given, seed=seed) / 2 if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(
            numpy_helper.from_array(values.astype(np.float32) if values.dtype == float else values, name)
        )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def reference(path, *inputs, output=0):
    evaluator = ReferenceEvaluator(str(path))
    return evaluator.run(None, dict(zip(evaluator.input_names, inputs)))[output]


def converted(model, *inputs):
    prepared = mq.prepare(model, inputs)
    if not prepared.is_calibrated:
        mq.calibrate(prepared, [inputs])
    return mq.convert(prepared)


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)


class TFLiteWriter:
    """Tensors are known by their numbers. Options go by the schema's names, as in `StrideH=2`."""

    def __init__(self):
        self._builder, self._codes = flatbuffers.Builder(), []
        self._buffers, self._graphs, self._tensors, self._operators = [self._table("Buffer")], [], [], []

    def _table(self, kind, **fields):
        builder, offsets = self._builder, {}
        for name, value in fields.items():
            if isinstance(value, list):  # of tables
                builder.StartVector(4, len(value), 4)
                for offset in reversed(value):
                    builder.PrependUOffsetTRelative(offset)
                offsets[name] = builder.EndVector()
            elif isinstance(value, str | np.ndarray):
                offsets[name] = (builder.CreateString if isinstance(value, str) else builder.CreateNumpyVector)(value)
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in (fields | offsets).items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return getattr(tflite, f"{kind}End")(builder)

    def tensor(self, shape, dtype="float32", scale=None, zero_point=0, axis=0, **fields):
        if scale is not None:
            scales = np.float32(scale).reshape(-1)
            zero_points = np.full(scales.size, zero_point, np.int64)
            fields["Quantization"] = self._table(
                "QuantizationParameters", Scale=scales, ZeroPoint=zero_points, QuantizedDimension=axis
            )
        kind, name = getattr(tflite.TensorType, np.dtype(dtype).name.upper()), f"net/t{len(self._tensors)}"
        self._tensors.append(self._table("Tensor", Shape=np.array(shape, np.int32), Type=kind, Name=name, **fields))
        return len(self._tensors) - 1

    def constant(self, values, **grid):
        values = values if isinstance(values, np.ndarray) else np.array(values, np.int32)
        self._buffers.append(self._table("Buffer", Data=np.frombuffer(values.tobytes(), np.uint8)))
        return self.tensor(values.shape, values.dtype, Buffer=len(self._buffers) - 1, **grid)

    def op(self, name, inputs, outputs, options=None, **settings):
        code, fields = getattr(tflite.BuiltinOperator, name), {}
        self._codes.append(
            self._table("OperatorCode", BuiltinCode=code, DeprecatedBuiltinCode=min(code, 127), Version=1)
        )
        if options:
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, f"{options}Options")
            fields["BuiltinOptions"] = self._table(f"{options}Options", **settings)
        ports = {"Inputs": np.int32(inputs).reshape(-1), "Outputs": np.int32(outputs).reshape(-1)}
        self._operators.append(self._table("Operator", OpcodeIndex=len(self._codes) - 1, **ports, **fields))
        return outputs

    def end_graph(self, inputs, outputs):
        ports = {"Inputs": np.int32(inputs), "Outputs": np.int32(outputs)}
        self._graphs.append(self._table("SubGraph", Tensors=self._tensors, Operators=self._operators, **ports))
        self._tensors, self._operators = [], []
        return self

    def write(self, folder):
        model = self._table(
            "Model", Version=3, OperatorCodes=self._codes, Subgraphs=self._graphs, Buffers=self._buffers
        )
        self._builder.Finish(model, b"TFL3")
        (folder / "model.tflite").write_bytes(self._builder.Output())
        return folder / "model.tflite"
