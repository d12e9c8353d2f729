"""TFLite files against the same arithmetic in NumPy. The slow tests hold them to LiteRT."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import minqat as mq
from minqat.importers import read_model
from tests.support.foreign import TFLiteWriter, converted, normal, relative_error

SAME, VALID, RELU, RELU6, TANH = 0, 1, 1, 3, 4


def convolutions(folder):
    net, first, second = TFLiteWriter(), normal(4, 3, 3, 2), normal(1, 1, 1, 8)
    x = net.tensor((1, 6, 6, 2))
    inputs = [x, net.constant(first), net.constant(normal(4))]
    y = net.op(
        "CONV_2D", inputs, net.tensor((1, 3, 3, 4)), "Conv2D", StrideH=2, StrideW=2, FusedActivationFunction=RELU6
    )
    inputs, settings = [y, net.constant(second), net.constant(normal(8))], {"StrideH": 1, "StrideW": 1}
    y = net.op("DEPTHWISE_CONV_2D", inputs, net.tensor((1, 3, 3, 8)), "DepthwiseConv2D", DepthMultiplier=2, **settings)
    y = net.op("MEAN", [y, net.constant([1, 2])], net.tensor((1, 8)), "Reducer")

    def function(x):
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)]), (3, 3), (1, 2))[:, ::2, ::2]
        y = np.clip(np.einsum("nhwcij,oijc->nhwo", windows, first) + normal(4), 0, 6)
        return (y.repeat(2, 3) * second + normal(8)).mean((1, 2))

    return net.end_graph([x], [y]).write(folder), function


def slices(folder):
    net = TFLiteWriter()
    x = net.tensor((1, 4, 6))
    inputs = [x, *map(net.constant, ([0, -1, 1], [0, 0, 0], [1, 1, 2]))]
    y = net.op("STRIDED_SLICE", inputs, net.tensor((1, 3)), "StridedSlice", BeginMask=1, EndMask=5, ShrinkAxisMask=2)
    y = net.op("MIRROR_PAD", [y, net.constant([[0, 0], [2, 1]])], net.tensor((1, 6)), "MirrorPad", Mode=1)
    y = net.op("PACK", [y, y], net.tensor((1, 6, 2)), "Pack", ValuesCount=2, Axis=2)
    path = net.end_graph([x], [y]).write(folder)
    return path, lambda x: np.pad(x[:, -1, 1::2], [(0, 0), (2, 1)], "symmetric")[..., None].repeat(2, 2)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(folder):
    net, (weights, recurrent, biases) = TFLiteWriter(), (normal(4, 3, 2), normal(4, 3, 3), normal(4, 3))
    x, states = net.tensor((1, 5, 2)), [net.tensor((1, 3), IsVariable=True) for _ in range(2)]
    inputs = [x, *map(net.constant, (*weights, *recurrent)), -1, -1, -1, *map(net.constant, biases), -1, -1, *states]
    y = net.tensor((1, 5, 3))
    net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, "UnidirectionalSequenceLSTM", FusedActivationFunction=TANH)

    def function(x):
        hiddens, cell = [np.zeros((len(x), 3))], 0
        for step in x.swapaxes(0, 1):
            entry, forget, candidate, exit = (
                step @ w.T + hiddens[-1] @ r.T + b for w, r, b in zip(weights, recurrent, biases)
            )
            cell = sigmoid(forget) * cell + sigmoid(entry) * np.tanh(candidate)
            hiddens.append(sigmoid(exit) * np.tanh(cell))
        return np.stack(hiddens[1:], 1)

    return net.end_graph([x], [y]).write(folder), function


def loop(folder):
    net = TFLiteWriter()
    x, results = net.tensor((1, 3)), [net.tensor((), "int32"), net.tensor((1, 3))]
    net.op("WHILE", [net.constant(0), x], results, "While", CondSubgraphIndex=1, BodySubgraphIndex=2)
    net.end_graph([x], results[1:])
    carried = [net.tensor((), "int32"), net.tensor((1, 3))]
    net.end_graph(carried, [net.op("LESS", [carried[0], net.constant(2)], net.tensor((), "bool"))])
    count, x = net.tensor((), "int32"), net.tensor((1, 3))
    later = net.op("ADD", [count, net.constant(1)], net.tensor((), "int32"), "Add")
    y = net.op("FULLY_CONNECTED", [x, net.constant(normal(3, 3)), -1], net.tensor((1, 3)), "FullyConnected")
    return net.end_graph([count, x], [later, y]).write(folder), lambda x: x @ normal(3, 3).T @ normal(3, 3).T


FILES = convolutions, slices, lstm, loop


@pytest.mark.parametrize("write", FILES)
def test_a_file_agrees_in_float_and_in_integers(write, tmp_path):
    path, function = write(tmp_path)
    model = mq.import_model(path).to("numpy")
    x = normal(7, *model.input_shapes[0])
    assert relative_error(model(x), function(x)) < 1e-6
    assert relative_error(converted(model, x)(x), function(x)) < 0.03


def test_ids_that_come_as_real_numbers_are_categories(tmp_path):
    net, ids = TFLiteWriter(), np.float32([[0, 6, 2], [5, 5, 1]])
    x = net.tensor((1, 3))
    whole = net.op("CAST", [x], net.tensor((1, 3), "int32"))
    y = net.op("GATHER", [net.constant(normal(7, 4)), whole], net.tensor((1, 3, 4)), "Gather")
    model = mq.import_model(net.end_graph([x], [y]).write(tmp_path))
    assert model.input_dtypes == ("int64",)
    assert (model(ids).numpy() == normal(7, 4)[ids.astype(int)]).all()


def test_an_int8_file_keeps_its_codes_and_needs_no_calibration(tmp_path):
    net, codes, bias = TFLiteWriter(), np.int8(normal(3, 5) * 30), np.int32([100, -2000, 7])
    step, scales, out = np.float32(0.03), np.float32([0.011, 0.023, 0.007]), np.float32(0.0171)
    x, y = net.tensor((1, 5), "int8", step, 5), net.tensor((1, 3), "int8", out, -128)
    inputs = [x, net.constant(codes, scale=scales), net.constant(bias, scale=scales * step)]
    net.op("FULLY_CONNECTED", inputs, y, "FullyConnected", FusedActivationFunction=RELU)
    path, samples = net.end_graph([x], [y]).write(tmp_path), normal(50, 5)

    source = read_model(path)
    assert (source.constants["net/t2"] == codes).all()
    assert (source.quantization["net/t2"].scale == scales).all()
    model = mq.import_model(path).to("numpy")
    assert model.input_dtypes == ("float32",)
    sums = (np.clip(np.rint(samples / step) + 5, -128, 127) - 5) @ codes.T + bias
    wanted = np.clip(np.rint(sums * (np.float64(scales) * step / out)), 0, 255)
    assert (np.rint(mq.convert(mq.prepare(model, samples))(samples) / out) == wanted).all()
