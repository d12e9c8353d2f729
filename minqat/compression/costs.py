"""What an integer model costs: bytes, operations and memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minqat.export.c import workspace_bytes
from minqat.integer.contents import compression
from minqat.integer.model import IntegerModel
from minqat.integer.steps import Step, Steps


def _products(step: Step) -> int:
    """The multiplications of a layer's matrix products, for one sample."""
    op, out = step.layer.op, step.out
    if op in ("linear", "conv"):
        return out.size * step["weight"].shape[-1]
    if op in ("lstm", "gru"):
        return out.shape[1] * step["weight"].size
    if op in ("matmul", "weighted_sum"):
        return out.size * step.inputs[0].shape[-1]
    if op == "attention":
        (_, queries, width), keys = step.inputs[0].shape, step.inputs[1].shape[1]
        return queries * keys * (width + out.shape[-1] * (step["heads"] if step["shared_value"] else 1))
    return 0


def costs(model: IntegerModel) -> dict[str, int]:
    """For one sample. An operation is a multiplication with its addition."""
    return {"operations": sum(map(_products, Steps(model.network).steps)), "ram_bytes": workspace_bytes(model)}


def sizes(model: IntegerModel, file_bytes: int) -> dict[str, Any]:
    return compression(model, file_bytes) | costs(model)


def cost_line(facts: Mapping[str, Any]) -> str:
    ratio = f", {facts['compression_ratio']:.2f} times smaller than its float32 weights" if facts["float_bytes"] else ""
    return (
        f"Size: {facts['bytes']:,} bytes{ratio}. Operations: {facts['operations']:,} multiply-adds a sample. "
        f"RAM in C: {facts['ram_bytes']:,} bytes."
    )
