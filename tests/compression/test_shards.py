"""`minqat quantize` on a checkpoint in several files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import minqat as mq
from minqat.compression import checkpoint_files
from minqat.io.safetensors import load_arrays
from tests.support.arrays import same_bits

INDEX = "model.safetensors.index.json"
A, B = np.random.default_rng(0).standard_normal((2, 4, 32), np.float32)
SHARDS = {"one.safetensors": {"a.weight": A, "a.bias": A[0]}, "two.safetensors": {"b.weight": B}}


def write_shards(shards=SHARDS, **changes):
    Path("in").mkdir(exist_ok=True)
    for name, tensors in shards.items():
        save_file(tensors, f"in/{name}", {"format": "pt", "part": name})
    weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
    index = {"metadata": {"total_size": 1, "total_parameters": 288}, "weight_map": weight_map, "note": "kept"}
    Path("in", INDEX).write_text(json.dumps(index | changes))


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("source", "output", "index", "first"),
    [
        ("in", "out", f"out/{INDEX}", "one.safetensors"),
        (f"in/{INDEX}", f"new/out/{INDEX}", f"new/out/{INDEX}", "one.safetensors"),
        ("in", "in/q.safetensors.index.json", "in/q.safetensors.index.json", "q-00001-of-00002.safetensors"),
    ],
)
def test_shards_become_shards_with_a_right_index_and_are_restored(quantize, source, output, index, first):
    write_shards()
    source_bytes = sum(path.stat().st_size for path in Path("in").iterdir())
    summary = json.loads(quantize(source, "-f", "nvfp4", "-o", output, "--json").out)
    written, folder = json.loads(Path(index).read_text()), Path(index).parent
    held = {shard: load_arrays(folder / shard)[0] for shard in set(written["weight_map"].values())}
    assert written["weight_map"] == {name: shard for shard, tensors in held.items() for name in tensors}
    assert written["weight_map"]["a.weight:scale"] == first and len(held) == 2 and written["note"] == "kept"
    assert written["metadata"] == {"total_size": 2 * (64 + 8 + 4) + 128, "total_parameters": 288}
    assert summary["bytes"] == sum((folder / name).stat().st_size for name in (*held, Path(index).name))
    assert (summary["source_bytes"], summary["output"]) == (source_bytes, index)

    quantize(index, "-f", "f32", "-o", f"back/{INDEX}")
    back = json.loads(Path("back", INDEX).read_text())["weight_map"]
    tensors, metadata = load_arrays(f"back/{back['b.weight']}")
    assert back.keys() == {"a.weight", "a.bias", "b.weight"} and metadata == {"format": "pt", "part": "two.safetensors"}
    assert same_bits(tensors["b.weight"], mq.fake_quantize(B, format="nvfp4"))


@pytest.mark.parametrize("output", ["all.safetensors", "all.gguf"])
def test_shards_become_one_file(quantize, output):
    if output.endswith("gguf"):
        pytest.importorskip("gguf")
    write_shards()
    assert "differ in the metadata 'part'" in quantize("in", "-f", "q8_0", "-o", output, "--keep", "b").err
    quantize(output, "-f", "f32", "-o", "back")
    tensors, metadata = load_arrays("back")
    assert same_bits(tensors["a.weight"], mq.fake_quantize(A, format="q8_0")) and same_bits(tensors["b.weight"], B)
    assert metadata == {"format": "pt", "part": "one.safetensors"}


def test_a_folder_of_one_file_is_that_file(quantize):
    Path("in").mkdir()
    save_file({"w": A}, "in/model.safetensors")
    quantize("in", "-f", "int8", "-o", "out")
    assert mq.QuantizedTensor.load("out").format == "int8"


def test_a_scale_is_kept_when_its_codes_are_in_another_shard(quantize):
    write_shards({"one": {"a.weight": A.astype(ml_dtypes.float8_e4m3fn)}, "two": {"a.scale": B}})
    quantize("in", "-f", "int4", "-o", "out")
    assert same_bits(load_arrays("out/two")[0]["a.scale"], B)


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (lambda: None, "in -o in", "is the input file"),
        (lambda: None, "in -o in/two.safetensors", "is the input file"),
        (lambda: None, "in/one.safetensors -o x.index.json", "not in shards"),
        (lambda: Path("out").touch(), "in -o out", "Cannot make the folder"),
        (lambda: Path("in", INDEX).unlink(), "in -o out", "shards with no index"),
        (lambda: Path("in/two.safetensors").unlink(), "in -o out", "There is no file in/two.safetensors"),
        (lambda: Path("in/two.safetensors").write_text("cut"), "in -o out", "not a whole safetensors file"),
        (lambda: Path("in", INDEX).write_text("{"), "in -o out", "not a whole index"),
        (lambda: Path("in/config.json").write_text("{}"), "in/config.json -o out", "no weight_map"),
        (lambda: write_shards(metadata=[1]), "in -o out", "not an object"),
        (lambda: write_shards(weight_map={}), "in -o out", "holds no tensors"),
        (lambda: write_shards(weight_map={"c": "one.safetensors"}), "in -o out", "'c' is in one.safetensors, but"),
        (lambda: write_shards(weight_map={"a.bias": "../in/one.safetensors"}), "in -o out", "not the name of a file"),
        (lambda: write_shards({"1": {"w": A, "v": A}, "2": {"w": B}}), "in -o out", "Both 1 and 2 have"),
        (lambda: write_shards({"1": {"w": A}, "2": {"w:scale": B[0]}}), "in -o out", "named 'w:scale'"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(quantize, damage, arguments, message):
    write_shards()
    damage()
    before = contents()
    assert message in quantize(*arguments.split(), "-f", "int8", status=2).err and contents() == before


def test_a_full_disk_at_the_last_shard_leaves_the_earlier_result_whole(quantize, monkeypatch):
    def write(file, entries, metadata, write=checkpoint_files.write_checkpoint):
        if "b.weight" in entries:
            raise OSError(28, "No space left on device")
        write(file, entries, metadata)

    write_shards()
    quantize("in", "-f", "int8", "-o", "out")
    before = contents()
    monkeypatch.setattr(checkpoint_files, "write_checkpoint", write)
    assert "No space left" in quantize("in", "-f", "int4", "-o", "out", status=2).err and contents() == before
