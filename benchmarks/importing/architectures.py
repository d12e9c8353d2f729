"""Hugging Face's architectures, made tiny and with random weights, through both of PyTorch's exporters.

python -m benchmarks.importing.architectures [FOLDER] [NAME ...]
"""

import sys

import numpy as np
import torch
import transformers

from benchmarks.importing.torch_layers import SAMPLES, Using, run

WIDTHS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = {**WIDTHS, "vocab_size": 50, "max_position_embeddings": 24, "bos_token_id": 2, "eos_token_id": 3}
PATCHES = {**WIDTHS, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TEXT_MODELS = {
    "bert": TEXT,
    "roberta": TEXT,
    "mpnet": TEXT,
    "albert": {**TEXT, "embedding_size": 8},
    "mobilebert": {**TEXT, "embedding_size": 8, "intra_bottleneck_size": 8, "num_feedforward_networks": 2},
    "deberta-v2": TEXT,
    "modernbert": {**TEXT, "pad_token_id": 0, "local_attention": 4},
    "gpt2": {**TEXT, "use_cache": False},
    "llama": {**TEXT, "num_key_value_heads": 1, "use_cache": False},
}
IMAGE_MODELS = {
    "deit": PATCHES,
    "dinov2": PATCHES,
    "clip_vision_model": PATCHES,
    "swin": {**PATCHES, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    "convnext": {**STAGES, "num_stages": 2},
    "regnet": {**STAGES, "groups_width": 4},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.2},
    "mobilevit": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "initializer_range": 0.2},
    "segformer": {
        **STAGES, "num_encoder_blocks": 2, "sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2],
        "num_attention_heads": [1, 2], "mlp_ratios": [2, 2],
    },
}  # fmt: skip
SOUND = {
    **WIDTHS, "conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}  # fmt: skip


def models():
    rng = np.random.default_rng(0)
    mask = (np.arange(9) < rng.integers(3, 10, (SAMPLES, 1))).astype(np.int64)
    text = [np.where(mask, rng.integers(2, 50, mask.shape), 1), mask]
    images, sounds = (rng.normal(size=(SAMPLES, *shape)).astype(np.float32) for shape in ((3, 32, 32), (200,)))
    for settings, inputs in ((TEXT_MODELS, text), (IMAGE_MODELS, [images]), ({"wav2vec2": SOUND}, [sounds])):
        for name, options in settings.items():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **{"initializer_range": 0.2, **options})
            model = transformers.AutoModel.from_config(config)
            yield name, Using(lambda m, x, *mask: m(x, **dict(zip(["attention_mask"], mask)))[0], model), inputs


if __name__ == "__main__":
    run(models(), ["script", "dynamo"], *sys.argv[1:])
