"""Release 0.1's prepared state of convolutions, an LSTM and attention, its integer model, a dump, and vectors.

`save_all` wrote the folder once, at that release's commit. Never write it again.
"""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minqat as mq
from minqat import nn
from tests.support.commands import printed_by
from tests.support.paths import FIXTURES

FOLDER = FIXTURES / "release_0.1" / "layers"
IMAGES = (np.arange(4 * 2 * 8 * 8, dtype=np.float32).reshape(4, 2, 8, 8) * 37 % 101 - 50) / 32
TOKENS = np.arange(4 * 4).reshape(4, 4) * 7 % 5
OVERRIDES = {"conv.linear.weight": {"weight_bits": 6}, "depthwise.grouped_linear": {"activation_bits": 7}}
RECIPES = {
    "observed": mq.Recipe(update_every=1, overrides=OVERRIDES),
    "learned": mq.Recipe(weight_bits=4, weight_learned=True, activation_learned=True, observer="mse"),
}
VECTORS = {"quantize.csv": "onnx", "requantize.safetensors": "litert-x86", "block.safetensors": "ggml-q4_1"}


class Layers(nn.Module):
    def __init__(self):
        self.conv, self.norm, self.largest = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm(4), nn.MaxPool2d(2)
        self.depthwise, self.average = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.AvgPool2d(2)
        self.embedding, self.dropout = nn.Embedding(5, 4), nn.Dropout(0.1)
        self.lstm, self.attention, self.layer_norm = nn.LSTM(4, 4), nn.Attention(4, 2, causal=True), nn.LayerNorm(4)
        self.head = nn.Linear(4, 3)

    def forward(self, images, tokens):
        features = self.average(self.depthwise(self.largest(nn.relu(self.norm(self.conv(images))))))
        steps = features.reshape(-1, 4, 4).transpose() + self.dropout(self.embedding(tokens))
        hiddens, (_, cell) = self.lstm(steps)
        return self.head(self.layer_norm(self.attention(hiddens) + hiddens)[:, -1]), cell


def prepared(kind):
    return mq.prepare(Layers().to("numpy"), (IMAGES, TOKENS), RECIPES[kind])


def save_all(folder):
    folder.mkdir()
    expected = {}
    for kind in RECIPES:
        mq.calibrate(model := prepared(kind), [(IMAGES, TOKENS)])
        step = nn.TrainStep(lambda *x, model=model: (model(*x)[0] ** 2).mean(), nn.Adam(model.parameters(), 0.01))
        for _ in range(3):
            step(IMAGES, TOKENS)
        model.save_state(folder / f"{kind}.safetensors")
        expected[kind] = [y.numpy().tolist() for y in model.eval()(IMAGES, TOKENS)]
        expected[f"{kind} integers"] = [y.tolist() for y in mq.convert(model)(IMAGES, TOKENS)]
        if kind == "observed":
            mq.convert(model).save(folder / "model.safetensors")
    (folder / "expected.json").write_text(json.dumps(expected))
    printed_by("vectors", "model", "--model", folder / "model.safetensors", "-o", folder / "dump.safetensors")
    for name, dialect in VECTORS.items():
        grid = [] if name.startswith("block") else ["--grid", "int4"]
        printed_by("vectors", name.partition(".")[0], "--dialect", dialect, *grid, "-o", folder / name)


@pytest.mark.parametrize("kind", RECIPES)
def test_a_prepared_state_loads_whole_and_gives_what_it_gave(kind):
    expected, model = json.loads((FOLDER / "expected.json").read_text()), prepared(kind).eval()
    model.load_state(FOLDER / f"{kind}.safetensors")
    state = model.state_dict()
    for name, saved in load_file(FOLDER / f"{kind}.safetensors").items():
        np.testing.assert_array_equal(state[name], saved, name)
    for ours, theirs in zip(model(IMAGES, TOKENS), expected[kind], strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, 1e-4, 1e-5)
    for ours, theirs in zip(mq.convert(model)(IMAGES, TOKENS), expected[f"{kind} integers"], strict=True):
        np.testing.assert_array_equal(ours, np.float32(theirs))


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_the_integer_model_gives_every_code_of_its_dump(device):
    dump = mq.oracle.Dump.load(FOLDER / "dump.safetensors")
    verdict = dump.compare(mq.load(FOLDER / "model.safetensors", device).trace(*dump.inputs.values()))
    assert verdict.passed and not verdict.absent and len(verdict.agreeing) > 30


@pytest.mark.parametrize("device", ["numpy", "cpu"])
def test_a_model_that_is_converted_now_traces_the_patches_that_it_had(device):
    dump, model = mq.oracle.Dump.load(FOLDER / "dump.safetensors"), prepared("observed").eval()
    model.load_state(FOLDER / "observed.safetensors")
    traced = mq.convert(model).to(device).trace(*dump.inputs.values())
    for name in ("conv.patches", "largest.patches", "depthwise.patches", "average.patches", "conv.linear"):
        np.testing.assert_array_equal(traced[name], dump.tensors[name], name, strict=True)


def test_a_dump_names_the_layer_at_fault():
    dump = mq.oracle.Dump.load(FOLDER / "dump.safetensors")
    assert (
        dump.compare(dump.tensors | {"conv.patches": dump.tensors["conv.patches"] // 2}).first.layer == "conv.patches"
    )


@pytest.mark.parametrize(("name", "dialect"), VECTORS.items())
def test_vectors_that_were_filled_in_with_their_answers_pass(name, dialect, tmp_path):
    if name.endswith(".csv"):
        header, *rows = (FOLDER / name).read_text().splitlines()
        assert header.endswith(",expected")
        (tmp_path / name).write_text("\n".join([f"{header},out", *(f"{row},{row.split(',')[-1]}" for row in rows)]))
    else:
        columns = load_file(FOLDER / name)
        answers = {"out": columns["expected"]}
        if "expected_restored" in columns:
            answers["restored"] = columns["expected_restored"]
        save_file(columns | answers, tmp_path / name)
    assert dialect in mq.oracle.check(tmp_path / name, dialect=dialect).matches
