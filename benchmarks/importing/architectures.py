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
ENCODER_DECODER = {
    "d_model": 16, "use_cache": False, "init_std": 0.2,
    **{f"{side}_{size}": count for side in ("encoder", "decoder")
       for size, count in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()},
}  # fmt: skip
TEXT_MODELS = {
    "bert": TEXT,
    "roberta": TEXT,
    "mpnet": TEXT,
    "albert": {**TEXT, "embedding_size": 8},
    "mobilebert": {**TEXT, "embedding_size": 8, "intra_bottleneck_size": 8, "num_feedforward_networks": 2},
    "deberta-v2": TEXT,
    "modernbert": {**TEXT, "pad_token_id": 0, "local_attention": 4},
    "gpt2": {**TEXT, "use_cache": False},
    "t5": {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "use_cache": False},
    "bart": {**ENCODER_DECODER, "vocab_size": 50, "max_position_embeddings": 24},
    "llama": {**TEXT, "num_key_value_heads": 1, "use_cache": False},
}
IMAGE_MODELS = {
    "deit": PATCHES,
    "dinov2": PATCHES,
    "clip_vision_model": PATCHES,
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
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
WHISPER = {**ENCODER_DECODER, "num_mel_bins": 8, "max_source_positions": 10}


def models():
    rng = np.random.default_rng(0)
    mask = (np.arange(9) < rng.integers(3, 10, (SAMPLES, 1))).astype(np.int64)
    text = [np.where(mask, rng.integers(2, 50, mask.shape), 1), mask]
    images, sounds, spectra = (
        np.float32(rng.normal(size=(SAMPLES, *shape))) for shape in ((3, 32, 32), (200,), (8, 20))
    )
    groups = (
        (TEXT_MODELS, text),
        (IMAGE_MODELS, [images]),
        ({"wav2vec2": SOUND}, [sounds]),
        ({"whisper": WHISPER}, [spectra]),
    )
    for settings, inputs in groups:
        for name, options in settings.items():
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **{"initializer_range": 0.2, **options})
            model = transformers.AutoModel.from_config(config)
            for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
                norm.momentum = 1  # with statistics of 0 and 1, the signal of a deep untrained network dies away
            if settings is IMAGE_MODELS:
                model.train()(torch.from_numpy(images))
            yield name, Using(first_output, model.encoder if name == "whisper" else model), inputs


def first_output(model, x, mask=None):
    options = {} if mask is None else {"attention_mask": mask}
    if mask is not None and model.config.is_encoder_decoder:
        options["decoder_input_ids"] = x[:, :3]
    return model(x, **options)[0]


if __name__ == "__main__":
    run(models(), ["script", "dynamo"], *sys.argv[1:])
