"""The parts of an op's record that passes read, so that no pass needs to know an op by its name."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from minqat.core.tape import Node


class Builtin(enum.Enum):
    VIEW = "the result is the input's memory, in another shape"
    TRANSFER = "the result is a copy on the device that the attrs name"
    ALL_REDUCE = "the result combines the input over the micro-batches. With only one, it is a view"


class Part(enum.Enum):
    """How to get a tensor of the whole batch from the same tensor of each of its equal micro-batches."""

    SHARED = "take any one: it does not depend on the batch"
    ROWS = "join them along axis 0"
    MEAN = "average them"
    SUM = "add them"
    MAXIMUM = "take the largest"


# From a node, and the part that each of its inputs is, to the part that its outputs are. None if they are no part
# of the whole batch's, because the node mixes samples. An absent input counts as shared.
BatchRule: TypeAlias = Callable[[Node, Sequence[Part]], Part | None]


@dataclass(frozen=True)
class Site:
    """A place where the integer model rounds. An op takes one grid for each, after its other inputs."""

    name: str
    fraction_bits: int | None = None  # a fixed int16 format such as Q0.15, which needs no observer
    wide: bool = False  # 16 bits and symmetric, whatever the recipe says
    before: int | None = None  # the output that holds the values before rounding, for the observer
    after: int | None = None  # the output that lies on this grid


@dataclass(frozen=True)
class Role:
    """What `prepare` and `convert` need to know about an op."""

    # rounds: the result needs a grid of its own. moves: it commutes with rounding, as slicing and ReLU
    # do. vanishes: it is the identity in the integer model. hides: it masks the scores of the softmax after it.
    kind: Literal["rounds", "moves", "vanishes", "hides"] = "rounds"
    rectifies: bool = False  # a move that is a ReLU, which a grid can do by clamping at its zero point
    clips: bool = False  # a move whose limits need not lie on its input's grid, so that its result is rounded again
    enters_images: bool = False  # the move into a layer for images, whose input is rounded before it
    pins: bool = False  # a move onto a grid that came with the model, and that takes the place of an observed one
    is_mask: bool = False  # its result is a mask. That, and all that is made of masks alone, gets 16 bits
    weight: int | None = None  # which input is the weight
    bias: int | None = None
    divisor: int | None = None  # which input is a divisor. If that is rounded to zero, it counts as one step
    channel_axes: int = 1  # how many of the weight's leading axes count output channels
    sites: tuple[Site, ...] = ()
    result: Site | None = None  # a result with a fixed format
    wide_inputs: tuple[int, ...] = ()  # inputs that need 16 bits
    grouped_inputs: tuple[int, ...] = ()  # inputs that may have a grid for each index of axis -2
    grouped_result: Literal["never", "like inputs", "always"] = "never"  # when the result has such grids
