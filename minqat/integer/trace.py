"""What `IntegerModel.trace` returns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from minqat.core.op import Array
from minqat.integer.network import Network
from minqat.integer.ops.conv import split_window


class Trace(dict[str, Array]):
    """Codes by name. A convolution or pooling layer never stores its windows, but `<layer>.patches` lays them out."""

    def __init__(self, network: Network, codes: Iterable[tuple[str, Array]]) -> None:
        super().__init__(codes)
        self._network = network

    def __missing__(self, name: str) -> Array:
        """(batch, window rows, window columns, channels, taps). A maximum's padding repeats the image's edge."""
        values = list(self._network.values())
        for layer in self._network.layers:
            if layer.op in ("conv", "max_pool", "avg_pool"):
                source, grid = values[layer.inputs[0] or 0]
                if grid and source.replace("channels_last", "patches") == name:
                    images, (window, _) = self[source], split_window(layer.constants)
                    taps = window.gather(images, grid.zero_point[0])
                    if layer.op == "max_pool":
                        rows, columns = (
                            window.places(images.shape, at).clip(0, images.shape[1 + at] - 1) for at in (0, 1)
                        )
                        taps = images[:, rows[:, None, :, None], columns[None, :, None, :]]
                    return taps.reshape(len(images), *window.counts(images.shape), window.taps, -1).swapaxes(3, 4)
        raise KeyError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
