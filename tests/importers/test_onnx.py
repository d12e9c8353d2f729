"""ONNX graphs against ONNX's reference evaluator, in float and as integer models."""

import copy

import numpy as np
import onnx
import pytest

import minqat as mq
from minqat.core.rewrite import subgraph
from tests.support.foreign import converted, normal, reference, relative_error, write_onnx

IMAGES, TOKENS = "float[N, 4, 6, 5] x", "float[N, 5, 4] x"
# The inputs, the nodes that make y, and the constants.
GRAPHS = {
    "residual block": (
        IMAGES,
        """a = Conv<pads=[1, 1, 1, 1], group=2>(x, w, b)
        n = BatchNormalization(a, gain, b, b, variance)
        s = Add(n, x)
        r = PRelu(s, slope)
        p = AveragePool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(r)
        f = Flatten(p)
        y = Gemm<transB=1>(f, dense)""",
        {"w": (4, 2, 3, 3), "b": (4,), "gain": (4,), "variance": [1, 2, 3, 0.5], "slope": (4, 1, 1), "dense": (3, 36)},
    ),
    "transposed convolution": (
        IMAGES,
        "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 0]>(x, w, b)",
        {"w": (4, 3, 3, 2), "b": (3,)},
    ),
    "volumes": (
        "float[N, 2, 5, 4, 4] x",
        "a = Conv<pads=[1, 0, 1, 0, 1, 1], strides=[2, 1, 1]>(x, w)\n y = MaxPool<kernel_shape=[2, 2, 1]>(a)",
        {"w": (3, 2, 2, 3, 2)},
    ),
    "resizing": (
        IMAGES,
        'a = Resize(x, "", twice)\n b = Resize<mode="linear">(a, "", twice)\n y = Pad<mode="reflect">(b, pads)',
        {"twice": [1, 1, 2, 2.0], "pads": [0, 0, 1, 2, 0, 0, 0, 1]},
    ),
    "padded with -inf": (
        IMAGES,
        "a = Pad(x, pads, lowest)\n y = MaxPool<kernel_shape=[3, 3], strides=[2, 2]>(a)",
        {"pads": [0, 0, 1, 0, 0, 0, 1, 2], "lowest": -np.inf},
    ),
    "assignment": (
        TOKENS,
        """t = Transpose<perm=[1, 0, 2]>(x)
        first = Gather(t, places)
        changed = Sigmoid(first)
        s = ScatterND(t, targets, changed)
        y = Transpose<perm=[1, 0, 2]>(s)""",
        {"places": [0, 1], "targets": [[3], [1]]},
    ),
    "blocks": (IMAGES, "a = DepthToSpace<blocksize=2>(x)\n y = InstanceNormalization(a, g, g)", {"g": (1,)}),
    "frames in the batch": (
        IMAGES,
        """a = Reshape(x, frames)
        b = Conv(a, w)
        n = Shape<end=1>(x)
        s = Concat<axis=0>(n, rest)
        y = Reshape(b, s)""",
        {"frames": [-1, 1, 6, 5], "w": (2, 1, 3, 3), "rest": [-1]},
    ),
    "time first": (
        TOKENS,
        """t = Transpose<perm=[1, 0, 2]>(x)
        all, last = LSTM<hidden_size=3, direction="bidirectional">(t, w, r, b)
        y = Transpose<perm=[2, 0, 1, 3]>(all)""",
        {"w": (2, 12, 4), "r": (2, 12, 3), "b": (2, 24)},
    ),
    **{
        f"gru {form}": (
            TOKENS,
            f"""t = Transpose<perm=[1, 0, 2]>(x)
            all, last = GRU<hidden_size=3, linear_before_reset={form}>(t, w, r, b)
            y = Squeeze(last, first)""",
            {"w": (1, 9, 4), "r": (1, 9, 3), "b": (1, 18), "first": [0]},
        )
        for form in (0, 1)
    },
    "heads in the batch": (
        TOKENS,
        """t = Transpose<perm=[1, 0, 2]>(x)
        h = Reshape(t, heads)
        q = Transpose<perm=[1, 0, 2]>(h)
        k = Transpose<perm=[1, 2, 0]>(h)
        s = MatMul(q, k)
        p = Softmax(s)
        y = Reshape(p, apart)""",
        {"heads": [5, -1, 2], "apart": [-1, 2, 5, 5]},
    ),
    "class token": (
        TOKENS,
        """n = Shape<end=1>(x)
        s = Concat<axis=0>(n, ones)
        c = Expand(token, s)
        j = Concat<axis=1>(c, x)
        y = LayerNormalization(j, g, g)""",
        {"ones": [1, 1], "token": (1, 1, 4), "g": (4,)},
    ),
    "slices": (
        TOKENS,
        """a, b = Split<axis=2, num_outputs=2>(x)
        c = Slice(a, last, far, one, back)
        d = Gather<axis=1>(b, picks)
        e = Max(c, d)
        y = Einsum<equation="bij,bkj->bki">(e, a)""",
        {"last": [-1], "far": [-99], "one": [1], "back": [-2], "picks": [4, 0, -2]},
    ),
    "comparison": (TOKENS, "c = Greater(x, zero)\n h = Mul(x, half)\n y = Where(c, x, h)", {"zero": 0.0, "half": 0.5}),
    "branch on a shape": (
        TOKENS,
        """n = Shape<start=2>(x)
        c = Equal(n, one)
        y = If(c) <then_branch = yes () => (a) { a = Squeeze(x, two) }, else_branch = no () => (b) { b = Tanh(x) }>""",
        {"one": [1], "two": [2]},
    ),
    "loop": (
        TOKENS,
        """y = Loop(three, true, x) <body = step (i, go, a) => (on, c) {
            on = Identity(go)
            b = MatMul(a, w)
            c = Tanh(b)
        }>""",
        {"three": 3, "true": True, "w": (4, 4)},
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_agrees_in_float_and_in_integers(name, tmp_path):
    inputs, nodes, constants = GRAPHS[name]
    path = write_onnx(tmp_path, f"({inputs}) => (y) {{ {nodes} }}", **constants)
    model = mq.import_model(path).to("numpy")
    x = normal(7, *model.input_shapes[0])
    wanted = reference(path, x)
    assert model.batch_obstacle is None
    assert relative_error(model(x), wanted) < 1e-6
    assert relative_error(converted(model, x)(x), wanted) < 0.03


def block(folder):
    inputs, nodes, constants = GRAPHS["residual block"]
    return mq.import_model(write_onnx(folder, f"({inputs}) => (y) {{ {nodes} }}", **constants)).to("numpy")


def ops_of(prepared):
    graph = subgraph(prepared.graph)
    return [node.op.name for node in graph.nodes if graph.is_batched(node.outputs[0])]


def test_images_stay_channels_last_and_batch_norm_is_folded(tmp_path):
    ops = ops_of(mq.prepare(block(tmp_path), normal(2, 4, 6, 5)))
    assert ops.count("transpose") == 2  # into the layout, and out of it to be flattened
    assert ops.count("multiply") == 1  # PRelu's


def test_the_layer_norm_of_keras_becomes_one_op(tmp_path):
    text = f"""({TOKENS}) => (y) {{
        mean = ReduceMean(x, last)
        centred = Sub(x, mean)
        squares = Mul(centred, centred)
        variance = ReduceMean(squares, last)
        safe = Add(variance, epsilon)
        root = Sqrt(safe)
        inverse = Reciprocal(root)
        factor = Mul(inverse, gain)
        scaled = Mul(centred, factor)
        y = Add(scaled, bias)
    }}"""
    path, x = write_onnx(tmp_path, text, last=[-1], epsilon=1e-3, gain=(4,), bias=(4,)), normal(3, 5, 4)
    model = mq.import_model(path).to("numpy")
    assert relative_error(model(x), reference(path, x)) < 1e-6
    assert ops_of(mq.prepare(model, x)) == ["fake_quantize", "layer_norm", "fake_quantize"]


def test_a_copy_trains_apart_from_the_original(tmp_path):
    model, x = block(tmp_path), normal(16, 4, 6, 5)
    assert set(model.state_dict()) == {"w", "gain", "slope", "dense"}  # b serves as a running mean too
    twin, before = copy.deepcopy(model), model(x).numpy()
    optimizer = mq.nn.Adam(twin.parameters(), lr=0.02)
    for _ in range(30):
        optimizer.zero_grad()
        mq.nn.mse_loss(twin(x), np.zeros_like(before)).backward()
        optimizer.step()
    assert np.linalg.norm(twin(x)) < np.linalg.norm(before) / 3
    assert all((twin.state_dict()[name] != values).any() for name, values in model.state_dict().items())
    assert (model(x).numpy() == before).all()


def test_names_come_from_the_source(tmp_path):
    path = write_onnx(tmp_path, f"({TOKENS}) => (y) {{ a = MatMul(x, val_1)\n y = Tanh(a) }}", val_1=(4, 3))
    proto = onnx.load(path)
    proto.graph.node[0].name = "/layer1/layer1.0/query[*]/MatMul"
    onnx.save(proto, path)
    model = mq.import_model(path)
    assert (model.input_names, model.output_names) == (("x",), ("y",))
    assert list(model.state_dict()) == ["layer1.0.query.MatMul.weight"]
    prepared = mq.prepare(model, normal(2, 5, 4), mq.Recipe(overrides={"layer1.0.query": {"weight_bits": 4}}))
    assert prepared.quantizers["layer1.0.query.MatMul.linear.weight"].codes.bits == 4


def test_local_functions_and_half_precision_weights(tmp_path):
    text = f"""({TOKENS}) => (y) {{
        w = Cast<to=1>(half)
        a = local.Layer<slope=0.3>(x, w)
        y = local.Layer<slope=0.1>(a, w)
    }}
    <domain: "local", opset_import: ["": 20]>
    Layer <slope> (x, w) => (y) {{ a = MatMul(x, w)\n y = LeakyRelu<alpha: float = @slope>(a) }}"""
    half, x = normal(4, 4).astype(np.float16), normal(3, 5, 4)
    model = mq.import_model(write_onnx(tmp_path, text, half=half))
    assert len(model.parameters()) == 1
    second = np.maximum(x @ half, 0.3 * x @ half) @ half
    assert relative_error(model(x), np.maximum(second, 0.1 * second)) < 1e-6


# Each makes `masked` of the scores `s` and the mask `m`, which is (batch, 1, keys), as some exporter does.
MASKINGS = {
    "added": "f = Cast<to=1>(m)\n i = Sub(one, f)\n h = Mul(i, lowest)\n masked = Add(s, h)",
    "filled": "c = Equal(m, nought)\n masked = Where(c, lowest, s)",
    "inverted": "f = Cast<to=1>(m) i = Sub(one, f) c = Cast<to=9>(i) h = Where(c, lowest, i) masked = Add(s, h)",
    "causal and": "c = Cast<to=9>(m)\n both = And(c, causal)\n h = Where(both, zero, infinite)\n masked = Add(s, h)",
    "causal where": "c = Equal(m, nought)\n h = Where(c, lowest, future)\n masked = Add(s, h)",
    "causal sum": """f = Cast<to=1>(m) total = Add(future, f) c = Equal(total, zero)
        h = Where(c, lowest, future) masked = Add(s, h)""",
    "causal fill": "masked = Where(causal, s, infinite)",
    "from the ids": "u = Unsqueeze(ids, second)\n c = Equal(u, nought)\n masked = Where(c, infinite, s)",
}


def padded_ids(length=5):
    mask = (np.arange(length) < np.arange(12)[:, None] % length + 1).astype(np.int64)
    return np.random.default_rng(0).integers(1, 9, mask.shape) * mask, mask


@pytest.mark.parametrize("name", MASKINGS)
def test_a_mask_becomes_structure(name, tmp_path):
    text = f"""(int64[N, 5] ids, int64[N, 5] mask) => (y) {{
        x = Gather(table, ids)
        k = Transpose<perm=[0, 2, 1]>(x)
        s = MatMul(x, k)
        m = Unsqueeze(mask, second)
        {MASKINGS[name]}
        p = Softmax(masked)
        y = MatMul(p, x)
    }}"""
    lowest, causal = np.finfo(np.float32).min, np.tri(5, dtype=bool)
    numbers = {"one": 1.0, "zero": 0.0, "nought": 0, "lowest": lowest, "infinite": -np.inf, "second": [1]}
    path = write_onnx(tmp_path, text, table=(9, 4), causal=causal, future=np.where(causal, 0, lowest), **numbers)
    model, inputs = mq.import_model(path).to("numpy"), padded_ids()
    assert model.input_dtypes == ("int64", "int64")
    assert list(model.state_dict()) == ["table"]
    assert relative_error(model(*inputs), reference(path, *inputs)) < 1e-6
    assert "hide" in ops_of(mq.prepare(model, inputs))
    assert relative_error(converted(model, *inputs)(*inputs), reference(path, *inputs)) < 0.02


@pytest.mark.parametrize("dtype", ["float", "bool"])
def test_a_mask_of_another_type_becomes_structure_too(dtype, tmp_path):
    text = f"""(float[N, 5] s, {dtype}[N, 5] mask) => (y) {{
        seen = Cast<to=9>(mask)
        masked = Where(seen, s, infinite)
        y = Softmax(masked)
    }}"""
    model = mq.import_model(path := write_onnx(tmp_path, text, infinite=-np.inf)).to("numpy")
    inputs = normal(12, 5), padded_ids()[1].astype(model.input_dtypes[1])
    assert relative_error(model(*inputs), reference(path, *inputs)) < 1e-6
    assert relative_error(converted(model, *inputs)(*inputs), reference(path, *inputs)) < 0.001


def test_positions_counted_from_the_ids_are_exact_beyond_those_calibrated(tmp_path):
    text = """(int64[N, 40] ids) => (y) {
        x = Gather(words, ids)
        padding = Equal(ids, nought)
        kept = Not(padding)
        ones = Cast<to=7>(kept)
        counts = CumSum(ones, one)
        positions = Mul(counts, ones)
        p = Gather(places, positions)
        y = Add(x, p)
    }"""
    path = write_onnx(tmp_path, text, words=(9, 4), places=np.sign(normal(514, 4)) * 0.9, one=1, nought=0)
    model, (short, _), long = mq.import_model(path).to("numpy"), padded_ids(40), np.ones((1, 40), np.int64)
    assert relative_error(model(short), reference(path, short)) < 1e-6
    assert relative_error(converted(model, short)(long), reference(path, long)) < 0.02


def test_a_mask_that_is_gathered_from_the_flattened_batch(tmp_path):
    text = """(float[2, 5, 4] x, int64[2, 5] mask) => (y) {
        c = Cast<to=1>(mask)
        flat = Reshape(c, all)
        picked = Gather(flat, places)
        y = Mul(x, picked)
    }"""
    places, x, mask = np.arange(10).reshape(2, 5, 1), normal(12, 5, 4), padded_ids()[1]
    model = mq.import_model(write_onnx(tmp_path, text, all=[-1], places=places[:, ::-1].copy()))
    assert (model(x, mask).numpy() == x * mask[:, ::-1, None]).all()
    assert mq.import_model(write_onnx(tmp_path, text, all=[-1], places=places[::-1].copy())).batch_obstacle


QDQ = """(float[N, 3, 4, 4] x) => (y) {
    xq = QuantizeLinear(x, step, middle)
    a = DequantizeLinear(xq, step, middle)
    again = DequantizeLinear(xq, step, middle)
    w = DequantizeLinear<axis=0>(codes, scales)
    c = Conv(a, w)
    cq = QuantizeLinear(c, coarse, middle)
    pq = Transpose<perm=[0, 1, 3, 2]>(cq)
    p = DequantizeLinear(pq, coarse, middle)
    s = Add(p, again)
    sq = QuantizeLinear(s, odd, middle)
    cast = Cast<to=2>(sq)
    fewer = Clip(cast, low, high)
    same = Identity(odd)
    y = DequantizeLinear(fewer, same, middle)
}"""


def test_dynamic_rounding_gives_way_to_float_layers_with_the_same_codes(tmp_path):
    text = f"""({TOKENS}) => (y) {{
        q, step, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, codes, zero, zeros)
        real = Cast<to=1>(sums)
        both = Mul(step, scales)
        product = Mul(real, both)
        y = Div(product, eight)
    }}"""
    codes, scales, x = np.int8(normal(4, 3) * 30), np.float32([0.01, 0.02, 0.03]), normal(6, 5, 4)
    path = write_onnx(tmp_path, text, codes=codes, zeros=np.zeros(3, np.int8), scales=scales, eight=8.0)
    model = mq.import_model(path).to("numpy")
    assert relative_error(model(x), x @ (codes * scales) / 8) < 1e-6
    assert relative_error(model(x), reference(path, x)) < 0.02
    assert (converted(model, x).network.layers[0].constants["weight"] == codes.T).all()


def test_a_quantized_model_keeps_its_codes_and_scales(tmp_path):
    codes = np.int8(normal(3, 3, 1, 1) * 30)  # they do not reach 127, so fitting a grid afresh would change them
    grids = {"step": 0.02, "coarse": 0.0313, "odd": 0.0471, "middle": np.uint8(120), "scales": [0.011, 0.023, 0.007]}
    path, x = write_onnx(tmp_path, QDQ, codes=codes, low=np.uint8(0), high=np.uint8(127), **grids), normal(6, 3, 4, 4)
    prepared = mq.prepare(mq.import_model(path).to("numpy"), x)
    assert prepared.is_calibrated
    integer = mq.convert(prepared)
    assert (integer(x) == reference(path, x)).all()
    (conv,) = [layer for layer in integer.network.layers if layer.op == "conv"]
    assert sorted(conv.constants["weight"].ravel()) == sorted(codes.ravel())
