"""Exporting to ONNX, and running the graph as its users would."""

import numpy as np
import pytest

import minqat as mq

onnx = pytest.importorskip("onnx")


def exported(model, folder, **options):
    mq.export.to_onnx(model, folder / "model.onnx", **options)
    graph = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    return graph


def _feed(graph, inputs):
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(spec.type.tensor_type.elem_type) for spec in graph.graph.input]
    given = zip(graph.graph.input, inputs, dtypes, strict=True)
    return {spec.name: np.asarray(x).astype(dtype) for spec, x, dtype in given}


def in_onnx_runtime(graph, inputs):
    """With its default options, but for the threads."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, _feed(graph, inputs))


def in_reference(graph, inputs):
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return ReferenceEvaluator(graph).run(None, _feed(graph, inputs))


def in_each_runtime(quick=False):
    """Gives a test `run`. Only the reference evaluator can be `quick`, and so in the default suite."""
    reference = pytest.param(in_reference, id="reference", marks=[] if quick else pytest.mark.slow)
    return pytest.mark.parametrize("run", [reference, pytest.param(in_onnx_runtime, id="ort", marks=pytest.mark.slow)])


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert np.abs(found - expected).mean() < 0.005 * np.abs(expected).mean()
