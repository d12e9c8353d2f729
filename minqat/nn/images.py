"""Layers for images, which are (batch, channels, height, width), with PyTorch's shapes and defaults."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError, require_positive
from minqat.core.op import Array
from minqat.core.reports import Summaries, depends_on, report
from minqat.core.tensor import State, Tensor, call, call_all
from minqat.nn.composite import amax, index_select
from minqat.nn.functional import concat
from minqat.nn.layers import require_weights_fit, uniform_parameter
from minqat.nn.module import Module, Parameter
from minqat.ops.windows import NO_MARGINS, Margins, Pair, Window

Sizes = int | Sequence[int]  # one for all axes, or one for each


class _Spatial(Module):
    """The ops take images with channels last. A sequence is an image that is one row high."""

    axes = 2

    def _pair(self, name: str, sizes: Sizes, least: int = 1) -> Pair:
        given = np.asarray(sizes)
        if given.shape not in ((), (self.axes,)) or given.dtype.kind not in "iu" or given.min() < least:
            several = ", or a pair of them" * (self.axes == 2)
            raise MinqatError(f"{name} must be a whole number of at least {least}{several}, not {sizes!r}.")
        height, width = [least, *np.broadcast_to(given, self.axes).tolist()][-2:]
        return height, width

    def _require_axes(self, x: Tensor) -> None:
        if x.ndim != self.axes + 2:
            layout = "height, width" if self.axes == 2 else "length"
            raise MinqatError(f"The input must be (batch, channels, {layout}), not {x.shape}.")

    def _enter(self, x: Tensor) -> Tensor:
        self._require_axes(x)
        return call("channels_last", x if self.axes == 2 else x[:, :, None], axes=(0, 2, 3, 1))

    def _leave(self, y: Tensor) -> Tensor:
        y = y.transpose(0, 3, 1, 2)
        return y if self.axes == 2 else y[:, :, 0]


class Conv2d(_Spatial):
    """A linear layer on each window. The weight is (outputs, inputs / groups, *kernel_size).

    `padding` is zeros: a size, "valid" for none, or "same" to keep the input's size. See `pad` for other kinds.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        *,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        require_positive(inputs=inputs, outputs=outputs, groups=groups)
        if inputs % groups or outputs % groups:
            raise MinqatError(f"{groups} groups must divide both the {inputs} inputs and the {outputs} outputs.")
        self.kernel_size, self.stride = self._pair("kernel_size", kernel_size), self._pair("stride", stride)
        self.dilation = self._pair("dilation", dilation)
        self._margins = self._margins_for(padding)
        self.padding = self._margins[:2]
        shape = (inputs // groups, *self.kernel_size[-self.axes :])
        self.groups, self.weight = groups, uniform_parameter(math.prod(shape), outputs, *shape)
        self.bias = uniform_parameter(math.prod(shape), outputs) if bias else None

    def _margins_for(self, padding: Sizes | str) -> Margins:
        if not isinstance(padding, str):
            above, left = self._pair("padding", padding, least=0)
            return above, left, above, left
        if padding != "valid" and (padding != "same" or self.stride != (1, 1)):
            raise MinqatError(f"padding must be a size, 'valid' or, with a stride of 1, 'same', not {padding!r}.")
        down, across = ((size - 1) * gap * (padding == "same") for size, gap in zip(self.kernel_size, self.dilation))
        return down // 2, across // 2, down - down // 2, across - across // 2

    def forward(self, x: Tensor) -> Tensor:
        images, inputs = self._enter(x), self.weight.shape[1] * self.groups
        if x.shape[1] != inputs:
            layout = "height, width" if self.axes == 2 else "length"
            raise MinqatError(f"This {type(self).__name__} takes (batch, {inputs}, {layout}), not {x.shape}.")
        window = Window(self.kernel_size, self.stride, self._margins, self.dilation)
        return self._leave(convolve(images, self.weight, self.bias, self.groups, window))


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, groups: int, window: Window) -> Tensor:
    """On images with channels last, with a weight in PyTorch's layout."""
    if groups == 1:
        return call("conv", images, weight.reshape(len(weight), -1), bias, **window._asdict())
    weight = weight.reshape(groups, len(weight) // groups, -1)
    return call("grouped_conv", images, weight, None if bias is None else bias.reshape(groups, -1), **window._asdict())


class Conv1d(Conv2d):
    """The same for (batch, channels, length)."""

    axes = 1


class _Pool(_Spatial):
    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size, self.padding = self._pair("kernel_size", kernel_size), self._pair("padding", padding, least=0)
        self.stride = self.kernel_size if stride is None else self._pair("stride", stride)
        self.dilation, self.ceil_mode = self._pair("dilation", dilation), ceil_mode
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size)):
            raise MinqatError(f"The padding {self.padding} must be at most half the window {self.kernel_size}.")

    def _window(self, images: Tensor) -> dict[str, Any]:
        window = Window(self.kernel_size, self.stride, (*self.padding, *self.padding), self.dilation)
        return (window.rounded_up(images.shape) if self.ceil_mode else window)._asdict()


class MaxPool2d(_Pool):
    """Each window's largest value, which is never the padding. The stride defaults to the window's size."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1, *,
        ceil_mode: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        images = self._enter(x)
        return self._leave(call("max_pool", images, **self._window(images)))


class AvgPool2d(_Pool):
    """Each window's mean, in which padding counts as zero. The stride defaults to the window's size."""

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        images, counted = self._enter(x), (*self.padding, *self.padding) if self.count_include_pad else NO_MARGINS
        return self._leave(call("avg_pool", images, counted=counted, **self._window(images)))


class MaxPool1d(MaxPool2d):
    axes = 1


class AvgPool1d(AvgPool2d):
    axes = 1


class AdaptiveAvgPool2d(_Spatial):
    """The means of as many windows as give `output_size`. With 1, that is each channel's mean."""

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = self._pair("output_size", output_size)[-self.axes :]

    def _reduce(self, x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
        return x.mean(axis, keepdims=True)

    def forward(self, x: Tensor) -> Tensor:
        self._require_axes(x)
        if max(self.output_size) == 1:
            return self._reduce(x, tuple(range(2, x.ndim)))
        for axis, count in enumerate(self.output_size, 2):
            edges = np.arange(count + 1) * x.shape[axis] / count
            spans = [slice(math.floor(start), math.ceil(stop)) for start, stop in itertools.pairwise(edges)]
            x = concat([self._reduce(x[(*[slice(None)] * axis, span)], axis) for span in spans], axis)
        return x


class AdaptiveMaxPool2d(AdaptiveAvgPool2d):
    """The same, with each window's largest value."""

    def _reduce(self, x: Tensor, axis: int | tuple[int, ...]) -> Tensor:
        return amax(x, axis, keepdims=True)


class AdaptiveAvgPool1d(AdaptiveAvgPool2d):
    axes = 1


class AdaptiveMaxPool1d(AdaptiveMaxPool2d):
    axes = 1


class Upsample(Module):
    """Resizes the axes after the channels to a `size`, or by a `scale_factor`, with each place's nearest value."""

    def __init__(self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None) -> None:
        if (size is None) == (scale_factor is None) or not np.min(scale_factor if size is None else size) > 0:  # type: ignore[arg-type]
            raise MinqatError("Give either a positive size or a positive scale_factor.")
        self.size, self.scale_factor = size, scale_factor

    def forward(self, x: Tensor) -> Tensor:
        old, given = np.array(x.shape[2:]), np.asarray(self.scale_factor if self.size is None else self.size)
        if not old.size or given.shape not in ((), old.shape):
            raise MinqatError(f"{given.tolist()} does not fit the axes after the channels of {x.shape}.")
        new = np.broadcast_to(old * given if self.size is None else given, old.shape).astype(int)
        steps = np.broadcast_to(1 / given if self.size is None else old / new, old.shape).astype(np.float32)
        for axis, (count, step) in enumerate(zip(new, steps), 2):
            nearest = (np.arange(count, dtype=np.float32) * step).astype(int)
            x = index_select(x, axis, np.minimum(nearest, x.shape[axis] - 1))
        return x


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
