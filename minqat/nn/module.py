"""Modules: objects that hold parameters and name the ops that they call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.device import CPU, Device
from minqat.core.errors import MinqatError, require_type
from minqat.core.op import Array
from minqat.core.tape import context, setting
from minqat.core.tensor import State, Tensor
from minqat.io.files import PathLike
from minqat.io.safetensors import load_tensors, save_tensors
from minqat.runtime.recompute import checkpoint

_generator = np.random.default_rng(0)


def manual_seed(seed: int) -> None:
    """Seed the initial weights and the dropout of the modules that are built from now on. The default is 0."""
    global _generator
    _generator = np.random.default_rng(seed)


def generator() -> np.random.Generator:
    return _generator


class Parameter(Tensor):
    """A tensor that training changes."""

    def __init__(self, values: ArrayLike) -> None:
        super().__init__(np.asarray(values, np.float32), requires_grad=True)


def _joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


class Module:
    """Subclass this and write `forward`. Tensors and modules in attributes, lists and dicts are found."""

    training = True
    checkpointed = False  # whether its calls go through `checkpoint`
    wide_scopes: tuple[str, ...] = ()  # children whose activations `prepare` keeps at 16 bits
    input_names: tuple[str, ...] = ()  # what `convert` calls the inputs, if not input.0, input.1 and so on
    _device = CPU
    _growing_state: tuple[str, ...] = ()  # entries of `_extra_state` whose shape is not fixed

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method.")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        paths = context.paths or {id(module): path for path, module in self.named_modules().items()}
        inputs = tuple(Tensor(x, device=self.device) if isinstance(x, np.ndarray) else x for x in inputs)
        with setting(paths=paths, scope=paths.get(id(self), context.scope)):
            if self.checkpointed:
                return checkpoint(self.forward, *inputs, **options)
            return self.forward(*inputs, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sum(p.size for p in self.parameters()):,} parameters on {self.device})"

    def _members(self) -> Iterator[tuple[str, Any]]:
        pending = [entry for entry in reversed(vars(self).items()) if isinstance(entry[1], _SEARCHED)]
        while pending:
            name, value = pending.pop()
            if isinstance(value, (Module, Tensor)):
                yield name, value
            elif isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += [(_joined(name, key), item) for key, item in items][::-1]

    def named_modules(self) -> dict[str, Module]:
        """This module, at the path "", and all below it. A shared one is listed once."""
        found: dict[int, tuple[str, Module]] = {}
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            path, module = pending.pop()
            if id(module) not in found:
                found[id(module)] = path, module
                pending += [(_joined(path, n), m) for n, m in module._members() if isinstance(m, Module)][::-1]
        return dict(found.values())

    def _tensors(self) -> dict[str, Tensor]:
        found: dict[int, tuple[str, Tensor]] = {}
        for path, module in self.named_modules().items():
            for name, value in module._members():
                if isinstance(value, Tensor) and not isinstance(value, State) and value.node is None:
                    found.setdefault(id(value), (_joined(path, name), value))
        return dict(found.values())

    def named_parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._tensors().items() if tensor.requires_grad}

    def parameters(self) -> list[Tensor]:
        return list(self.named_parameters().values())

    @property
    def device(self) -> Device:
        return next((tensor.device for tensor in self._tensors().values()), self._device)

    def to(self, device: str | Device, dtype: DTypeLike | None = None) -> Self:
        """Move in place. `dtype=np.float64`, on the `numpy` device, is for gradient checks."""
        device = Device.parse(device)
        if (
            dtype is not None
            and np.dtype(dtype) != np.float32
            and (np.dtype(dtype).name, device.kind) != ("float64", "numpy")
        ):
            raise MinqatError(f"Device {device} cannot hold {np.dtype(dtype)}. Only numpy has float64.")
        for tensor in self._tensors().values():
            if tensor.device != device or dtype is not None:
                tensor.relocate(device, dtype if tensor.dtype.kind == "f" else None)
        for module in self.named_modules().values():
            module._device = device
        return self

    def train(self, mode: bool = True) -> Self:
        for module in self.named_modules().values():
            module.training = mode
            module._set_switches()
        return self

    def eval(self) -> Self:
        """Turn dropout off, and stop observers from learning. Quantization goes on."""
        return self.train(False)

    def _set_switches(self) -> None:
        """Copy the mode into the `State` tensors that graphs read."""

    def _extra_state(self) -> dict[str, Array]:
        """What must be saved besides tensors, so that training goes on as if it had never stopped."""
        return {}

    def _load_extra_state(self, state: Mapping[str, Array]) -> None:
        pass

    def state_dict(self) -> dict[str, Array]:
        state = {name: tensor.numpy() for name, tensor in self._tensors().items()}
        for path, module in self.named_modules().items():
            state.update((_joined(path, name), np.array(value)) for name, value in module._extra_state().items())
        return state

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Load all of a state or, if it does not fit this module, none of it."""
        require_type(state, Mapping, "load_state reads a file. load_state_dict takes what state_dict gives")
        own, arrays = self.state_dict(), {name: np.asarray(value) for name, value in state.items()}
        for problem, names in (("lacks", own.keys() - arrays.keys()), ("has unknown", arrays.keys() - own.keys())):
            if names:
                raise MinqatError(f"The state {problem} entries: {', '.join(sorted(names)[:5])}.")
        growing = {_joined(path, name) for path, part in self.named_modules().items() for name in part._growing_state}
        for name, array in arrays.items():
            if array.shape != own[name].shape and name not in growing:
                raise MinqatError(f"{name} has shape {array.shape} in the state, but {own[name].shape} here.")
        try:
            self._load(arrays)
        except MinqatError:
            self._load(own)
            raise

    def _load(self, state: Mapping[str, Array]) -> None:
        for name, tensor in self._tensors().items():
            tensor.assign(state[name])
        for path, module in self.named_modules().items():
            module._load_extra_state({name: state[_joined(path, name)] for name in module._extra_state()})

    def save_state(self, path: PathLike) -> None:
        """Write `state_dict()` as a safetensors file."""
        save_tensors(path, self.state_dict())

    def load_state(self, path: PathLike) -> None:
        self.load_state_dict(load_tensors(path)[0])


_SEARCHED = Module, Tensor, list, tuple, dict
