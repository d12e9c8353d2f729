"""An imported model beside the runtime that its file was written for."""

import logging
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import minqat as mq


def as_list(results):
    return [np.asarray(each) for each in (results if isinstance(results, tuple | list) else [results])]


def onnx_runtime(path, inputs):
    """In batches of the file's own size, with no graph optimization, which would fuse QDQ nodes."""
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(str(path), options)
    size = next((port.shape[0] for port in session.get_inputs() if isinstance(port.shape[0], int)), len(inputs[0]))
    runs = [
        session.run(None, {port.name: x[start : start + size] for port, x in zip(session.get_inputs(), inputs)})
        for start in range(0, len(inputs[0]), size)
    ]
    return [np.concatenate(each) for each in zip(*runs)]


def litert(path, inputs, kernels="BUILTIN_REF"):
    """A sample at a time, from and to real values. "AUTO" is XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels], num_threads=1)
    interpreter.allocate_tensors()
    runs = []
    for sample in zip(*inputs):
        interpreter.reset_all_variables()
        for port, x in zip(interpreter.get_input_details(), sample):
            scale, zero_point = port["quantization"]
            if scale:
                limits = np.iinfo(port["dtype"])
                x = np.clip(np.rint(x / np.float32(scale)) + zero_point, limits.min, limits.max)
            interpreter.set_tensor(port["index"], x[None].astype(port["dtype"]))
        interpreter.invoke()
        ports = [(port["index"], *port["quantization"]) for port in interpreter.get_output_details()]
        runs.append(
            [(np.float32(interpreter.get_tensor(at)) - zero) * np.float32(scale or 1) for at, scale, zero in ports]
        )
    return [np.concatenate(each) for each in zip(*runs)]


def peer(path, inputs):
    return (litert if str(path).endswith(".tflite") else onnx_runtime)(path, inputs)


def largest_error(ours, theirs):
    """As a share of the largest value."""
    assert [x.shape for x in as_list(ours)] == [x.shape for x in theirs]
    return max(float(abs(x - y).max() / abs(y).max()) for x, y in zip(as_list(ours), theirs))


def mean_error(ours, theirs):
    """The root of the mean square, as a share of the values' own."""
    return max(float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in zip(as_list(ours), theirs))


class Errors(NamedTuple):
    imported: float  # the largest, against the peer
    integer: float  # the mean, at w8a8 after `prepare`, `calibrate` and `convert`


def errors(path, inputs):
    model, wanted = mq.import_model(path), peer(path, inputs)
    imported = largest_error(model(*inputs), wanted)
    inputs = tuple(x.astype(dtype) for x, dtype in zip(inputs, model.input_dtypes))
    prepared = mq.prepare(model, inputs)
    if not prepared.is_calibrated:
        mq.calibrate(prepared, [inputs])
    return Errors(imported, mean_error(mq.convert(prepared)(*inputs), wanted))


def print_row(name, path, inputs):
    logging.disable(logging.WARNING)
    try:
        found = errors(path, inputs)
        print(f"| {name} | {found.imported:.1e} | {found.integer:.1%} |", flush=True)
    except Fail:
        print(f"| {name} | ONNX Runtime refuses it | |")
    except mq.MinqatError as error:
        print(f"| {name} | refused: {' '.join(str(error).split()):.400} | |", flush=True)
