"""Where the batch is, and the axes that a file leaves open."""

import numpy as np
import pytest

import minqat as mq
from tests.support.foreign import converted, normal, reference, relative_error, write_onnx


@pytest.mark.parametrize(("declared", "built_in"), [(1, 1), (3, 3), ("N", 1)])
def test_a_batch_size_that_is_built_in_is_freed(declared, built_in, tmp_path):
    text = f"""(float[{declared}, 2, 3] x) => (y) {{
        j = Concat<axis=1>(token, x)
        f = Reshape(j, flat)
        y = MatMul(f, w)
    }}"""
    token, w, x = normal(1, 1, 3), normal(9, 2), normal(5, 2, 3)
    model = mq.import_model(write_onnx(tmp_path, text, token=token.repeat(built_in, 0), flat=[built_in, 9], w=w))
    assert model.input_shapes == ((2, 3),)
    assert relative_error(model(x), np.concatenate([token.repeat(5, 0), x], 1).reshape(5, 9) @ w) < 1e-6


MIXING = {
    "mean": "m = ReduceMean(x, first)\n y = Sub(x, m)",
    "softmax": "y = Softmax<axis=0>(x)",
    "pairs": "t = Transpose(x)\n y = MatMul(x, t)",
    "reversed": "y = Slice(x, last, far, first, last)",
    "over the count": "n = Shape<end=1>(x)\n f = Cast<to=1>(n)\n y = Div(x, f)",
    "transposed": "y = Transpose(x)",
}


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_samples_runs_as_its_source_does(name, tmp_path, caplog):
    path = write_onnx(tmp_path, f"(float[N, 3] x) => (y) {{ {MIXING[name]} }}", first=[0], last=[-1], far=[-99])
    model, stack = mq.import_model(path).to("numpy"), normal(6, 4, 3)
    assert "a sample is one whole input" in caplog.text
    assert relative_error(model(stack[0]), reference(path, stack[0])) < 1e-6
    with pytest.raises(mq.MinqatError, match="does not take a batch along axis 0"):
        mq.prepare(model, stack[0])
    assert relative_error(converted(model, stack)(stack), np.stack([reference(path, x) for x in stack])) < 0.02


def test_a_later_output_gets_its_batch_in_front(tmp_path, caplog):
    model = mq.import_model(write_onnx(tmp_path, "(float[N, 3] x) => (y, state) { y = Abs(x)\n state = Transpose(y) }"))
    assert "unlike the source's: state" in caplog.text
    assert (model(normal(5, 3))[1].numpy() == abs(normal(5, 3))).all()


def test_a_squeezed_output_keeps_its_batch_axis_for_several_samples(tmp_path):
    model = mq.import_model(write_onnx(tmp_path, "(float[1, 3] x) => (y) { y = Squeeze(x) }"))
    assert (model(normal(1, 3)).shape, model(normal(4, 3)).shape) == ((3,), (4, 3))


@pytest.fixture
def with_positions(tmp_path):
    text = """(int64[N, T] ids) => (y) {
        x = Gather(words, ids)
        length = Shape<start=1>(ids)
        p = Slice(places, first, length, first)
        y = Add(x, p)
    }"""
    return write_onnx(tmp_path, text, words=(9, 4), places=(16, 4), first=[0])


def test_each_call_settles_the_open_axes(with_positions):
    model = mq.import_model(with_positions)
    assert (model.input_shapes, list(model.state_dict())) == (((None,),), ["words", "places"])
    for ids in (np.arange(6).reshape(2, 3), np.arange(8).reshape(1, 8)):
        assert (model(ids).numpy() == reference(with_positions, ids)).all()
    assert mq.import_model(with_positions, {"ids": (7,)}).input_shapes == ((7,),)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"idz": (7,)}, "Did you mean 'ids'"),
        ({"ids": (2, 7)}, r"Without its batch axis, input 'ids' has shape \(any\)"),
        ({"ids": (0,)}, "Without its batch axis"),
        ({"ids": (17,)}, "Add at 'y'"),
        ([(7,)], "must be a dict"),
    ],
)
def test_mistaken_shapes_are_named(with_positions, shapes, message):
    with pytest.raises(mq.MinqatError, match=message):
        mq.import_model(with_positions, shapes)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([np.full((2, 3), 9)], "'ids' holds indices, and its value 9 is out of range"),
        ([np.full((2, 3), 0.5)], "'ids' takes whole numbers"),
        ([np.zeros(3, int)], r"'ids' must have shape \(batch, any\)"),
        ([], "takes the inputs ids"),
    ],
)
def test_mistaken_inputs_are_named(with_positions, inputs, message):
    with pytest.raises(mq.MinqatError, match=message):
        mq.import_model(with_positions)(*inputs)
