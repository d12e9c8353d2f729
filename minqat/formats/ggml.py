"""ggml's block formats. Each block's scale follows from its values by ggml's own rule."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from minqat.core.op import Array, Spec
from minqat.core.tensor import Tensor, call
from minqat.formats.arrays import pieces, refuse, run_op, spans
from minqat.formats.format import BlockedFormat, Parts
from minqat.formats.granularity import Granularity
from minqat.formats.qparams import QParams
from minqat.ops.blocks import BLOCK, BlockLayout, block_header, stored_codes


@dataclass(frozen=True)
class BlockFormat(BlockedFormat):
    layout: BlockLayout

    @property
    def symmetric(self) -> bool:
        return not self.layout.has_minimum

    @property
    def limits(self) -> tuple[int, int]:
        return (-127, 127) if self.bits == 8 else (0, 2**self.bits - 1)

    @property
    def block(self) -> int:
        return BLOCK

    def _stored_span(self, span: slice) -> slice:
        return slice(span.start // BLOCK * self.layout.nbytes, span.stop // BLOCK * self.layout.nbytes)

    def specs(self, granularity: Granularity) -> dict[str, Spec]:
        *rows, blocks = granularity.scale_shape
        return {"data": Spec((*rows, blocks * self.layout.nbytes), np.dtype(np.uint8))}

    def encode(self, values: Array, granularity: Granularity, qparams: QParams | None) -> Parts:
        if not values.size:
            refuse(values)
        encode = functools.partial(run_op, "encode_blocks", work=values.size, format=self.name)
        if values.dtype == np.float32 or values.dtype.name == "bfloat16":  # which the op reads as they are
            data = encode(np.require(values, requirements=["C", "A"]))
        else:
            data = np.empty(*self.specs(granularity)["data"])
            for span, piece in pieces(values):
                data.reshape(-1)[self._stored_span(span)] = encode(piece)
        if not np.isfinite(block_header(data, self.layout)[0]).all():
            kept = "scale or minimum" if self.layout.has_minimum else "scale"
            peak = max(np.abs(piece).max() for _, piece in pieces(values))
            refuse(values, f"With values up to {peak:.6g}, a {self.name} block's {kept} overflows float16.")
        return {"data": data}

    def decode(self, parts: Parts, granularity: Granularity) -> Iterator[tuple[slice, Array]]:
        for span in spans(granularity.size):
            blocks = parts["data"].reshape(-1)[self._stored_span(span)]
            yield span, run_op("decode_blocks", blocks, work=granularity.size, format=self.name)

    def fake_quantize(self, rows: Tensor, grid: Tensor | None, enabled: Tensor) -> Tensor:
        return call("fake_blocks", rows, enabled, format=self.name)

    def codes(self, parts: Parts, granularity: Granularity) -> Array:
        return stored_codes(parts["data"], self.layout).reshape(granularity.shape)

    def scale(self, parts: Parts, granularity: Granularity) -> Array:
        return block_header(parts["data"], self.layout)[0].astype(np.float32).reshape(granularity.scale_shape)

    def zero_point(self, parts: Parts, granularity: Granularity) -> Array:
        return np.full(granularity.scale_shape, self.layout.zero_point, np.int32)
