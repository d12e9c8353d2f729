"""GGUF files keep their meaning, and ggml opens them. The slow tests need llama.cpp's programs on the PATH."""

import json
import shutil
import struct
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import minqat as mq
from minqat.export.gguf import GGUF_FORMATS
from minqat.io.safetensors import load_arrays
from tests.support.arrays import same_bits

gguf = pytest.importorskip("gguf")
X = np.random.default_rng(0).standard_normal((6, 32), np.float32)
AWKWARD = {
    "é" * 40 + ".first": X,
    "è" + "é" * 39 + ".first": -X,
    "zero\0a": X[:1],
    "zero\0b": X[:2],
    "": X[:3],
    "five axes": X.reshape(2, 3, 1, 1, 32),
    "no rows": X[:0],
    "no columns": X[:, :0],
    "no middle": np.zeros((2, 0, 3), np.int32),
    "nothing": X[0, :0],
}
AWKWARD_METADATA = {
    "": "a",
    "safetensors.": "b",
    "general.alignment": "c",
    "general.alignment\0": "d",
    "minqat.originals": "e",
}


def write(path, tensors, fill=lambda writer: None, architecture="llama"):
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        fill(writer)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def fields(path):
    found = gguf.GGUFReader(path).fields.items()
    return {key: b"".join(part.tobytes() for part in field.parts) for key, field in found if "GGUF." not in key}


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def every_type(writer):
    kinds = gguf.GGUFValueType
    writer.add_custom_alignment(256)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for kind in set(kinds) - {kinds.STRING, kinds.ARRAY}:
        writer.add_key_value(f"one.{kind.name}", 1, kind)
        writer.add_key_value(f"many.{kind.name}", [1, 0, 1], kinds.ARRAY, kind)
    writer.add_key_value("tokens", [b"\xff\xfe", "", "a"], kinds.ARRAY, kinds.STRING)
    writer.add_key_value("raw", b"\xff", kinds.STRING)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_string("to be an empty array", "four")


def test_gguf_to_gguf_keeps_metadata_of_every_type(quantize):
    write("in.gguf", {"a.weight": X[:1], "b.weight": X}, every_type)
    text, empty = struct.pack("<IQ", 8, 4) + b"four", struct.pack("<IIQ", 9, 5, 0)  # which the package cannot write
    Path("in.gguf").write_bytes(Path("in.gguf").read_bytes().replace(text, empty))
    assert not quantize("in.gguf", "-f", "q4_0", "-o", "out.gguf").err
    before, after, reader = fields("in.gguf"), fields("out.gguf"), gguf.GGUFReader("out.gguf")
    assert before["to be an empty array"].endswith(empty)
    assert {key for key in before | after if before.get(key) != after.get(key)} == {
        "general.file_type",
        "general.quantization_version",
    }
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert same_bits(np.array(reader.tensors[1].data), mq.quantize(X, format="q4_0").data)

    assert "leaves out" in quantize("out.gguf", "-f", "f32", "-o", "back").err
    assert load_arrays("back")[1] == {"general.architecture": "llama"}


def test_a_model_keeps_the_matrices_that_llama_cpp_runs_as_floats(quantize):
    floats = ["position_embd.weight", "blk.0.ffn_gate_inp.weight", "blk.0.ssm_a", "blk.0.ffn_up_exps.bias"]
    for architecture, kind in (("llama", "F32"), ("tensors", "Q8_0")):
        write("in.gguf", dict.fromkeys([*floats, "blk.0.ffn_up.weight"], X), architecture=architecture)
        quantize("in.gguf", "-f", "q8_0", "-o", "out.gguf")
        assert types("out.gguf") == dict.fromkeys(floats, kind) | {"blk.0.ffn_up.weight": "Q8_0"}


def test_what_ggml_cannot_hold_is_stored_otherwise_and_restored(quantize):
    save_file(AWKWARD, "in", AWKWARD_METADATA)
    assert "under another name or shape" in quantize("in", "-f", "q8_0", "-o", "first.gguf").err
    quantize("first.gguf", "-f", "f32", "-o", "second.gguf")
    for path in ("first.gguf", "second.gguf"):
        assert "" not in fields(path)
        for tensor in gguf.GGUFReader(path).tensors:
            assert len(tensor.name.encode()) < 64 and len(tensor.shape) <= 4 and tensor.shape[1:].all()
    quantize("second.gguf", "-f", "f32", "-o", "back")
    tensors, metadata = load_arrays("back")
    assert metadata == AWKWARD_METADATA and tensors.keys() == AWKWARD.keys()
    for name, values in AWKWARD.items():
        assert same_bits(tensors[name], mq.fake_quantize(values, format="q8_0") if values.size else values)


@pytest.mark.parametrize("originals", ["[", json.dumps({"w": {"name": "w", "shape": [5, 1, 1, 1, 32]}})])
def test_true_shapes_that_do_not_fit_are_damage(quantize, originals):
    write("in.gguf", {"w": X}, lambda writer: writer.add_string("minqat.originals", originals))
    assert "is damaged" in quantize("in.gguf", "-f", "f32", "-o", "out", status=2).err


@pytest.mark.parametrize("flags", [[], ["--keep", "w"]])
def test_mxfp4_moves_between_safetensors_and_gguf_with_its_values(quantize, flags):
    save_file({"w": np.round(X * 8) / 8}, "in")  # many ties
    quantize("in", "-f", "mxfp4", "-o", "first")
    quantize("first", "-f", "mxfp4", "-o", "second.gguf", *flags)
    quantize("second.gguf", "-f", "mxfp4", "-o", "third", *flags)
    assert types("second.gguf") == {"w": "MXFP4"}
    np.testing.assert_array_equal(mq.QuantizedTensor.load("third"), mq.QuantizedTensor.load("first"))


def llama_cpp(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"llama.cpp's {program} is not on the PATH.")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace", timeout=60)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_ggmls_own_reader_opens_what_is_written(quantize, format):
    others = {"scalar": np.array(1.5), "flags": X > 0, "words": np.arange(3, dtype=np.uint32)}
    save_file(AWKWARD | others, "in", AWKWARD_METADATA)
    quantize("in", "-f", format, "-o", "out.gguf")
    assert len(llama_cpp("llama-gguf-hash", "--sha256", "out.gguf").splitlines()) == len(AWKWARD | others) + 1


def tiny_llama(writer):
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "<0x0A>", "▁", *"abcd"])
    writer.add_token_scores([0.0] * 9)
    writer.add_token_types([2, 3, 3, 6, *[1] * 5])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["f16", "q4_0", "q8_0", "mxfp4"])
def test_llama_cpp_runs_a_model_that_was_quantized(quantize, format):
    """Its weights make each letter follow the one before."""
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((9, 64), np.float32)
    tensors = {"token_embd": embedding, "output": embedding[[0, 1, 2, 3, 4, 8, 5, 6, 7]]}
    tensors |= {name: np.ones(64, np.float32) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = rng.standard_normal((64, 64), np.float32) / 50
    write("in.gguf", {f"{name}.weight": values for name, values in tensors.items()}, tiny_llama)
    quantize("in.gguf", "-f", format, "-o", "out.gguf")
    assert types("out.gguf")["output.weight"] == format.upper()
    assert "abcdabcd" in llama_cpp("llama-simple", "-m", "out.gguf", "-n", "8", "a")
