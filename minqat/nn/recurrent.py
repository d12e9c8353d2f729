"""Recurrent layers. They take (batch, time, inputs), and their states have the batch axis first too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from minqat.core.errors import MinqatError, require_positive
from minqat.core.tensor import Tensor, call, call_all
from minqat.nn.composite import flip
from minqat.nn.functional import concat
from minqat.nn.layers import Linear, require_weights_fit, uniform_parameter
from minqat.nn.module import Module


class _Recurrent(Module):
    """One layer that runs forwards holds its own weights. A stack holds such `layers`, in the order of its states."""

    gates: int
    layers: Sequence[_Recurrent] = ()

    def __init__(self, inputs: int, width: int, num_layers: int = 1, *, bidirectional: bool = False) -> None:
        require_positive(inputs=inputs, width=width, num_layers=num_layers)
        require_weights_fit(self.gates * width, width)
        self.directions = 1 + bidirectional
        if num_layers * self.directions > 1:
            widths = [inputs, *[self.directions * width] * (num_layers - 1)]
            self.layers = [self._single(each, width) for each in widths for _ in range(self.directions)]
        else:
            self.projection = Linear(inputs, self.gates * width)
            self.weight = uniform_parameter(width, self.gates * width, width)

    def _single(self, inputs: int, width: int) -> _Recurrent:
        raise NotImplementedError

    def _stacked(self, x: Tensor, states: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        last_states = []
        for first in range(0, len(self.layers), self.directions):
            hiddens, last = self.layers[first](x, states[first])
            last_states.append(last)
            if self.directions == 2:
                backwards, last = self.layers[first + 1](flip(x, 1), states[first + 1])
                hiddens = concat([hiddens, flip(backwards, 1)])
                last_states.append(last)
            x = hiddens
        return x, last_states

    def _by_layer(self, state: Tensor | None) -> list[Tensor | None]:
        if state is not None and (state.ndim != 3 or state.shape[1] != len(self.layers)):
            raise MinqatError(f"A state must be (batch, {len(self.layers)}, width), not {state.shape}.")
        return [None if state is None else state[:, index] for index in range(len(self.layers))]


def _joined(states: Iterable[Tensor]) -> Tensor:
    return concat([state[:, None] for state in states], 1)


class LSTM(_Recurrent):
    """Takes (batch, time, inputs) and an optional (hidden, cell). Returns all hidden states and the last pair.

    Each of the pair is (batch, width) or, with several layers or directions, (batch, layers * directions, width).
    """

    gates = 4

    def _single(self, inputs: int, width: int) -> LSTM:
        return LSTM(inputs, width)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise MinqatError(f"An LSTM's state is the pair (hidden, cell), not {type(state).__name__}.")
        hidden, cell = map(self._as_tensor, state or (None, None))
        if self.layers:
            hiddens, pairs = self._stacked(x, list(zip(self._by_layer(hidden), self._by_layer(cell))))
            return hiddens, (_joined(pair[0] for pair in pairs), _joined(pair[1] for pair in pairs))
        hiddens, cell, *_ = call_all("lstm", self.projection(x), hidden, cell, self.weight, None, None, None, None)
        return hiddens, (hiddens[:, -1], cell)


class GRU(_Recurrent):
    """Like `LSTM`, with the hidden state as its only one. `bias` is the candidate's recurrent bias."""

    gates = 3

    def __init__(self, inputs: int, width: int, num_layers: int = 1, *, bidirectional: bool = False) -> None:
        super().__init__(inputs, width, num_layers, bidirectional=bidirectional)
        if not self.layers:
            self.bias = uniform_parameter(width, width)

    def _single(self, inputs: int, width: int) -> GRU:
        return GRU(inputs, width)

    def forward(self, x: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden = self._as_tensor(hidden)
        if self.layers:
            hiddens, last = self._stacked(x, self._by_layer(hidden))
            return hiddens, _joined(last)
        hiddens = call("gru", self.projection(x), hidden, self.weight, self.bias, None, None, None)
        return hiddens, hiddens[:, -1]
