"""MX and NVFP4 against torchao and the gguf package, on every matrix of published checkpoints, on one thread.

python benchmarks/microscaling.py [MODEL ...]      needs torch, torchao, gguf and huggingface_hub
"""

import sys
import time

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import minqat as mq
from minqat.formats.packing import unpack

MODELS = ["timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


def peers_bytes(x: np.ndarray, format: str) -> list[np.ndarray]:
    """The data, and then any scales."""
    if format == "mxfp4_ggml":
        return [gguf.quantize(x, gguf.GGMLQuantizationType.MXFP4)]
    tensor = torch.from_numpy(x)
    if format == "nvfp4":
        scales, data = nvfp4_quantize(tensor, 16, per_tensor_amax_to_scale(tensor.abs().max()))
    else:
        scales, data = to_mx(tensor, ELEMENTS[format], 32)
    return [part.view(torch.uint8).numpy() for part in (data, scales)]


def compare(matrices: list[np.ndarray], format: str) -> None:
    ours = theirs = noise = signal = differing = 0.0
    for x in matrices:
        start = time.perf_counter()
        q = mq.quantize(x, format=format)
        middle = time.perf_counter()
        expected = [] if format == "mxint8" else peers_bytes(x, format)
        ours, theirs = ours + middle - start, theirs + time.perf_counter() - middle
        data = unpack(q.data.ravel(), 6, x.shape, signed=False) if q.bits == 6 else q.data
        differing += sum((a.view(np.uint8) != b).sum() for a, b in zip((data, q.parts.get("scale")), expected))
        noise, signal = noise + np.square(q.dequantize() - x).sum(dtype=float), signal + np.square(x).sum(dtype=float)
    peer = f", the peer {theirs:.2f} s, {differing:.0f} bytes differ" if expected else ""
    print(f"  {format}: relative error {np.sqrt(noise / signal):.2%}, {ours:.2f} s{peer}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model in sys.argv[1:] or MODELS:
        tensors = load_file(hf_hub_download(model, "model.safetensors")).values()
        matrices = [x.reshape(len(x), -1).astype(np.float32) for x in tensors if x.ndim > 1 and x.dtype.kind != "i"]
        matrices = [x for x in matrices if x.shape[1] % 32 == 0]
        size = sum(x.size for x in matrices)
        print(f"{model}: {len(matrices)} matrices, {size:,} values")
        for format in (*ELEMENTS, "mxint8", "nvfp4", "mxfp4_ggml"):
            compare(matrices, format)
        apart = sum(
            (mq.fake_quantize(x, format="mxfp4") != mq.fake_quantize(x, format="mxfp4_ggml")).sum() for x in matrices
        )
        print(f"  mxfp4 and mxfp4_ggml differ in {apart:,} values, {apart / size:.3%}")
