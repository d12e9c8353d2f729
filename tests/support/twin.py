"""The TFT in PyTorch, written from the paper's equations, that reads our weights by name.

It is the peer of the tests and the benchmarks. It makes the same savings as our model, and uses PyTorch's fused
LSTM. With `quantized`, PyTorch's fused fake quantizers round its weights and the outputs of its ops.
"""

import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F


def _weight_quantizer():
    return quantization.FusedMovingAvgObsFakeQuantize(
        observer=quantization.MovingAveragePerChannelMinMaxObserver,
        quant_min=-127,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    )


def _last_first(x):
    return x.movedim(x.ndim - 1, 0)  # the ONNX exporter cannot take a negative axis here


class Twin(nn.Module):
    def __init__(self, model, *, dropout=0.0, quantized=False):
        super().__init__()
        self.lookback, self.input_names = model.lookback, list(model.input_shapes)
        self.heads, self.dropout, self.quantized = model.attention.heads, dropout, quantized
        self.sizes = {kind: part.category.sizes for kind, part in model.embed.items() if part.category}
        for kind, sizes in self.sizes.items():  # made once, because a CUDA graph cannot copy from the host
            self.register_buffer(f"{kind}_starts", torch.tensor((0, *sizes[:-1])).cumsum(0), persistent=False)
        self.own, self.lstms, self.quantizers = nn.ParameterDict(), nn.ModuleDict(), nn.ModuleDict()
        self.by_name = {}
        state = {name: torch.tensor(p.numpy()) for name, p in model.named_parameters().items()}
        hidden = state["head.weight"].shape[1]
        for name in ("encoder", "decoder"):
            lstm = self.lstms[name] = nn.LSTM(hidden, hidden, batch_first=True, dtype=state["head.weight"].dtype)
            lstm.bias_hh_l0.requires_grad_(False).zero_()
            theirs = {
                "projection.weight": lstm.weight_ih_l0,
                "projection.bias": lstm.bias_ih_l0,
                "weight": lstm.weight_hh_l0,
            }
            for ours, parameter in theirs.items():
                parameter.data.copy_(state.pop(f"{name}.{ours}"))
                self.by_name[f"{name}.{ours}"] = parameter
        for name, value in state.items():
            self.by_name[name] = self.own[name.replace(".", "/")] = nn.Parameter(value)

    def round(self, name, x, make=quantization.FusedMovingAvgObsFakeQuantize):
        if not self.quantized:
            return x
        key = name.replace(".", "/")
        if key not in self.quantizers:
            self.quantizers[key] = make().to(x.device)
        return self.quantizers[key](x)

    def linear(self, name, x):
        weight, bias = self.by_name[f"{name}.weight"], self.by_name.get(f"{name}.bias")
        if self.quantized:
            weight = self.round(f"{name}.weight", weight.flatten(0, -2), _weight_quantizer).view_as(weight)
        if weight.ndim == 2:
            return self.round(name, F.linear(x, weight, bias))
        # Groups lead in this model, so that each is one contiguous matrix.
        y = torch.baddbmm(bias[:, None], x.flatten(1, -2), weight.transpose(1, 2))
        return self.round(name, y.view(*x.shape[:-1], -1))

    def gated_skip(self, name, x, skip, dropout=True):
        x = F.dropout(x, self.dropout, self.training and dropout)
        gated = self.round(
            f"{name}.glu", self.linear(f"{name}.value", x) * torch.sigmoid(self.linear(f"{name}.gate", x))
        )
        gain, bias = self.by_name[f"{name}.norm.weight"], self.by_name[f"{name}.norm.bias"]
        if gain.ndim == 1:
            return self.round(name, F.layer_norm(gated + skip, gain.shape, gain, bias))
        shape = (len(gain), *[1] * (x.ndim - 2), -1)
        return self.round(
            name, torch.addcmul(bias.view(shape), F.layer_norm(gated + skip, gain.shape[1:]), gain.view(shape))
        )

    def residual(self, name, x, context=None):
        hidden = self.linear(f"{name}.first", x)
        if context is not None:
            hidden = hidden + self.linear(f"{name}.context", context)[:, None]
        hidden = self.linear(f"{name}.second", self.round(f"{name}.elu", F.elu(hidden)))
        skip = self.linear(f"{name}.skip", x) if f"{name}.skip.weight" in self.by_name else x
        return self.gated_skip(f"{name}.out", hidden, skip)

    def select(self, name, parts, context=None):
        x = torch.cat(parts)
        each = self.residual(f"{name}.each", x)
        if len(x) == 1:
            return each[0]
        weights = self.residual(f"{name}.selector", x.movedim(0, x.ndim - 2).flatten(-2), context).softmax(-1)
        return self.round(name, (_last_first(weights)[..., None] * each).sum(0))

    def embed(self, given, kind, steps=...):
        parts = []
        if f"{kind}_real" in given:
            parts.append(self.linear(f"embed.{kind}.real", _last_first(given[f"{kind}_real"][:, steps])[..., None]))
        if kind in self.sizes:
            indices = given[f"{kind}_category"][:, steps].long()
            starts = self.get_buffer(f"{kind}_starts")
            parts.append(F.embedding(_last_first(indices + starts), self.by_name[f"embed.{kind}.category.weight"]))
        return parts

    def attend(self, queries, context):
        def split(x):
            return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        q, k = split(self.linear("attention.query", queries)), split(self.linear("attention.key", context))
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(self.lookback)
        scores = (q * q.shape[-1] ** -0.5 @ k.transpose(2, 3)).masked_fill(~seen, -torch.inf)
        mixed = scores.softmax(-1).mean(1) @ self.linear("attention.value", context)
        return self.linear("attention.output", self.round("attention", mixed))

    def forward(self, *inputs):
        given, before, ahead = dict(zip(self.input_names, inputs)), slice(self.lookback), slice(self.lookback, None)
        for_selection = for_enrichment = state = None
        if parts := self.embed(given, "static"):
            selected = self.select("static.selection", parts)
            uses = ("selection", "enrichment", "hidden", "cell")
            for_selection, for_enrichment, h, c = (self.residual(f"static.networks.{use}", selected) for use in uses)
            state = h[None], c[None]
        past = self.select("past", self.embed(given, "observed") + self.embed(given, "known", before), for_selection)
        if parts := self.embed(given, "known", ahead):
            future = self.select("future", parts, for_selection)
        else:
            future = past[:, -1:] + self.by_name["steps_ahead"]
        encoded, state = self.lstms["encoder"](past, state)
        recurrent = self.round("lstm", torch.cat([encoded, self.lstms["decoder"](future, state)[0]], 1))
        local = self.gated_skip("after_lstm", recurrent, torch.cat([past, future], 1))
        enriched = self.residual("enrichment", local, for_enrichment)
        attended = self.gated_skip("after_attention", self.attend(enriched[:, ahead], enriched), enriched[:, ahead])
        final = self.gated_skip("after_feed_forward", self.residual("feed_forward", attended), local[:, ahead], False)
        return self.linear("head", final)


def pinball_loss(prediction, target, quantiles):
    error = target[..., None] - prediction
    levels = torch.as_tensor(quantiles, dtype=prediction.dtype, device=prediction.device)
    return torch.maximum(levels * error, (levels - 1) * error).mean()
