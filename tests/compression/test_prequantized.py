"""Checkpoints that another tool has quantized keep their meaning."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from minqat.io.safetensors import load_arrays
from tests.support.arrays import same_bits

WEIGHT = np.random.default_rng(0).uniform(1, 100, (4, 32)).astype(np.float32)
FLOAT8, HALVES, BYTES, WORDS = (WEIGHT.astype(t) for t in (ml_dtypes.float8_e4m3fn, np.float16, np.uint8, np.int32))
LAYERS = {
    "float8 in blocks": {"weight": FLOAT8, "weight_scale_inv": WEIGHT},
    "float8 by row": {"weight": FLOAT8, "weight_scale": WEIGHT[:, :1].copy(), "input_scale": WEIGHT[:1, :1].copy()},
    "float8 with a short name": {"weight": FLOAT8, "scale": WEIGHT},
    "nvfp4": {"weight": BYTES, "weight_scale": FLOAT8, "weight_scale_2": WEIGHT[:1, :1].copy()},
    "gptq": {"qweight": WORDS, "qzeros": WORDS, "scales": HALVES, "g_idx": WORDS[0]},
    "mlx": {"weight": WORDS.astype(np.uint32), "scales": HALVES, "biases": HALVES},
    "bitsandbytes": {"weight": BYTES, "weight.absmax": WEIGHT},
    "quanto": {"weight._data._data": BYTES, "weight._scale": HALVES, "weight._shift": HALVES},
    "hqq": {"W_q": BYTES, "scale": HALVES, "zero": HALVES},
    "a scale in a scope of its own": {"weight": FLOAT8, "quant.scale": WEIGHT},
    "unknown names": {"q": BYTES, "d": HALVES},
}


def converted(quantize, format="int4"):
    printed = quantize("in", "-f", format, "-o", "out", "--json")
    return {each["name"] for each in json.loads(printed.out)["tensors"] if not each["left"]}, printed.err


@pytest.mark.parametrize("format", ["int4", "f16"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_quantized_layer_is_kept_whole_with_a_warning(quantize, kind, format):
    layer = {f"mlp.fc.{name}": array for name, array in LAYERS[kind].items()}
    save_file(layer | {"mlp.other.weight": WEIGHT, "mlp.gate": WEIGHT}, "in")
    names, warning = converted(quantize, format)
    assert names == {"mlp.other.weight", "mlp.gate"} and "Another tool has quantized" in warning
    written = load_arrays("out")[0]
    assert all(same_bits(written[name], array) for name, array in layer.items())


def test_codes_with_no_scope_keep_their_scales_and_no_more(quantize):
    save_file({"w": FLOAT8, "w_scales": WEIGHT, "w_s": WEIGHT, "v": WEIGHT, "v_scale": WEIGHT}, "in")
    assert converted(quantize)[0] == {"v", "v_scale"}


def test_a_scale_is_known_by_its_name_when_its_codes_are_elsewhere(quantize):
    save_file({"a.weight_scale_inv": WEIGHT, "b.weight": WEIGHT, "b.weight_quantizer._amax": WEIGHT}, "in")
    assert converted(quantize)[0] == {"b.weight"}


def test_indices_masks_and_plain_casts_are_not_taken_for_codes(quantize):
    matrices = {
        "attn.bias_table": WEIGHT,
        "attn.logit_scale": WEIGHT,
        "attn.qkv.weight": WEIGHT,
        "rescale.weight": WEIGHT,
    }
    others = {
        "attn.index": WORDS.astype(np.int64),
        "attn.mask": WEIGHT > 9,
        "attn.position_index": WORDS,
        "attn.causal_mask": BYTES,
        "norm.scale": FLOAT8[0],
        "fc.weight": FLOAT8,
    }
    save_file(matrices | others, "in")
    assert converted(quantize) == (matrices.keys(), "")


def test_gguf_would_lose_the_meaning_and_is_refused(quantize, tmp_path):
    pytest.importorskip("gguf")
    save_file({"fc.weight": FLOAT8, "fc.weight_scale": WEIGHT[0]}, "in")
    assert "would pass for weights" in quantize("in", "-f", "q8_0", "-o", "out.gguf", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
