"""Graphs that some runtime, or some version of one, would refuse or get wrong if they were written the plain way."""

import numpy as np
import pytest
from hypothesis import given, settings

import minqat as mq
from minqat import nn
from minqat.integer.steps import Steps
from tests.support import layers
from tests.support.model_files import INPUTS_2, MODEL, MODEL_2
from tests.support.onnx_running import assert_close, exported, in_each_runtime, in_onnx_runtime, in_reference, onnx
from tests.support.random_models import calibrated_chain, calibrated_chains


def converted(net, x, **recipe):
    prepared = mq.prepare(net.to("numpy").eval(), x, mq.Recipe(**recipe))
    mq.calibrate(prepared, [x])
    return mq.convert(prepared)


def convolutions(**recipe):
    mq.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(120, 4))
    return converted(net, layers.IMAGES, **recipe)


def weights_read_directly(graph, op):
    """The codes and the zero points of each weight that a runtime may fuse with `op`."""
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    weights = {node.output[0]: node.input for node in graph.node if node.op_type == "DequantizeLinear"}
    read = [weights[node.input[1]] for node in graph.node if node.op_type == op and node.input[1] in weights]
    return [(stored[codes], stored[zero]) for codes, _, zero in read]


def test_the_ir_version_is_one_that_onnx_runtime_1_20_reads(tmp_path):
    model = mq.load(MODEL, "numpy")
    assert [exported(model, tmp_path, scaling=scaling).ir_version for scaling in (False, True)] == [10, 10]


@pytest.mark.parametrize(
    ("recipe", "convs", "products"),
    [({}, 2, 1), ({"weight_symmetric": False}, 0, 1), ({"weight_bits": 4}, 2, 0), ({"activation_bits": 16}, 2, 0)],
)
def test_weights_are_open_to_fusion_only_where_it_is_safe(recipe, convs, products, tmp_path):
    graph = exported(convolutions(**recipe), tmp_path).graph
    assert [len(weights_read_directly(graph, op)) for op in ("Conv", "MatMul")] == [convs, products]


@pytest.mark.parametrize("bits", [7, 8])
def test_no_pair_of_signed_products_can_leave_16_bits(bits, tmp_path):
    """That is how x86 adds them without VNNI."""
    graph = exported(convolutions(weight_bits=bits), tmp_path).graph
    weights = [codes for op in ("Conv", "MatMul") for codes, _ in weights_read_directly(graph, op)]
    assert len(weights) == 3
    assert all(codes.dtype == np.uint8 or 2 * 255 * np.abs(codes.astype(int)).max() < 2**15 for codes in weights)


def test_sites_with_several_scales_take_16_bits(tmp_path):
    graph = exported(mq.convert(calibrated_chain(["grouped"])[0]), tmp_path).graph
    stored = {each.name: each for each in graph.initializer}
    zeros = [stored[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert {each.data_type for each in zeros if each.dims} == {onnx.TensorProto.UINT16}


@in_each_runtime(quick=True)
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_asymmetric_convolutions(bits, run, tmp_path):
    model = convolutions(weight_bits=bits, weight_symmetric=False)
    assert_close(*run(exported(model, tmp_path), [layers.IMAGES]), model(layers.IMAGES))


@in_each_runtime(quick=True)
def test_the_model_of_version_2(run, tmp_path):
    model = mq.load(MODEL_2, "numpy")
    for found, expected in zip(
        run(exported(model, tmp_path), INPUTS_2), layers.results_of(model, INPUTS_2), strict=True
    ):
        assert_close(found, expected)


@in_each_runtime(quick=True)
def test_padding_between_transposes(run, tmp_path):
    net = nn.Sequential(lambda x: nn.pad(x.transpose(0, 2, 3, 1), (1, 2)).transpose(0, 3, 1, 2))
    model = converted(net, layers.IMAGES)
    assert_close(*run(exported(model, tmp_path), [layers.IMAGES]), model(layers.IMAGES))


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 32])
@pytest.mark.parametrize("io_bits", [8, 16])
@pytest.mark.parametrize("weight_bits", [2, 4, 7, 8, 16])
def test_onnx_runtimes_products_neither_round_their_input_nor_saturate(weight_bits, io_bits, outputs, tmp_path):
    """Large codes of one sign saturate if any do. That can show only on an x86 CPU without VNNI."""
    rng, linear = np.random.default_rng(0), nn.Linear(64, outputs)
    linear.weight.assign(rng.uniform(0.5, 1, linear.weight.shape))
    x = rng.uniform(0, 1, (64, 64)).astype(np.float32)
    model = converted(linear, x, weight_bits=weight_bits, io_bits=io_bits)
    graph, step = exported(model, tmp_path), model.network.layers[-1].grids[0].scale[0]
    for run in (in_onnx_runtime, in_reference):
        assert np.rint(np.abs(run(graph, [x])[0] - model(x)) / step).max() <= 1


def alone_in_reference(step, codes):
    """The codes that one layer's graph makes of the integer model's `codes`, so that no error builds up."""
    from minqat.export.onnx.builder import Builder, typed
    from minqat.export.onnx.layers import WRITERS

    g = Builder()
    for x in step.inputs:
        g.tensors[x] = g.constant(x.grid.dequantize(codes[x])) if x.codes_grid else g.constant(codes[x], np.int32)
    if result := WRITERS[step.layer.op](g, step):
        g.make(step.out, result)
    constants = g.prune([g[step.out]])
    graph = g.graph("layer", [], [typed(g[step.out])])
    graph.initializer.extend(constants)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    return step.out.grid.quantize(*in_reference(model, []))


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None)
@given(calibrated_chains)
def test_each_layer_of_random_models_is_within_a_step_in_the_reference(case):
    """An LSTM and attention are left out, because they round more than once."""
    model = mq.convert(case[0]).to("numpy")
    steps = Steps(model.network)
    values = [*steps.inputs, *(value for step in steps.steps for value in step.outputs)]
    codes = dict(zip(values, model.trace(*case[1]).values(), strict=True))
    for step in steps.steps:
        if step.layer.op not in ("lstm", "attention") and step.out.codes_grid:
            assert np.abs(alone_in_reference(step, codes).astype(int) - codes[step.out]).max() <= 1, step.layer.name
