"""The real libraries, each behind the arguments of an op. None is imported until it is called.

Functions of `quantize`, `ste`, `requantize` and `nudged` take an array of values and scalar parameters, those of
`qparams` take one row, and those of `block` and `dot` take whole columns.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def code_type(qmin, qmax):
    return np.dtype(f"{'int' if qmin < 0 else 'uint'}{int(qmax - qmin).bit_length()}").type


def onnxruntime_node(kind, output_types, *inputs):
    import onnx
    import onnxruntime

    def value(name, dtype):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)

    feed = {f"in{index}": np.asarray(array) for index, array in enumerate(inputs)}
    outputs = [value(f"out{index}", dtype) for index, dtype in enumerate(output_types)]
    node = onnx.helper.make_node(kind, list(feed), [output.name for output in outputs])
    graph = onnx.helper.make_graph([node], kind, [value(name, array.dtype) for name, array in feed.items()], outputs)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def onnxruntime_quantize(x, scale, zero_point, qmin, qmax):
    dtype = code_type(qmin, qmax)
    return onnxruntime_node("QuantizeLinear", [dtype], x, scale, dtype(zero_point))[0]


def onnxruntime_qparams(low, high, qmin, qmax, symmetric):
    """The runtime has only affine uint8, so a symmetric grid goes to its quantization tools."""
    if symmetric:
        from onnxruntime.quantization.quant_utils import compute_scale_zp

        zero_point, scale = compute_scale_zp(*map(np.array, (low, high, qmin, qmax)), symmetric=True)
        return scale, zero_point
    types = [np.uint8, np.float32, np.uint8]
    return tuple(onnxruntime_node("DynamicQuantizeLinear", types, np.array([low, high]))[1:])


def onnxruntime_requantize(acc, input_scale, weight_scale, output_scale, zero_point, qmin, qmax):
    """A convolution of zeros, whose bias is the accumulator."""
    dtype = code_type(qmin, qmax)
    x, weight = np.zeros((1, 1, 1, 1), dtype), np.ones((len(acc), 1, 1, 1), np.int8)
    operands = x, input_scale, dtype(0), weight, weight_scale, np.int8(0), output_scale, dtype(zero_point), acc
    return onnxruntime_node("QLinearConv", [dtype], *operands)[0].ravel()


def onnxruntime_dot(a, b):
    return onnxruntime_node("MatMulInteger", [np.int32], a, b.T.copy())[0].diagonal()


def onnxruntime_dot_of_unsigned_weights(a, b):
    unsigned = (b.T.astype(int) + 128).astype(np.uint8, order="C")
    return onnxruntime_node("MatMulInteger", [np.int32], a, unsigned, np.uint8(0), np.uint8(128))[0].diagonal()


def torch_fake_quantize(x, scale, zero_point, qmin, qmax):
    import torch

    y = torch.fake_quantize_per_tensor_affine(torch.tensor(x), float(scale), int(zero_point), int(qmin), int(qmax))
    return np.rint(y.numpy().astype(float) / float(scale)) + zero_point


def torch_fake_quantize_gradient(x, scale, zero_point, qmin, qmax):
    import torch

    x = torch.tensor(x, requires_grad=True)
    torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero_point), int(qmin), int(qmax)).sum().backward()
    return x.grad.numpy()


def torch_per_tensor(x, scale, zero_point, qmin, qmax):
    import torch

    dtype = torch.qint8 if qmin < 0 else torch.quint8
    return torch.quantize_per_tensor(torch.tensor(x), float(scale), int(zero_point), dtype).int_repr().numpy()


def torch_per_channel(x, scale, zero_point, qmin, qmax):
    import torch

    dtype = torch.qint8 if qmin < 0 else torch.quint8
    grid = torch.tensor([float(scale)]), torch.tensor([int(zero_point)])
    return torch.quantize_per_channel(torch.tensor(x)[None], *grid, 0, dtype).int_repr()[0].numpy()


def torch_observer(low, high, qmin, qmax, symmetric):
    import torch

    ends = {} if (qmin, qmax) == (0, 255) else {"quant_min": int(qmin), "quant_max": int(qmax)}
    dtype = torch.qint32 if qmax > 255 else torch.qint8 if qmin < 0 else torch.quint8
    scheme = torch.per_tensor_symmetric if symmetric else torch.per_tensor_affine
    observer = torch.ao.quantization.MinMaxObserver(dtype, scheme, **ends)
    observer(torch.tensor([low, high]))
    return tuple(value.item() for value in observer.calculate_qparams())


def gguf_block(format, x):
    import gguf

    kind = gguf.GGMLQuantizationType[format.upper()]
    packed = gguf.quantize(x, kind)
    return packed, gguf.dequantize(packed, kind)


def tensorflow_nudged(x, low, high, bits):
    import tensorflow as tf

    return tf.quantization.fake_quant_with_min_max_vars(x, low, high, int(bits)).numpy()


def grid_ends(scale, zero_point, qmin, qmax):
    return tuple(np.float32(code - zero_point) * scale for code in (qmin, qmax))


def tensorflow_gradient(x, scale, zero_point, qmin, qmax):
    """TensorFlow takes the ends of a grid, from which it derives its own scale."""
    import tensorflow as tf

    x, bits = tf.constant(x), int(qmax - qmin).bit_length()
    is_narrow = bool(qmax - qmin < 2**bits - 1)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.quantization.fake_quant_with_min_max_vars(x, *grid_ends(scale, zero_point, qmin, qmax), bits, is_narrow)
    return tape.gradient(y, x).numpy()


def litert_node(kernels, kind, options, *operands):
    """Runs a model of one op. An operand is (array, scale, zero point): the input, any constants, then the output."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    last, buffers, tensors = len(operands) - 1, [schema.BufferT()], []
    for index, (array, scale, zero_point) in enumerate(operands):
        tensor = schema.TensorT(shape=list(array.shape), type=getattr(schema.TensorType, array.dtype.name.upper()))
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT(scale=[float(scale)], zeroPoint=[int(zero_point)])
        if 0 < index < last:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        tensors.append(tensor)
    node = schema.OperatorT(inputs=list(range(last)), outputs=[last])
    if options:
        name, fields = options
        node.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        node.builtinOptions = getattr(schema, f"{name}T")(**fields)
    code = getattr(schema.BuiltinOperator, kind)
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)],
        subgraphs=[schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[last], operators=[node])],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = Interpreter(
        model_content=bytes(builder.Output()), experimental_op_resolver_type=OpResolverType[kernels]
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, operands[0][0])
    interpreter.invoke()
    return interpreter.get_tensor(last).ravel()


def litert_reference_quantize(x, scale, zero_point, qmin, qmax):
    output = np.zeros(len(x), code_type(qmin, qmax)), scale, zero_point
    return litert_node("BUILTIN_REF", "QUANTIZE", None, (x, None, None), output)


def litert_requantize(kernels, kind, acc, input_scale, weight_scale, output_scale, zero_point, qmin, qmax):
    """An int8 layer on zeros, whose bias is the accumulator."""
    options, pixel = {
        "CONV_2D": (("Conv2DOptions", {"strideW": 1, "strideH": 1}), (1, 1)),
        "FULLY_CONNECTED": (("FullyConnectedOptions", {}), ()),
    }[kind]
    x = np.zeros((1, *pixel, 1), np.int8), input_scale, 0
    weight = np.ones((len(acc), *pixel, 1), np.int8), weight_scale, 0
    output = np.zeros((1, *pixel, len(acc)), np.int8), output_scale, zero_point
    return litert_node(kernels, kind, options, x, weight, (acc, input_scale * weight_scale, 0), output)


litert_reference_conv = functools.partial(litert_requantize, "BUILTIN_REF", "CONV_2D")
litert_reference_fc = functools.partial(litert_requantize, "BUILTIN_REF", "FULLY_CONNECTED")
# The default delegate, XNNPACK, would take the op from LiteRT's own kernels.
litert_optimized_fc = functools.partial(litert_requantize, "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "FULLY_CONNECTED")

TFLITE_MICRO_CALLER = """
#include "tensorflow/lite/kernels/internal/common.h"
#include "tensorflow/lite/kernels/internal/quantization_util.h"

extern "C" int32_t scaled(int32_t acc, double multiplier) {
  int32_t mantissa;
  int shift;
  tflite::QuantizeMultiplier(multiplier, &mantissa, &shift);
  return tflite::MultiplyByQuantizedMultiplier(acc, mantissa, shift);
}
"""


def tflite_micro_checkout():
    if "TFLITE_MICRO" not in os.environ:
        raise ImportError("Set TFLITE_MICRO to a checkout of tensorflow/tflite-micro, and install gemmlowp's headers.")
    return Path(os.environ["TFLITE_MICRO"])


@functools.cache
def tflite_micro_single_rounding_library():
    """Single rounding is an option of the build, so the two source files that have it are compiled here."""
    checkout = tflite_micro_checkout()
    sources = [checkout / "tensorflow/lite/kernels/internal" / name for name in ("common.cc", "quantization_util.cc")]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DTFLITE_SINGLE_ROUNDING=1", "-DTF_LITE_DISABLE_X86_NEON"]
    flags += ["-DTF_LITE_STATIC_MEMORY", f"-I{checkout}", "-I/usr/include/gemmlowp"]
    with tempfile.TemporaryDirectory() as folder:
        caller, library = Path(folder, "caller.cc"), Path(folder, "caller.so")
        caller.write_text(TFLITE_MICRO_CALLER)
        subprocess.run(["c++", *flags, caller, *sources, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def tflite_micro_single_rounding(acc, input_scale, weight_scale, output_scale, zero_point, qmin, qmax):
    """The library rounds. The quotient of the scales, the zero point and the clamp are its caller's part."""
    multiplier = ctypes.c_double(float(input_scale) * float(weight_scale) / float(output_scale))
    scaled = [tflite_micro_single_rounding_library().scaled(value, multiplier) for value in acc.tolist()]
    return np.clip(np.array(scaled) + zero_point, qmin, qmax)
