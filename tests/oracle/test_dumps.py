import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minqat as mq
from tests.support.model_files import INPUTS_2, MODEL_2

X = np.random.default_rng(0).standard_normal((5, 6)).astype(np.float32)
OURS, THEIRS = "ours.safetensors", "theirs.safetensors"


def converted(model, *inputs):
    qat = mq.prepare(model.to("numpy"), inputs, mq.Recipe())
    mq.calibrate(qat, [inputs])
    return mq.convert(qat).to("numpy")


@pytest.fixture(scope="module")
def model():
    mq.manual_seed(0)
    return converted(mq.nn.Sequential(mq.nn.Linear(6, 8), mq.nn.ReLU(), mq.nn.Linear(8, 8), mq.nn.Linear(8, 3)), X)


@pytest.fixture
def dump(model):
    return mq.oracle.dump(model, X)


def test_a_dump_holds_every_tensor_and_ends_in_the_models_output(model, dump, tmp_path):
    first, *_, last = names = list(dump.tensors)
    assert [dump.sources[name].op for name in names] == ["input", "linear", "linear", "linear"]
    assert [dump.sources[name].reads for name in names[1:]] == [(name,) for name in names[:-1]]
    grid = dump.sources[last].grid
    assert np.array_equal((dump.tensors[last] - np.float32(grid["zero_point"])) * np.float32(grid["scale"]), model(X))
    dump.save(tmp_path / OURS)
    again = mq.oracle.Dump.load(tmp_path / OURS)
    assert list(again.tensors) == names and np.array_equal(again.inputs[first], X) and again.compare(dump.tensors)


def test_the_first_layer_and_element_that_differ_are_named(dump):
    names, theirs = list(dump.tensors), {name: codes.copy() for name, codes in reversed(dump.tensors.items())}
    theirs[names[2]][[3, 4], [5, 0]] += 1
    theirs[names[3]][0] -= 2
    verdict = dump.compare(theirs)
    first = verdict.first
    assert not verdict and (verdict.agreeing, verdict.differing) == (names[:2], names[2:])
    assert (first.layer, first.element, first.index, first.differing) == (names[2], (3, 5), 29, 2)
    assert first.found == first.expected + 1 == dump.tensors[names[2]][3, 5] + 1
    assert "the cause is in this layer" in str(verdict) and "another rounding rule" in str(verdict)
    del theirs[names[1]]
    assert "the cause may lie earlier" in str(dump.compare(theirs))


@pytest.mark.parametrize(
    ("change", "remark"),
    [
        (lambda c: c + 128.0, "zero point"),
        (lambda c: c.astype(np.uint8), "unsigned"),
        (lambda c: c.T.ravel(), "layout"),
    ],
)
def test_common_slips_are_recognised(dump, change, remark):
    last = list(dump.tensors)[-1]
    assert remark in dump.compare(dump.tensors | {last: change(dump.tensors[last])}).first.remarks[-1]


def test_a_dump_that_shows_nothing_cannot_pass(dump):
    first, *_, last = dump.tensors
    codes = dump.tensors[last]
    assert dump.compare({last: codes.ravel().astype(float), "scratch": codes}).unknown == ["scratch"]
    for theirs, message in [
        ({}, "lacks the model's output"),
        ({first: dump.tensors[first], last + "s": codes}, f"Did you mean '{last}'"),
        ({last: codes[:2]}, "It needs"),
        ({last: codes.T}, "It needs"),
        ({last: codes * 0.37}, "not dequantized values"),
        ({last: codes * np.nan}, "holds nan"),
    ]:
        with pytest.raises(mq.MinqatError, match=message):
            dump.compare(theirs)


def test_seeded_inputs_reach_the_ends_of_grids_and_keep_to_the_categories():
    class Recurrent(mq.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lstm = mq.nn.Embedding(7, 4), mq.nn.LSTM(4, 4)

        def forward(self, x, category):
            return self.lstm(x + self.table(category))[0]

    rng = np.random.default_rng(0)
    model = converted(Recurrent(), rng.standard_normal((9, 3, 4)).astype(np.float32), rng.integers(0, 7, (9, 3)))
    dump, (x, category) = mq.oracle.dump(model), model.inputs
    assert (dump.tensors[x.name].min(), dump.tensors[x.name].max()) == (x.grid.qmin, x.grid.qmax)
    assert set(dump.inputs[category.name].ravel()) <= set(range(7)) and dump.inputs[category.name].max() == 6
    assert [source.op for name, source in dump.sources.items() if name.endswith(".cell")] == ["lstm"]
    assert mq.oracle.dump(model, *dump.inputs.values()).compare(dump.tensors)
    assert not mq.oracle.dump(model, seed=1).compare(dump.tensors)


@pytest.mark.parametrize(
    "dtypes", [("float32", "int64"), ("uint8", "bool"), ("float16", "uint8"), ("int64", "float32")]
)
def test_a_dump_of_version_2_has_inputs_that_give_its_codes(run, dtypes):
    network = mq.load(MODEL_2, "numpy").network
    inputs = tuple(dataclasses.replace(each, declared=dtype) for each, dtype in zip(network.inputs, dtypes))
    model = mq.IntegerModel(dataclasses.replace(network, inputs=inputs), {}, "numpy")
    model.save("model.safetensors")
    run("vectors", "model", "--model", "model.safetensors", "-o", OURS)
    run("vectors", "model", "--model", "model.safetensors", "--inputs", OURS, "-o", THEIRS)
    assert "All 36 tensors" in run("check", THEIRS, "--against", OURS)
    assert tuple(each.dtype.name for each in mq.oracle.Dump.load(OURS).inputs.values()) == dtypes

    dump = mq.oracle.dump(model, *INPUTS_2)  # with fractions, which some of these dtypes do not hold
    assert dump.compare(model.trace(*dump.inputs.values()))
    wrong = dump.compare(dump.tensors | {"average.sum": dump.tensors["average.sum"] + 1}).first
    assert (wrong.layer, wrong.op) == ("average.sum", "avg_pool")


def test_the_commands(run, model, dump):
    model.save("model.safetensors")
    np.savez("inputs.npz", X)
    write = ("vectors", "model", "--model", "model.safetensors")
    listed = json.loads(run(*write, "--inputs", "inputs.npz", "-o", OURS, "--json"))
    assert [each["name"] for each in listed["tensors"]] == list(dump.tensors)
    run(*write, "--inputs", OURS, "-o", THEIRS)
    assert "All 4 tensors" in run("check", THEIRS, "--against", OURS)

    theirs, second = load_file(THEIRS), list(dump.tensors)[1]
    theirs[second][1, 2] += 9
    save_file(theirs, THEIRS)
    # A runtime prints one sample after another.
    rows = [f"{name},{code}" for sample in range(len(X)) for name in dump.tensors for code in theirs[name][sample]]
    Path("theirs.csv").write_text("\n".join(["tensor,code", *rows]))
    for name in (THEIRS, "theirs.csv"):
        first = json.loads(run("check", name, "--against", OURS, "--json", status=1))["first"]
        assert (first["layer"], first["element"], first["largest"]) == (second, [1, 2], 9)

    assert "itself" in run("check", OURS, "--against", OURS, status=2)
    assert "not a minqat-dump file" in run("check", OURS, "--against", THEIRS, status=2)
    assert "--against" in run("check", OURS, status=2)
    assert "--model" in run("vectors", "model", "-o", OURS, status=2)
    assert "would replace" in run(*write, "-o", "model.safetensors", status=2)
    assert "--dialect is for an op" in run(*write, "-o", OURS, "--dialect", "onnx", status=2)
