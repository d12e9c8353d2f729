"""Small models of PyTorch's layers, through both of its exporters, in float and as integer models.

    python -m benchmarks.importing.torch_layers [FOLDER] [NAME ...]

Files that are already in FOLDER are not exported again.
"""

import contextlib
import io
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.importing.comparing import print_row

SAMPLES = 12
IMAGE, SIGNAL, TOKENS = (4, 9, 8), (4, 12), (6, 8)
# How each is exported: the exporter, and the batch size if it is fixed.
FORMS = {"script": (False, None), "script-1": (False, 1), "dynamo": (True, None), "dynamo-2": (True, 2)}


class Using(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def recurrent(kind, **options):
    return Using(lambda layer, x: layer(x)[0], kind(8, 5, batch_first=True, **options))


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True, **options)


def beside(function, layer):
    """A function of a layer's input and its result."""
    return Using(lambda layer, x: function(x, layer(x)), layer)


def after_conv(*layers):
    return nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), *layers), IMAGE


def after_linear(*layers):
    return nn.Sequential(nn.Linear(8, 8), *layers), TOKENS


def masked_mean(embedding, ids, mask):
    weights = mask.unsqueeze(-1).float()
    return F.normalize((embedding(ids) * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


def masked_attention(embedding, ids, mask):
    x = embedding(ids)
    return (x @ x.transpose(1, 2) / 8).masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1) @ x


def models():
    """By name, a model and its inputs: a shape, or "ids" or "mask"."""
    activations = "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Sigmoid Tanh Hardtanh Hardswish Hardsigmoid"
    others = "Softplus Softsign LogSigmoid Tanhshrink GLU Dropout Identity Flatten"
    causal = nn.Transformer.generate_square_subsequent_mask(6)
    return {
        **{name: after_linear(getattr(nn, name)()) for name in f"{activations} {others}".split()},
        "GELU tanh": after_linear(nn.GELU("tanh")),
        "Softmax": after_conv(nn.Softmax(1)),
        "Softmin": after_linear(nn.Softmin(-1)),
        "LogSoftmax": after_linear(nn.LogSoftmax(-1)),
        "Unflatten": after_linear(nn.Unflatten(2, (2, 4))),
        "Conv1d": (nn.Conv1d(4, 6, 3, 2, 2, 2, 2), SIGNAL),
        "Conv2d": (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2)), IMAGE),
        "Conv2d depthwise": after_conv(nn.Conv2d(8, 16, 4, padding="same", groups=8)),
        "Conv2d reflect": (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), IMAGE),
        "Conv2d circular": (nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), IMAGE),
        "ConvTranspose1d": (nn.ConvTranspose1d(4, 6, 4, 2, 1), SIGNAL),
        "ConvTranspose2d": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), IMAGE),
        "MaxPool1d": (nn.MaxPool1d(3, 2, 1), SIGNAL),
        "MaxPool2d": after_conv(nn.MaxPool2d(2, ceil_mode=True)),
        "AvgPool1d": (nn.AvgPool1d(3, 2, 1, count_include_pad=False), SIGNAL),
        "AvgPool2d": after_conv(nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        "LPPool2d": after_conv(nn.LPPool2d(2, 2)),
        "AdaptiveAvgPool1d": (nn.AdaptiveAvgPool1d(1), SIGNAL),
        "AdaptiveAvgPool2d": after_conv(nn.AdaptiveAvgPool2d((3, 2))),
        "AdaptiveMaxPool2d": after_conv(nn.AdaptiveMaxPool2d(1)),
        "BatchNorm1d": (nn.Sequential(nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(48, 5), nn.BatchNorm1d(5)), SIGNAL),
        "BatchNorm2d": after_conv(nn.BatchNorm2d(8), nn.ReLU(), nn.BatchNorm2d(8)),
        "GroupNorm": after_conv(nn.GroupNorm(2, 8)),
        "InstanceNorm2d": after_conv(nn.InstanceNorm2d(8, affine=True)),
        "LayerNorm": after_linear(nn.LayerNorm(8), nn.LayerNorm((6, 8), elementwise_affine=False)),
        "RMSNorm": after_linear(nn.RMSNorm(8, 1e-6)),
        "LocalResponseNorm": after_conv(nn.LocalResponseNorm(3, 0.5)),
        "ZeroPad2d": after_conv(nn.ZeroPad2d((1, 2, 0, -1))),
        "ConstantPad1d": (nn.ConstantPad1d(2, 1.5), SIGNAL),
        "ReplicationPad2d": after_conv(nn.ReplicationPad2d(2)),
        "Upsample": after_conv(nn.Upsample(scale_factor=2)),
        "Upsample bilinear": after_conv(nn.Upsample((13, 11), mode="bilinear"), nn.UpsamplingBilinear2d((26, 22))),
        "Upsample bicubic": after_conv(nn.Upsample(scale_factor=1.5, mode="bicubic")),
        "PixelShuffle": after_conv(nn.PixelShuffle(2), nn.PixelUnshuffle(2)),
        "Unfold": after_conv(nn.Unfold(2, stride=2)),
        "LSTM": (recurrent(nn.LSTM), TOKENS),
        "LSTM stacked": (recurrent(nn.LSTM, num_layers=2, bidirectional=True), TOKENS),
        "LSTM last state": (Using(lambda lstm, x: lstm(x.transpose(0, 1))[1][0][-1], nn.LSTM(8, 5, 2)), TOKENS),
        "LSTM given state": (
            Using(lambda lstm, x, h: lstm(x, (h[None], h[None] * 2))[0], nn.LSTM(8, 5, batch_first=True)), TOKENS, (5,)
        ),
        "LSTMCell": (Using(lambda cell, x: cell(x[:, 1], cell(x[:, 0]))[0], nn.LSTMCell(8, 5)), TOKENS),
        "GRU": (recurrent(nn.GRU), TOKENS),
        "GRU stacked": (recurrent(nn.GRU, num_layers=2, bidirectional=True), TOKENS),
        "GRUCell": (Using(lambda cell, x: cell(x[:, 1], cell(x[:, 0])), nn.GRUCell(8, 5)), TOKENS),
        "RNN": (recurrent(nn.RNN), TOKENS),
        "Embedding": (nn.Embedding(20, 8), "ids"),
        "Embedding masked mean": (Using(masked_mean, nn.Embedding(20, 8)), "ids", "mask"),
        "masked_fill": (Using(masked_attention, nn.Embedding(20, 8)), "ids", "mask"),
        "MultiheadAttention": (
            Using(lambda attend, x: attend(x, x, x), nn.MultiheadAttention(8, 2, batch_first=True)), TOKENS
        ),
        "MultiheadAttention padded": (
            Using(lambda attend, x, mask: attend(x, x, x, mask == 0)[0], nn.MultiheadAttention(8, 2, batch_first=True)),
            TOKENS, "mask",
        ),
        "TransformerEncoderLayer": (nn.Sequential(encoder_layer(activation="gelu", norm_first=True)), TOKENS),
        "TransformerEncoder masked": (
            Using(lambda stack, x, mask: stack(x, causal, mask == 0, False), nn.TransformerEncoder(encoder_layer(), 2)),
            TOKENS, "mask",
        ),
        "TransformerDecoderLayer": (
            Using(lambda layer, x, y: layer(x, y, causal), nn.TransformerDecoderLayer(8, 2, 16, 0, batch_first=True)),
            TOKENS, (5, 8),
        ),
        "causal attention": (
            Using(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)), IMAGE
        ),
        "CosineSimilarity": (beside(nn.CosineSimilarity(2), nn.Linear(8, 8)), TOKENS),
        "squeeze and excite": (
            beside(torch.mul, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardsigmoid())), IMAGE
        ),
        "chunk and stack": (beside(lambda x, y: torch.stack([*x.chunk(2, 1), y[:, ::2]], 2), nn.Linear(8, 8)), TOKENS),
        "einsum": (beside(lambda x, y: torch.einsum("bid,bjd->bij", x, y), nn.Linear(8, 8)), TOKENS),
        "variance": (beside(lambda x, y: x / (1 + y.std(1, keepdim=True)), nn.Linear(8, 8)), TOKENS),
        "Conv3d": (nn.Sequential(nn.Conv3d(2, 4, 3, (2, 1, 1), 1, groups=2), nn.MaxPool3d(2)), (2, 7, 5, 6)),
        "Threshold": after_linear(nn.Threshold(0.1, 0.1), nn.Softshrink(0.2)),
        "frames": (
            Using(lambda conv, x: conv(x.reshape(-1, 1, 9, 8)).reshape(x.shape[0], 4, -1), nn.Conv2d(1, 2, 3)), IMAGE
        ),
    }  # fmt: skip


def samples(kind, rng):
    if kind == "ids":
        return rng.integers(0, 20, (SAMPLES, 6))
    if kind == "mask":
        return (np.arange(6) < rng.integers(2, 7, (SAMPLES, 1))).astype(np.int64)
    return rng.normal(size=(SAMPLES, *kind)).astype(np.float32)


def export(model, inputs, path, form):
    dynamo, batch = FORMS[form]
    names, arguments = [f"x{at}" for at in range(len(inputs))], tuple(torch.from_numpy(x[: batch or 3]) for x in inputs)
    options = {}
    if batch is None and dynamo:
        shapes = torch.export.ShapesCollection()
        for x in arguments:
            shapes[x] = {0: torch.export.Dim.DYNAMIC}
        options["dynamic_shapes"] = shapes.dynamic_shapes(model, arguments)
    elif batch is None:
        options["dynamic_axes"] = {name: {0: "batch"} for name in names}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model.eval(), arguments, path, input_names=names, dynamo=dynamo, **options)


def trained_looking(model):
    """No gain of exactly 1 and no bias of 0, behind which a mistake could hide."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.3 * (torch.rand_like(tensor) if "var" in name else torch.randn_like(tensor))
    return model


def with_samples():
    torch.manual_seed(0)
    for name, (model, *kinds) in models().items():
        rng = np.random.default_rng(0)
        yield name, trained_looking(model), [samples(kind, rng) for kind in kinds]


def run(cases, forms, folder=None, *names):
    with tempfile.TemporaryDirectory() as temporary:
        for name, model, inputs in cases:
            for form in forms if not names or name in names else ():
                path = Path(folder or temporary, f"{name} {form}.onnx")
                try:
                    path.exists() or export(model, inputs, path, form)
                except Exception as error:  # PyTorch's own, of many kinds
                    print(f"| {path.stem} | not exported: {type(error).__name__} | |")
                else:
                    print_row(path.stem, path, inputs)


if __name__ == "__main__":
    run(with_samples(), FORMS, *sys.argv[1:])
