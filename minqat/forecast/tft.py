"""The Temporal Fusion Transformer of Lim et al. (arXiv:1912.09363). It knows nothing of quantization."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minqat import nn
from minqat.core.errors import MinqatError, require_positive
from minqat.core.tensor import Tensor
from minqat.forecast.lags import Lags, MixingHead
from minqat.nn.layers import uniform_parameter


class GatedSkip(nn.Module):
    """norm(skip + GLU(dropout(x))): the gate lets the model ignore a part that it does not need."""

    def __init__(self, inputs: int, outputs: int, dropout: float, groups: int | None = None) -> None:
        self.dropout = nn.Dropout(dropout)
        self.value, self.gate = nn.Linear(inputs, outputs, groups=groups), nn.Linear(inputs, outputs, groups=groups)
        self.norm = nn.LayerNorm(outputs, groups=groups)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.dropout(x)
        return self.norm(nn.glu(self.value(x), self.gate(x)) + skip)


class GatedResidual(nn.Module):
    """The paper's gated residual network. With `groups`, one network for each variable, run as one."""

    def __init__(
        self,
        hidden: int,
        dropout: float,
        *,
        inputs: int | None = None,
        outputs: int | None = None,
        context: bool = False,
        groups: int | None = None,
    ) -> None:
        inputs, outputs = inputs or hidden, outputs or hidden
        self.first, self.second = nn.Linear(inputs, hidden, groups=groups), nn.Linear(hidden, hidden, groups=groups)
        self.context = nn.Linear(hidden, hidden, bias=False) if context else None
        self.skip = nn.Linear(inputs, outputs) if inputs != outputs else None
        self.out = GatedSkip(hidden, outputs, dropout, groups)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        hidden = self.first(x)
        if self.context is not None:
            hidden = hidden + self.context(context)[:, None]
        return self.out(self.second(nn.elu(hidden)), self.skip(x) if self.skip else x)


class VariableSelection(nn.Module):
    """Mixes (..., variables, hidden) into (..., hidden), with weights that depend on the variables."""

    # These normalise over only a few values, where a coarse grid would leave little more than a sign.
    wide_scopes: tuple[str, ...] = ("selector.skip", "selector.out")

    def __init__(self, variables: int, hidden: int, dropout: float, context: bool) -> None:
        self.each = GatedResidual(hidden, dropout, groups=variables)
        self.selector = None
        if variables > 1:
            self.selector = GatedResidual(
                hidden, dropout, inputs=variables * hidden, outputs=variables, context=context
            )
        else:
            self.wide_scopes = ()

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        if self.selector is None:
            return self.each(x)[..., 0, :]
        weights = nn.softmax(self.selector(x.reshape(*x.shape[:-2], -1), context))
        return nn.weighted_sum(weights, self.each(x))


class Embeddings(nn.Module):
    """A vector for each variable of one kind: the real ones, then the categorical ones."""

    def __init__(self, reals: int, categories: Sequence[int], hidden: int) -> None:
        self.real = nn.Linear(1, hidden, groups=reals) if reals else None
        self.category = nn.Embedding(categories, hidden) if categories else None
        self.variables = reals + len(categories)

    def forward(self, real: Tensor | None, category: Tensor | None, steps: slice | None = None) -> list[Tensor]:
        vectors = []
        if self.real is not None and real is not None:
            vectors.append(self.real((real if steps is None else real[:, steps])[..., None]))
        if self.category is not None and category is not None:
            vectors.append(self.category(category if steps is None else category[:, steps]))
        return vectors


class StaticContexts(nn.Module):
    """What a series' constant inputs tell variable selection, enrichment, and the LSTM's first state."""

    def __init__(self, variables: int, hidden: int, dropout: float) -> None:
        self.selection = VariableSelection(variables, hidden, dropout, context=False)
        self.networks = {use: GatedResidual(hidden, dropout) for use in ("selection", "enrichment", "hidden", "cell")}

    def forward(self, x: Tensor) -> list[Tensor]:
        selected = self.selection(x)
        return [network(selected) for network in self.networks.values()]


class TFT(nn.Module):
    """Forecasts (batch, horizon, quantiles) from the arrays that `input_shapes` lists, in that order.

    Static inputs are constant in a series, known ones cover the lookback and the horizon, and observed ones
    only the lookback. The first observed real is the target. `*_categories` give each column's count.
    With `seasons`, in steps, it also reads the target's lags, and forecasts by mixing them. It then starts best if
    `quantiles` are the levels themselves. A count stands for levels spread evenly from 0.1 to 0.9.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        *,
        static_reals: int = 0,
        static_categories: Sequence[int] = (),
        known_reals: int = 0,
        known_categories: Sequence[int] = (),
        observed_reals: int = 1,
        observed_categories: Sequence[int] = (),
        hidden: int = 32,
        heads: int = 4,
        quantiles: int | Sequence[float] = 3,
        dropout: float = 0.1,
        seasons: Sequence[int] = (),
    ) -> None:
        levels = quantiles if isinstance(quantiles, Sequence) else None
        quantiles = len(quantiles) if isinstance(quantiles, Sequence) else quantiles
        require_positive(
            lookback=lookback, horizon=horizon, observed_reals=observed_reals, hidden=hidden, quantiles=quantiles
        )
        self.lookback = lookback
        shapes = {
            "static_real": (static_reals,),
            "static_category": (len(static_categories),),
            "known_real": (lookback + horizon, known_reals),
            "known_category": (lookback + horizon, len(known_categories)),
            "observed_real": (lookback, observed_reals),
            "observed_category": (lookback, len(observed_categories)),
        }
        self.input_shapes = {name: shape for name, shape in shapes.items() if shape[-1]}
        self.input_names = tuple(self.input_shapes)
        self.embed = {
            "static": Embeddings(static_reals, static_categories, hidden),
            "known": Embeddings(known_reals, known_categories, hidden),
            "observed": Embeddings(observed_reals, observed_categories, hidden),
        }
        static, known, observed = (embeddings.variables for embeddings in self.embed.values())
        self.lags, changes, lags = Lags(lookback, horizon, seasons) if len(seasons) else None, 0, 0
        if self.lags is not None:
            changes, lags = len(self.lags.change_names), len(self.lags.lag_names)
            self.embed |= {"changes": Embeddings(changes, (), hidden), "lags": Embeddings(lags, (), hidden)}
            for table in (each.category for each in self.embed.values() if each.category is not None):
                table.weight.assign(0.1 * table.weight.numpy())  # large random vectors let a small table be memorised
            self.wide_scopes = ("lags", "head")  # the way from the target to its forecast
        self.static = StaticContexts(static, hidden, dropout) if static else None
        self.past = VariableSelection(observed + known + changes, hidden, dropout, context=static > 0)
        self.future = VariableSelection(known + lags, hidden, dropout, context=static > 0) if known + lags else None
        # With nothing known of the future, the decoder reads the last step and how far ahead it is.
        self.steps_ahead = None if known + lags else uniform_parameter(1, horizon, hidden)
        self.encoder, self.decoder = nn.LSTM(hidden, hidden), nn.LSTM(hidden, hidden)
        self.after_lstm = GatedSkip(hidden, hidden, dropout)
        self.enrichment = GatedResidual(hidden, dropout, context=static > 0)
        self.attention = nn.Attention(hidden, heads, causal=True, shared_value=True)
        self.after_attention = GatedSkip(hidden, hidden, dropout)
        self.feed_forward = GatedResidual(hidden, dropout)
        self.after_feed_forward = GatedSkip(hidden, hidden, 0)
        self.head: nn.Module
        if self.lags is None:
            self.head = nn.Linear(hidden, quantiles)
        else:
            spread_evenly = np.linspace(0.1, 0.9, quantiles).tolist() if quantiles > 1 else [0.5]
            self.head = MixingHead(hidden, self.lags.usual_mix(levels or spread_evenly))

    def checkpoint_activations(self) -> None:
        """Keep for the backward pass only what passes between blocks."""
        for block in self.named_modules().values():
            block.checkpointed = isinstance(
                block, GatedSkip | GatedResidual | VariableSelection | nn.LSTM | nn.Attention
            )

    def example(self) -> tuple[np.ndarray, ...]:
        """A batch of zeros with the right shapes and dtypes."""
        return tuple(
            np.zeros((1, *shape), np.float32 if name.endswith("real") else np.int32)
            for name, shape in self.input_shapes.items()
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        if [x.shape[1:] for x in inputs] != list(self.input_shapes.values()):
            raise MinqatError(
                f"After the batch axis, the inputs must be {self.input_shapes}, not {[x.shape[1:] for x in inputs]}."
            )
        given, before, ahead = dict(zip(self.input_shapes, inputs)), slice(self.lookback), slice(self.lookback, None)

        def embed(kind: str, steps: slice | None = None) -> list[Tensor]:
            if kind not in self.embed:
                return []
            return self.embed[kind](given.get(f"{kind}_real"), given.get(f"{kind}_category"), steps)

        for_selection = for_enrichment = state = None
        if self.static is not None:
            for_selection, for_enrichment, *state = self.static(nn.concat(embed("static"), -2))
        lagged = None
        if self.lags is not None:
            lagged = self.lags(given["observed_real"][..., :1])
            given |= {"changes_real": lagged.changes, "lags_real": lagged.lags}
        past = self.past(nn.concat(embed("observed") + embed("known", before) + embed("changes"), -2), for_selection)
        if self.future is not None:
            future = self.future(nn.concat(embed("known", ahead) + embed("lags"), -2), for_selection)
        else:
            future = past[:, -1:] + self.steps_ahead

        encoded, state = self.encoder(past, state)
        decoded, _ = self.decoder(future, state)
        local = self.after_lstm(nn.concat([encoded, decoded], 1), nn.concat([past, future], 1))
        enriched = self.enrichment(local, for_enrichment)
        # Only the forecast steps ask questions of the past, so all that follows runs on them alone.
        queries = enriched[:, ahead]
        attended = self.after_attention(self.attention(queries, enriched), queries)
        final = self.after_feed_forward(self.feed_forward(attended), local[:, ahead])
        return self.head(final) if lagged is None else self.head(final, lagged)
