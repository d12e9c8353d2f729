"""The RAM that a network's C source works in. It follows from the shapes alone."""

from __future__ import annotations

from collections.abc import Callable

from minqat.integer.fixed_point import CODE
from minqat.integer.steps import Step, Steps, Value
from minqat.runtime.arena import Arena

# The workspace has one array for each C type, so that no pointer is ever cast to another.
_MEMBERS = {"totals": ("int64_t", 8), "indices": ("int32_t", 4), "codes": ("int16_t", 2), "row": ("int16_t", 2)}

# By op: the member that a layer may use while it runs, and how many of its values.
_SCRATCH: dict[str, tuple[str, Callable[[Step], int]]] = {
    **dict.fromkeys(("linear", "conv", "gru"), ("row", lambda step: step["weight"].shape[-1])),  # of the weight
    **dict.fromkeys(("weighted_sum", "softmax"), ("totals", lambda step: step.out.shape[-1])),
    "attention": ("totals", lambda step: sum(step.inputs[2].shape[1:])),  # a score for each key, then a mixed value
    "lstm": ("row", lambda step: 5 * step.out.shape[-1]),  # a row of the weight, then the four gates
}


def scratch(step: Step) -> str:
    return f"work->{_SCRATCH[step.layer.op][0]}"


class Workspace:
    def __init__(self, steps: Steps) -> None:
        arena = Arena(steps.graph.nodes, (), steps.graph.outputs)
        counts = dict.fromkeys(_MEMBERS, 0) | {"codes": arena.nbytes // CODE.itemsize}
        self.places: dict[Value, str] = {}  # the address of each result, but for constants and reshapes
        for step in steps.steps:
            if step.layer.op in _SCRATCH:
                member, needed = _SCRATCH[step.layer.op]
                counts[member] = max(counts[member], needed(step))
            for value in () if step.layer.op in ("constant", "reshape") else step.outputs:
                if value.codes_grid is None:
                    self.places[value] = f"work->indices + {counts['indices']}"
                    counts["indices"] += value.size
                else:
                    self.places[value] = f"work->codes + {arena.offsets[value.tensor.key] // CODE.itemsize}"
        # A multiple of 8 bytes for each member leaves no padding, so the size is the same for every compiler.
        self._counts = {member: -(-count // 4) * 4 for member, count in counts.items() if count} or {"row": 4}

    @property
    def nbytes(self) -> int:
        return sum(count * _MEMBERS[member][1] for member, count in self._counts.items())

    def declarations(self) -> list[str]:
        return [f"{_MEMBERS[member][0]} {member}[{count}];" for member, count in self._counts.items()]
