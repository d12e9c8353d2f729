"""Optimizers, and the cosine schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from minqat.core.errors import MinqatError, NotFiniteError, require_type
from minqat.core.op import Array
from minqat.core.tape import no_grad
from minqat.core.tensor import State, Tensor, call
from minqat.runtime.interrupts import uninterrupted

Schedule = Callable[[int], float]


def cosine_schedule(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0) -> Schedule:
    """A learning rate that climbs to `peak` over `warmup` steps, then falls to `final` at `steps`."""

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        progress = min(1, (step - warmup) / max(1, steps - warmup))
        return final + (peak - final) * (1 + math.cos(math.pi * progress)) / 2

    return rate


class Optimizer:
    """`lr` is a number or a function of the step, and may be changed at any time.

    With `clip_norm`, gradients are scaled down together whenever their joint norm is above it.
    """

    _op: str
    _moment_names: tuple[str, ...]

    def __init__(self, parameters: Iterable[Tensor], lr: float | Schedule, clip_norm: float | None) -> None:
        wanted = "An optimizer's first argument must be tensors, as model.parameters() gives them"
        require_type(parameters, Iterable, wanted)
        self.parameters = list({id(parameter): parameter for parameter in parameters}.values())
        for parameter in self.parameters:
            require_type(parameter, Tensor, wanted)
        if not self.parameters:
            raise MinqatError("The optimizer was given no parameters.")
        self.lr, self.clip_norm, self.steps = lr, clip_norm, 0
        self._moments = [
            [Tensor(np.zeros(p.shape, p.dtype), device=p.device) for _ in self._moment_names] for p in self.parameters
        ]
        self._max_norm, self._live_settings = State(0), State(self._settings(0))
        self.begin_step()

    def _settings(self, rate: float) -> Sequence[float]:
        """The numbers that the update op reads at this step."""
        raise NotImplementedError

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def step(self) -> None:
        """Update the parameters from their `.grad`."""
        self.begin_step()
        with uninterrupted():
            factor = self.apply({p.key: p.grad for p in self.parameters if p.grad is not None})
            self.end_step(factor.item())

    def begin_step(self) -> None:
        rate = self.lr(self.steps) if callable(self.lr) else self.lr
        if not 0 <= rate < math.inf:
            raise MinqatError(f"The learning rate must be finite and not negative, but is {rate}.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise MinqatError(f"clip_norm must be positive, not {self.clip_norm}.")
        self._live_settings.assign(self._settings(rate))
        self._max_norm.assign(self.clip_norm or math.inf)
        for parameter, moments in zip(self.parameters, self._moments):
            for moment in moments if moments[0].device != parameter.device else ():
                moment.relocate(parameter.device)

    def apply(self, gradients: Mapping[object, Tensor], loss: Tensor | None = None) -> Tensor:
        """The ops of a step, given gradients by parameter key. Returns the clipping factor."""
        updates = [(p, m, gradients[p.key]) for p, m in zip(self.parameters, self._moments) if p.key in gradients]
        updates = [each for each in updates if each[0].size]
        if not updates:
            raise MinqatError("No parameter of this optimizer has a gradient. Does the loss use its model?")
        with no_grad():
            factor = call("clip_factor", self._max_norm, loss, *[gradient for _, _, gradient in updates])
            for parameter, moments, gradient in updates:
                call(self._op, parameter, *moments, gradient, factor, self._live_settings)
        return factor

    def end_step(self, factor: float) -> None:
        if math.isnan(factor):
            raise NotFiniteError(f"A gradient is not finite at step {self.steps + 1}. No weight was changed.")
        self.steps += 1

    def _named_moments(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": moment
            for index, moments in enumerate(self._moments)
            for name, moment in zip(self._moment_names, moments)
        }

    def state_dict(self) -> dict[str, Array]:
        return {"steps": np.array(self.steps), **{name: m.numpy() for name, m in self._named_moments().items()}}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        moments = self._named_moments()
        if {name: np.shape(v) for name, v in state.items()} != {"steps": ()} | {n: m.shape for n, m in moments.items()}:
            raise MinqatError("The state is from another kind of optimizer, or for other parameters.")
        self.steps = int(state["steps"])
        for name, moment in moments.items():
            moment.assign(state[name])


class SGD(Optimizer):
    _op, _moment_names = "sgd", ("velocity",)

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float | Schedule = 1e-2,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        self.momentum, self.weight_decay = momentum, weight_decay
        super().__init__(parameters, lr, clip_norm)

    def _settings(self, rate: float) -> Sequence[float]:
        return rate, self.weight_decay, self.momentum


class Adam(Optimizer):
    """Weight decay is decoupled from the gradient, as in AdamW."""

    _op, _moment_names = "adam", ("mean", "square")
    _default_weight_decay = 0.0

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas) or not epsilon > 0:
            raise MinqatError(f"betas must be in [0, 1) and epsilon positive, not {betas} and {epsilon}.")
        self.betas, self.epsilon = betas, epsilon
        self.weight_decay = self._default_weight_decay if weight_decay is None else weight_decay
        super().__init__(parameters, lr, clip_norm)

    def _settings(self, rate: float) -> Sequence[float]:
        corrections = [1 / (1 - beta ** (self.steps + 1)) for beta in self.betas]
        return rate, self.weight_decay, *[1 - beta for beta in self.betas], self.epsilon, *corrections


class AdamW(Adam):
    """Adam with a weight decay of 0.01 by default."""

    _default_weight_decay = 0.01
