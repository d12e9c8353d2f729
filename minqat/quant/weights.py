"""The modules that round a weight. It is all there to look at, so they need no observer."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.core.tape import no_grad
from minqat.core.tensor import State, Tensor, call, call_all
from minqat.formats.codes import Codes
from minqat.formats.format import Format
from minqat.formats.qparams import QParams
from minqat.nn.module import Module
from minqat.ops.grid import GridRows
from minqat.quant.fake_quantize import SAME_RECIPE, FakeQuantize, require_limits
from minqat.quant.fitting import fake_encoded

_CORRECTIONS = "weight_correction", "bias_correction", "fitted_to", "holds_grid"
_ADJUSTMENTS = "output_factors", "input_factors", *_CORRECTIONS


class _Switched(Module):
    """It also holds what `equalize` and `compensate` have found, since a folded weight is no one parameter."""

    _live = (*Module._live, "quantizing")
    _optional_state: tuple[str, ...] = _ADJUSTMENTS

    def __init__(self) -> None:
        self._enabled = State(1)
        self.adjustments: dict[str, State] = {}

    @property
    def quantizing(self) -> bool:
        return bool(self._enabled.data)

    @quantizing.setter
    def quantizing(self, on: bool) -> None:
        self._enabled.assign(on)

    def adjusted(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What is rounded. Corrections are switched off with the rounding, which leaves the float model."""
        held = self.adjustments
        if (factors := held.get("output_factors")) is not None:
            weight = weight * (factors if factors.ndim == weight.ndim else factors[..., None])
            bias = None if bias is None else bias * factors
        if "input_factors" in held:
            weight = weight * held["input_factors"]
        if "weight_correction" in held:
            weight = weight + held["weight_correction"] * self._enabled
        if "bias_correction" in held:
            shift = held["bias_correction"] * self._enabled
            bias = shift if bias is None else bias + shift
        return weight, bias

    def rescale(self, outputs: Array | None = None, inputs: Array | None = None) -> None:
        given = {"output_factors": outputs, "input_factors": inputs}
        self._adjust({name: factors for name, factors in given.items() if factors is not None})

    def correct(self, weight: Array, bias: Array | None, fitted_to: Array) -> None:
        """`fitted_to` is a few of the float weight's values, which later show whether it is still that weight."""
        self._adjust({"weight_correction": weight, "bias_correction": bias, "fitted_to": fitted_to})

    def forget_corrections(self) -> None:
        self._adjust(dict.fromkeys(_CORRECTIONS))

    def _adjust(self, changes: Mapping[str, Array | None]) -> None:
        """In place if it can be, so that plans go on."""
        for name, values in changes.items():
            if values is None:
                self.adjustments.pop(name, None)
            elif name in self.adjustments:
                self.adjustments[name].assign(values)
            else:
                self.adjustments = self.adjustments | {name: State(values)}

    def _extra_state(self) -> dict[str, Array]:
        return {"switches": np.array([self.quantizing])} | {name: each.data for name, each in self.adjustments.items()}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        self._adjust({name: state.get(name) for name in _ADJUSTMENTS})
        self.quantizing = bool(state["switches"][0])


class WeightQuantizer(_Switched):
    """Rounds a weight on a grid fitted to it afresh at every step, and its bias on the accumulator's grid.

    The weight's first `channel_axes` axes each have grids of their own, `channels` in all.
    """

    _optional_state = ("frozen", *_ADJUSTMENTS)

    def __init__(self, codes: Codes, channel_axes: int, channels: int = 1) -> None:
        super().__init__()
        self.codes, self.channel_axes, self.channels = codes, channel_axes, channels
        self.frozen: QParams | None = None

    def forward(
        self, weight: Tensor, bias: Tensor | None = None, input_grid: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.adjusted(weight, bias)
        grid, *bias_grid = (self.grids if self.frozen is None else self._frozen_grids)(weight, bias, input_grid)
        if bias is not None and bias_grid:
            bias = call("fake_quantize", bias, *bias_grid, axes=(0, bias.ndim))
        return call("fake_quantize", weight, grid, axes=(0, self.channel_axes)), bias

    def grids(self, weight: Tensor, bias: Tensor | None, input_grid: Tensor | None) -> tuple[Tensor, ...]:
        """The weight's grid, and the bias's if it has one."""
        codes = self.codes
        settings = {"channels": self.channels, "qmin": codes.qmin, "qmax": codes.qmax, "symmetric": codes.symmetric}
        return call_all("weight_grids", weight, bias, input_grid, self._enabled, **settings)

    def freeze(self, qparams: QParams | None) -> None:
        """Round on this grid from now on, whatever becomes of the weight. None undoes that.

        A scale is still raised where the bias would otherwise overflow its accumulator.
        """
        if qparams is not None:
            require_limits(np.array([qparams.qmin, qparams.qmax]), self.codes)
            qparams = self.codes.with_scale(qparams.scale, qparams.zero_point)
            if qparams.groups != self.channels:
                raise MinqatError(f"This weight has {self.channels} scales, not {qparams.groups}.")
        if qparams != self.frozen:
            self.frozen = qparams

    def hold(self, qparams: QParams) -> None:
        """Freeze a grid for as long as the corrections last that were made for it."""
        if self.frozen is None:
            self._adjust({"holds_grid": np.ones(())})
        self.freeze(qparams)

    def start_from(self, qparams: QParams) -> None:
        """Take this grid, and no longer fit one to the weight."""
        self.hold(qparams)

    @property
    def is_frozen_by_compensation(self) -> bool:
        return "holds_grid" in self.adjustments

    def forget_corrections(self) -> None:
        if self.is_frozen_by_compensation:
            self.freeze(None)
        super().forget_corrections()

    def _frozen_grids(self, weight: Tensor, bias: Tensor | None, input_grid: Tensor | None) -> tuple[Tensor, ...]:
        assert self.frozen is not None
        switched = GridRows(0, 0, 0, 0, enabled=[1]).stacked()
        with no_grad():
            start = State(self.frozen.rows()) * (1 - switched + self._enabled * switched)
            unshifted = State(np.zeros((2, self.channels)))
            grid, _, *bias_grid = call_all(
                "learned_grids",
                unshifted,
                start,
                bias,
                input_grid,
                pace=1.0,
                damping=1.0,
                symmetric=self.codes.symmetric,
            )
        return grid, *bias_grid

    def _extra_state(self) -> dict[str, Array]:
        state = super()._extra_state() | {"limits": np.array([self.codes.qmin, self.codes.qmax])}
        return (
            state if self.frozen is None else state | {"frozen": np.stack([self.frozen.scale, self.frozen.zero_point])}
        )

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        require_limits(state["limits"], self.codes)
        if (frozen := state.get("frozen")) is not None and frozen.shape != (2, self.channels):
            raise MinqatError(f"The state has a frozen grid of shape {frozen.shape}, not {(2, self.channels)}.")
        self.freeze(None if frozen is None else self.codes.with_scale(*frozen))
        super()._load_extra_state(state)


class FormatQuantizer(_Switched):
    """Rounds a weight to narrow floats, blocks with scales or groups of integers, as `quantize` would store it.

    An integer accumulator cannot sum such a weight, so its bias has no grid and stays as it is.
    """

    def __init__(self, codec: Format, shape: Shape, channel_axes: int, group_size: int | None) -> None:
        super().__init__()
        self._codec, group_size = codec, codec.granularity(shape, None, group_size).group_size
        self.run = group_size or math.prod(shape[channel_axes:])
        self.format = f"{codec.name} with a scale for each {self.run}" if codec.has_scales else codec.name

    def forward(
        self, weight: Tensor, bias: Tensor | None = None, input_grid: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.adjusted(weight, bias)
        return self.rounded(weight), bias

    def rounded(self, weight: Tensor) -> Tensor:
        return fake_encoded(weight, self._codec, self.run, self._enabled)

    def _extra_state(self) -> dict[str, Array]:
        return super()._extra_state() | {"format": np.frombuffer(self.format.encode().ljust(48), np.uint8)}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        if (saved := state["format"].tobytes().decode(errors="replace").strip()) != self.format:
            raise MinqatError(f"The state has a weight of {saved}, where this model's is {self.format}. {SAME_RECIPE}")
        super()._load_extra_state(state)


Quantizer = FakeQuantize | WeightQuantizer | FormatQuantizer
