"""Dynamic quantization of models, and arithmetic on quantized tensors."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minqat as mq
from tests.support.arrays import all_codes, options, quick, recorded, same_bits
from tests.support.models import random_inputs, small_tft


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def network(seed=0):
    mq.manual_seed(seed)
    return mq.nn.Sequential(mq.nn.Linear(19, 40), mq.nn.ReLU(), mq.nn.Dropout(), mq.nn.Linear(40, 3))


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def centred(q):
    """As Python's integers, which cannot overflow."""
    shape = [-1 if axis == q.axis else 1 for axis in range(len(q.shape))]
    return q.codes.astype(object) - q.zero_point.reshape(shape).astype(object)


X = normal(53, 19)


@pytest.mark.parametrize("device", ["numpy", "cpu"])
@pytest.mark.parametrize("format", ["int8", "int2", "uint4", "uint16"])
@pytest.mark.parametrize("per_tensor", [False, True])
def test_a_layer_is_an_exact_product_of_codes(format, per_tensor, device):
    layer, x = mq.nn.Linear(19, 35), X * np.float32(10) ** (np.arange(53)[:, None] % 9 - 4).astype(np.float32)
    rows = mq.quantize(x, format="uint8", axis=0)
    weight = mq.quantize(layer.weight, format=format, axis=None if per_tensor else 0)
    sums = (centred(rows) @ centred(weight).T).astype(np.float32)
    dynamic = mq.quantize_dynamic(layer, x, format, per_tensor=per_tensor, device=device)
    assert same_bits(dynamic(x), sums * (rows.scale[:, None] * weight.scale) + layer.bias.numpy())
    assert dynamic.nbytes == weight.nbytes + 4 * 35


def test_a_model_needs_no_data_and_no_sample_depends_on_another():
    model = network()
    dynamic = mq.quantize_dynamic(model, np.zeros((1, 19)))
    assert model.training and list(dynamic.weights) == ["0.linear.weight", "3.linear.weight"]
    for size in (1, 1000):
        assert 0 < relative_error(dynamic(X * size), model.eval()(X * size).numpy()) < 0.02
    assert same_bits(dynamic(np.vstack([X[:1], 1e6 * X]))[:1], dynamic(X[:1]))
    assert same_bits(dynamic(np.ones((2, 19), int)), dynamic(np.ones((2, 19)).tolist()))


def test_no_float_weight_is_kept_and_the_source_stays_apart(monkeypatch):
    model, copies, prepare = network(), [], mq.prepare

    def watched(*arguments):
        prepared = prepare(*arguments)
        copies.extend(map(weakref.ref, prepared.parameters()))
        return prepared

    monkeypatch.setattr("minqat.quant.ptq.dynamic.prepare", watched)
    dynamic = mq.quantize_dynamic(model, X)
    before = dynamic(X)
    for parameter in model.parameters():
        parameter.assign(0)
    gc.collect()
    assert len(copies) == 4 and not any(copy() is not None for copy in copies) and same_bits(dynamic(X), before)


def test_kept_weights_stay_float():
    model = network().eval()
    assert list(mq.quantize_dynamic(model, X, keep="3").weights) == ["0.linear.weight"]
    assert same_bits(mq.quantize_dynamic(model, X, keep=["*"])(X), model(X).numpy())


def test_convolutions_take_their_batch_norms_with_them():
    nn, x = mq.nn, normal(6, 4, 6, 6)
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.BatchNorm(6), nn.ReLU(), nn.Conv2d(6, 2, 3), nn.Flatten()
    )
    model.to("numpy")(3 * x + 1)  # moves the running statistics
    dynamic = mq.quantize_dynamic(model, x, device="numpy")
    assert [weight.shape for weight in dynamic.weights.values()] == [(6, 18), (2, 54)]
    assert relative_error(dynamic(x), model.eval()(x).numpy()) < 0.02


def test_a_tft_has_no_float_product_with_a_weight_left():
    model = small_tft().to("numpy").eval()
    inputs, dynamic = random_inputs(model, 8), mq.quantize_dynamic(model, model.example())
    assert not {node.op.name for node in dynamic.graph.nodes} & {"linear", "grouped_linear", "lstm", "dropout"}
    assert relative_error(dynamic(*inputs), model(*inputs).numpy()) < 0.05
    with pytest.raises(mq.MinqatError, match="category index is out of range"):
        dynamic(*[x + 9 if x.dtype.kind == "i" else x for x in inputs])


def test_a_bad_category_is_not_hidden_by_a_relu():
    model = mq.nn.Sequential(mq.nn.Embedding(3, 4), mq.nn.ReLU(), mq.nn.Linear(4, 2))
    with pytest.raises(mq.MinqatError, match="category index is out of range"):
        mq.quantize_dynamic(model, np.array([0]))(np.array([1, 3]))


def test_an_lstm_with_no_first_state_and_a_layer_that_is_used_twice():
    class Model(mq.nn.Module):
        def __init__(self):
            self.lstm, self.head = mq.nn.LSTM(3, 8), mq.nn.Linear(8, 8)

        def forward(self, x):
            hiddens, (_, cell) = self.lstm(x)
            return self.head(self.head(hiddens)), cell, self.head.bias * 2

    model, x = Model().to("numpy"), normal(4, 9, 3)
    dynamic = mq.quantize_dynamic(model, x, device="numpy")
    assert len(dynamic.weights) == 3
    for got, expected in zip(dynamic(x), model(x), strict=True):
        assert relative_error(got, expected.numpy()) < 0.02


def test_a_state_is_saved_quantized_and_loaded_whole_or_not_at_all(tmp_path):
    saved, other = (mq.quantize_dynamic(network(seed), X, "int4") for seed in (1, 2))
    saved.save_state(path := tmp_path / "state")
    assert same_bits(mq.QuantizedTensor.load(path, "3.linear.weight").data, saved.weights["3.linear.weight"].data)
    assert not same_bits(other(X), saved(X))
    other.load_state(path)
    assert same_bits(other(X), saved(X))
    for settings, message in (
        ({"format": "int8"}, "int4.* but .*int8"),
        ({"format": "int4", "keep": "3"}, "but float32"),
    ):
        unlike = mq.quantize_dynamic(network(), X, **settings)
        before = unlike(X)
        with pytest.raises(mq.MinqatError, match=message):
            unlike.load_state(path)
        assert same_bits(unlike(X), before)


def test_bad_models_options_and_inputs_are_named():
    broken, dynamic = network(), mq.quantize_dynamic(network(), X)
    broken.parameters()[0].assign(np.nan)
    for mistake, message in [
        (lambda: mq.quantize_dynamic(network(), X, "q4_0"), "needs an integer format"),
        (lambda: mq.quantize_dynamic(network(), X, keep="4"), "matches no weight"),
        (lambda: mq.quantize_dynamic(network(), X, device=mq.Device("cuda")), "runs on cpu or numpy"),
        (lambda: mq.quantize_dynamic(mq.prepare(network(), X), X), "takes a float module"),
        (lambda: mq.quantize_dynamic(mq.nn.ReLU(), X), "nothing to quantize"),
        (lambda: mq.quantize_dynamic(broken, X), "0.linear.weight: The array holds NaN"),
        (lambda: dynamic(X[0]), r"shape \(batch, 19\)"),
        (lambda: dynamic(X, X), "takes 1 inputs"),
        (lambda: dynamic(X[:0]), "is empty"),
        (lambda: dynamic(X * np.inf), "Input 0: .* infinite"),
        (lambda: dynamic(X * np.float64(1e300)), "beyond float32"),
        (lambda: dynamic(X.astype(str)), "real numbers"),
    ]:
        with pytest.raises(mq.MinqatError, match=message):
            mistake()


@quick
@given(
    all_codes,
    all_codes,
    st.sampled_from(
        [((5, 7), (7, 3)), ((7,), (7, 3)), ((5, 7), (7,)), ((7,), (7,)), ((2, 1, 5, 7), (3, 7, 4)), ((7,), (2, 7, 3))]
    ),
    st.booleans(),
)
def test_matmul_sums_exactly_and_rounds_once(left, right, shapes, by_channel):
    a = mq.quantize(normal(*shapes[0]) + 1, **options(left), axis=-2 if by_channel and shapes[0][1:] else None)
    b = mq.quantize(normal(*shapes[1], seed=1), **options(right), axis=-1 if by_channel and shapes[1][1:] else None)
    c, exact = mq.quantized_matmul(a, b), a.dequantize().astype(np.float64) @ b.dequantize()
    assert (c.shape, c.qmin, c.qmax, c.scale.shape) == (np.shape(exact), a.qmin, a.qmax, ())
    assert (np.abs(c.dequantize() - exact) <= 0.5 * c.scale + 1e-5).all()


@pytest.mark.parametrize(("rows", "depth"), [(1, 2), (64, 33_001)], ids=["reference", "kernel"])
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("uint8", "int12"), ("uint16", "uint16")])
def test_matmul_neither_saturates_nor_wraps(left, right, rows, depth):
    a, b = mq.quantize(np.ones((rows, depth)), format=left), mq.quantize(np.ones((depth, 9)), format=right)
    a, b = (mq.quantize(q.codes, format=q.format, scale=1) for q in (a, b))
    total = a.qmax * b.qmax * depth  # [255, 255] · [127, 127] is 64770, where AVX2's byte product gives 32767
    np.testing.assert_allclose(mq.quantized_matmul(a, b).dequantize(), total, rtol=3e-7)


def test_matmul_reproduces_onnx_runtimes_requantization():
    rows = recorded("requantize.onnx")
    for index in np.flatnonzero(np.abs(rows["acc"] / 1024) < 32767):  # the quotient must fit a 16-bit code
        row = {name: column[index] for name, column in rows.items()}
        a = mq.quantize(np.array(divmod(row["acc"], 1024)) * row["input_scale"], 16, scale=row["input_scale"])
        b = mq.quantize(np.array([1024, 1]) * row["weight_scale"], 16, scale=row["weight_scale"])
        assert centred(a) @ centred(b) == row["acc"]
        format = f"{'u' * int(row['qmin'] >= 0)}int{int(row['qmax'] - row['qmin']).bit_length()}"
        assert mq.quantized_matmul(a, b, row["output_scale"], row["zero_point"], format=format).codes == row["out"]


def test_a_weight_by_output_is_transposed_for_matmul():
    x, weight = mq.quantize(X, format="uint8"), mq.quantize(normal(5, 19), format="uint3", axis=0)
    assert weight.T.axis == 1 and same_bits(weight.T.dequantize(), weight.dequantize().T.copy())
    assert relative_error(mq.quantized_matmul(x, weight.T).dequantize(), x.dequantize() @ weight.dequantize().T) < 0.02


@quick
@given(all_codes, all_codes, st.sampled_from([{}, {"axis": 0}, {"axis": 1}, {"group_size": 2}]))
def test_add_rounds_once_and_relu_not_at_all(left, right, sharing):
    a, b = mq.quantize(normal(3, 4), **options(left), **sharing), mq.quantize(5 * normal(4), **options(right))
    total = mq.quantized_add(a, b)
    assert (total.qmin, total.qmax) == (a.qmin, a.qmax)
    assert (np.abs(total.dequantize() - (a.dequantize() + b.dequantize())) <= 0.51 * total.scale).all()
    rectified = mq.quantized_relu(a)
    assert repr(rectified) == repr(a) and same_bits(rectified.dequantize(), np.maximum(a.dequantize(), 0))
    assert a.dequantize().min() < 0 or a.bits == 2


def test_add_saturates_on_a_given_grid():
    a = mq.quantize([-100, 1, 100], scale=1)
    assert mq.quantized_add(a, a, 1).codes.tolist() == [-127, 2, 127]
    assert mq.quantized_add(a, a, 0.5, 10, format="uint8").codes.tolist() == [0, 14, 255]


def test_bad_operands_are_named():
    square, by_row = mq.quantize(normal(4, 4)), mq.quantize(normal(4, 4), axis=0)
    grouped, half = mq.quantize(normal(4, 4), group_size=2), mq.quantize(normal(4, 4), format="f16")
    for mistake, message in [
        (lambda: mq.quantized_matmul(square, by_row), "right tensor's scales change along the axis that is summed"),
        (lambda: mq.quantized_matmul(by_row.T, square), "left tensor's scales"),
        (lambda: mq.quantized_matmul(grouped, square), "left tensor's scales"),
        (lambda: mq.quantized_matmul(square, mq.quantize(normal(3, 4))), "Cannot multiply"),
        (lambda: mq.quantized_matmul(square, mq.quantize(1.0)), "Cannot multiply"),
        (lambda: mq.quantized_matmul(square, square, format="f16"), "must be integers"),
        (lambda: mq.quantized_matmul(square, square, 0), "positive and finite"),
        (lambda: mq.quantized_matmul(*[mq.quantize([1e30])] * 2), "infinite"),
        (lambda: mq.quantized_add(square, mq.quantize(normal(3))), "do not broadcast"),
        (lambda: mq.quantized_add(square, normal(4, 4)), "not ndarray"),
        (lambda: mq.quantized_relu(half), "not f16"),
        (lambda: mq.quantized_relu(mq.quantize([], scale=1)), "empty"),
        (lambda: grouped.T, "cannot be transposed"),
        (lambda: half.T, "cannot be transposed"),
    ]:
        with pytest.raises(mq.MinqatError, match=message):
            mistake()


@pytest.mark.slow
def test_a_dynamic_layer_is_onnx_runtimes_on_each_row():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    layer = mq.nn.Linear(19, 35, bias=False)
    dynamic = mq.quantize_dynamic(layer, X, "uint8", per_tensor=True)
    (weight,) = dynamic.weights.values()
    text = """<ir_version: 9, opset_import: ["" : 19]>
    g (float[1, 19] x, uint8[19, 35] w, uint8 wz, float ws) => (float[1, 35] y) {
        q, s, z = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, z, wz)
        real = Cast<to = 1>(sums)
        factor = Mul(s, ws)
        y = Mul(real, factor)
    }"""
    session = runtime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    given = {"w": weight.T.codes, "wz": weight.zero_point.astype(np.uint8), "ws": weight.scale}
    assert same_bits(np.vstack([session.run(None, given | {"x": row[None]})[0] for row in X]), dynamic(X))
