"""PyTorch on the same card: its ways to run a training step, and the rates that its libraries reach."""

import copy
import functools

import torch
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize, disable_observer

from benchmarks.gpu.timing import median_ms

DEVICE = "cuda"
_WARM_UP_STEPS = 3


class PlainFakeQuantize(torch.nn.Module):
    """A calibrated fused fake quantizer, in plain tensor operations.

    The fused one is opaque to `torch.compile`, and may wait for the GPU, which a CUDA graph forbids. This one can be
    captured, and fused into its neighbours.
    """

    def __init__(self, fused):
        super().__init__()
        observer = fused.activation_post_process
        self.qmin, self.qmax, self.rate = observer.quant_min, observer.quant_max, observer.averaging_constant
        self.by_channel, self.symmetric = fused.is_per_channel, fused.is_symmetric_quant
        self.observing = bool(fused.observer_enabled)
        self.register_buffer("low", observer.min_val.clone().reshape(-1))
        self.register_buffer("high", observer.max_val.clone().reshape(-1))

    def forward(self, x):
        low, high = self.low, self.high
        if self.observing:
            seen = x.detach().flatten(1).aminmax(dim=1) if self.by_channel else x.detach().aminmax()
            low, high = low.lerp(seen[0], self.rate), high.lerp(seen[1], self.rate)
            self.low.copy_(low), self.high.copy_(high)
        shape = -1, *[1] * (x.ndim - 1)
        low, high = low.clamp(max=0).view(shape), high.clamp(min=0).view(shape)
        if self.symmetric:
            scale, zero_point = torch.maximum(low / self.qmin, high / self.qmax).clamp(min=1e-12), 0
        else:
            scale = ((high - low) / (self.qmax - self.qmin)).clamp(min=1e-12)
            zero_point = self.qmin - (low / scale).round()
        codes = (x.detach() / scale).round() + zero_point
        kept = codes.clamp(self.qmin, self.qmax)
        return (kept - zero_point) * scale + (x - x.detach()) * (kept == codes)  # the straight-through estimator


def with_plain_quantizers(model):
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):  # named_children would skip a second name of one module
            if isinstance(child, FusedMovingAvgObsFakeQuantize):
                setattr(parent, name, PlainFakeQuantize(child))
    return model


class Step:
    """Like ours, it takes a batch from the host, and returns the loss to it."""

    def __init__(self, model, loss, batch, clip_norm, compiled):
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.Adam(self._parameters, 1e-4, fused=True, capturable=DEVICE == "cuda")
        self._loss, self._clip_norm = functools.partial(loss, model), clip_norm
        if compiled:
            self._loss = torch.compile(self._loss, dynamic=False)
        self._batch, self._inputs = batch, [torch.empty_like(tensor, device=DEVICE) for tensor in batch]

    def _train(self):
        self._optimizer.zero_grad()
        loss = self._loss(*self._inputs)
        loss.backward()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip_norm, foreach=True)
        self._optimizer.step()
        return loss.detach()

    def _upload(self):
        for target, source in zip(self._inputs, self._batch):
            target.copy_(source, non_blocking=True)

    def __call__(self):
        self._upload()
        return self._train().item()

    def captured(self):
        """The same step, with its update, as one CUDA graph."""
        self._upload()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_STEPS):
                self._train()
            # A capture that fails can spoil later ones, so first see whether the step waits for the GPU.
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._train()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side)
        self._optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = self._train()

        def replay():
            self._upload()
            graph.replay()
            return loss.item()

        return replay


def ways(model, loss, batch, *, clip_norm=None, observing=True):
    """A function for each way to take a step of `loss(model, *batch)`, by name. It says which ways fail, and why."""
    torch.compiler.reset()
    torch.backends.cudnn.benchmark = True
    model = model.to(DEVICE)
    with torch.no_grad():
        loss(model, *[tensor.to(DEVICE) for tensor in batch])  # which calibrates the quantizers
    if not observing:
        model.apply(disable_observer)

    def step(plain, compiled):
        twin = with_plain_quantizers(model) if plain else copy.deepcopy(model)
        return Step(twin.to(DEVICE), loss, batch, clip_norm, compiled)  # `to` also lays an LSTM's weights out for cuDNN

    makers = {
        "eager": lambda: step(False, False),
        "CUDA graph": lambda: step(False, False).captured(),
        "torch.compile": lambda: step(True, True),
        "torch.compile in a CUDA graph": lambda: step(True, True).captured(),
    }
    if any(isinstance(module, FusedMovingAvgObsFakeQuantize) for module in model.modules()):
        makers["CUDA graph, plain quantizers"] = lambda: step(True, False).captured()
    found = {}
    for name, make in makers.items():
        try:
            function = make()
            if not abs(function()) < torch.inf:
                raise FloatingPointError("The loss is not finite.")
            found[name] = function
        except Exception as error:  # whatever PyTorch raises, the other ways still count
            print(f"  PyTorch, {name}: did not run. {type(error).__name__}: {str(error).strip():.200}", flush=True)
    return found


@functools.cache
def best_teraops(kind, size=8192):
    """Of cuBLAS on large matrices, of "float32" without TF32, or of "int8" on the tensor cores."""
    a, b = torch.randint(-128, 128, (2, size, size), device=DEVICE).to(getattr(torch, kind))
    multiply = torch._int_mm if kind == "int8" else torch.mm
    (ms,) = median_ms(lambda: ([multiply(a, b.T) for _ in range(4)], torch.cuda.synchronize()), calls=1)
    return 4 * 2e-9 * size**3 / ms
