"""MXFP4 as ggml rounds and stores it, byte for byte, which is not quite as the OCP's specification does.

A block is its E8M0 scale and then 16 bytes, of which byte j holds elements j and j + 16.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import Array, Spec
from minqat.core.tensor import Tensor
from minqat.formats.arrays import block_peaks, pieces, refuse, spans
from minqat.formats.format import BlockedFormat, Parts, scaled
from minqat.formats.granularity import Granularity
from minqat.formats.qparams import QParams
from minqat.io.safetensors import numpy_dtype
from minqat.ops.blocks import BLOCK

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_ELEMENTS = np.concatenate([_MAGNITUDES, 0 - _MAGNITUDES])  # by their bits. ggml has no -0
_TIES = (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2
_SIGN, _BIAS, _BLOCK_BYTES = 8, 127, 1 + BLOCK // 2


@np.errstate(divide="ignore")
def _encoded(blocks: Array, peaks: Array) -> Array:
    # ggml's logarithm is a float32, so a peak a few steps under a power of two counts as that power.
    powers = np.floor(np.log2(peaks, dtype=np.float64).astype(np.float32))[:, None]
    exponents = np.maximum(powers - 2, -_BIAS).astype(np.int32)
    magnitudes, codes = np.abs(blocks) * np.ldexp(np.float32(1), -exponents), np.zeros(blocks.shape, np.uint8)
    for tie in _TIES:  # a tie goes towards zero
        codes += magnitudes > tie
    codes[powers[:, 0] == 128] = np.minimum(codes[powers[:, 0] == 128], 5)  # the next code would be beyond float32
    codes |= ((blocks < 0) & (codes > 0)) * np.uint8(_SIGN)
    return np.hstack([(exponents + _BIAS).astype(np.uint8), codes[:, :16] | codes[:, 16:] << 4])


def _patterns(blocks: Array) -> Array:
    return np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])


@dataclass(frozen=True)
class GgmlMxfp4(BlockedFormat):
    @property
    def block(self) -> int:
        return BLOCK

    @property
    def limits(self) -> tuple[int, int]:
        return -6, 6

    def specs(self, granularity: Granularity) -> dict[str, Spec]:
        *rows, blocks = granularity.scale_shape
        return {"data": Spec((*rows, blocks * _BLOCK_BYTES), np.dtype(np.uint8))}

    def encode(self, values: Array, granularity: Granularity, qparams: QParams | None) -> Parts:
        if not values.size or not np.isfinite(peaks := block_peaks(values, BLOCK)).all():
            refuse(values)
        data = np.empty(*self.specs(granularity)["data"])
        for span, piece in pieces(values):
            blocks = self._blocks_of(span)
            data.reshape(-1, _BLOCK_BYTES)[blocks] = _encoded(piece.reshape(-1, BLOCK), peaks[blocks])
        return {"data": data}

    def decode(self, parts: Parts, granularity: Granularity) -> Iterator[tuple[slice, Array]]:
        data, scales = parts["data"].reshape(-1, _BLOCK_BYTES), self.scale(parts, granularity).reshape(-1, 1)
        for span in spans(granularity.size):
            blocks = self._blocks_of(span)
            yield span, scaled(_ELEMENTS.take(_patterns(data[blocks])), scales[blocks]).ravel()

    def fake_quantize(self, rows: Tensor, grid: Tensor | None, enabled: Tensor) -> Tensor:
        raise MinqatError(f"{self.name} is only for storing. Train with mxfp4, which differs from it only at ties.")

    def codes(self, parts: Parts, granularity: Granularity) -> Array:
        import ml_dtypes  # here, so that `import minqat` does not load it

        patterns = _patterns(parts["data"].reshape(-1, _BLOCK_BYTES))
        return patterns.view(ml_dtypes.float4_e2m1fn).reshape(granularity.shape)

    def scale(self, parts: Parts, granularity: Granularity) -> Array:
        return parts["data"][..., ::_BLOCK_BYTES].view(numpy_dtype("F8_E8M0")).astype(np.float32)
