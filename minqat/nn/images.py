"""Layers for images, which are (batch, channels, height, width), with PyTorch's shapes and defaults."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from minqat.core.errors import MinqatError, require_positive
from minqat.core.op import Array
from minqat.core.reports import Summaries, depends_on, report
from minqat.core.tensor import State, Tensor, call, call_all
from minqat.nn.layers import require_weights_fit, uniform_parameter
from minqat.nn.module import Module, Parameter
from minqat.ops.images import Pair

Sizes = int | Sequence[int]  # one for both, or (height, width)


def _pair(name: str, sizes: Sizes, least: int = 1) -> Pair:
    both = np.asarray(sizes)
    if both.shape not in ((), (2,)) or both.dtype.kind not in "iu" or both.min() < least:
        raise MinqatError(f"{name} must be a whole number of at least {least}, or a pair of them, not {sizes!r}.")
    height, width = np.broadcast_to(both, 2).tolist()
    return height, width


class _Windowed(Module):
    def __init__(self, kernel_size: Sizes, stride: Sizes, padding: Sizes) -> None:
        self.kernel_size, self.stride = _pair("kernel_size", kernel_size), _pair("stride", stride)
        self.padding = _pair("padding", padding, least=0)

    def _patches(self, x: Tensor, edge: bool = False) -> Tensor:
        return call("patches", x, kernel=self.kernel_size, stride=self.stride, padding=self.padding, edge=edge)


def _channels_first(x: Tensor) -> Tensor:
    return x.transpose(0, 3, 1, 2)


class Conv2d(_Windowed):
    """A linear layer on each window. The weight is (outputs, inputs / groups, *kernel_size); padding is zero."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        *,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        require_positive(inputs=inputs, outputs=outputs, groups=groups)
        if inputs % groups or outputs % groups:
            raise MinqatError(f"{groups} groups must divide both the {inputs} inputs and the {outputs} outputs.")
        super().__init__(kernel_size, stride, padding)
        shape = (inputs // groups, *self.kernel_size)
        self.groups, self.weight = groups, uniform_parameter(math.prod(shape), outputs, *shape)
        self.bias = uniform_parameter(math.prod(shape), outputs) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        windows, inputs = self._patches(x), self.weight.shape[1] * self.groups
        if x.shape[1] != inputs:
            raise MinqatError(f"This Conv2d takes (batch, {inputs}, height, width), not {x.shape}.")
        places, outputs, width = windows.shape[:3], len(self.weight), math.prod(self.weight.shape[1:])
        if self.groups == 1:
            return _channels_first(
                call("linear", windows.reshape(*places, width), self.weight.reshape(outputs, width), self.bias)
            )
        bias = None if self.bias is None else self.bias.reshape(self.groups, -1)
        rows, weight = windows.reshape(*places, self.groups, width), self.weight.reshape(self.groups, -1, width)
        return _channels_first(call("grouped_linear", rows, weight, bias).reshape(*places, outputs))


class _Pool(_Windowed):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding)
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size)):
            raise MinqatError(f"The padding {self.padding} must be at most half the window {self.kernel_size}.")


class MaxPool2d(_Pool):
    """Each window's largest value, which is never the padding. The stride defaults to the window's size."""

    def forward(self, x: Tensor) -> Tensor:
        return _channels_first(call("row_max", self._patches(x, edge=True)))


class AvgPool2d(_Pool):
    """Each window's mean, in which padding counts as zero. The stride defaults to the window's size."""

    def forward(self, x: Tensor) -> Tensor:
        return _channels_first(self._patches(x).mean(-1))


class Flatten(Module):
    """Each sample as one vector."""

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), math.prod(x.shape[1:]))


class BatchNorm(Module):
    """Normalises each index of axis 1: by the batch's mean and variance in training, by running ones in eval.

    It couples a batch's samples, so a plan that holds it is never split into micro-batches. `prepare` folds it,
    with the running statistics, into the layer before it, and the prepared model is split like any other.
    """

    _optional_state = ("num_batches_tracked",)  # PyTorch's, which it needs only for a momentum of None

    def __init__(self, channels: int, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        require_positive(channels=channels)
        require_weights_fit(channels)
        if not (epsilon > 0 and 0 <= momentum <= 1):
            raise MinqatError(f"epsilon must be positive and momentum from 0 to 1, not {epsilon} and {momentum}.")
        self.weight, self.bias = Parameter(np.ones(channels)), Parameter(np.zeros(channels))
        self.epsilon, self.momentum = epsilon, momentum
        self._running, self._training = State([np.zeros(channels), np.ones(channels)]), State(1)

    def forward(self, x: Tensor) -> Tensor:
        inputs = x, self.weight, self.bias, self._running, self._training
        y, moments = call_all("batch_norm", *inputs, epsilon=self.epsilon)
        if x.size < 2 * len(self.weight):
            depends_on("the mode of a BatchNorm", functools.partial(getattr, self, "training"))
            if self.training:
                raise MinqatError("BatchNorm cannot train on one value a channel. Use a larger batch, or call eval().")
        report(self, moments, State(x.size // len(self.weight)))
        return y

    @property
    def listening(self) -> bool:
        return self.training

    def update(self, calls: Sequence[Summaries]) -> None:
        for summaries in filter(None, calls):
            self._follow(*summaries)

    def _follow(self, moments: Array, count: Array) -> None:
        mean, variance = moments
        if not np.isfinite(moments).all():
            raise MinqatError("The input of BatchNorm holds NaN or infinity. Its statistics were not changed.")
        unbiased = np.stack([mean, variance * count / (count - 1)])
        self._running.data += self.momentum * (unbiased - self._running.data)

    def _set_switches(self) -> None:
        self._training.switch(self.training)

    def _extra_state(self) -> dict[str, Array]:
        return dict(zip(("running_mean", "running_var"), self._running.data))

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        self._running.assign([state["running_mean"], state["running_var"]])
