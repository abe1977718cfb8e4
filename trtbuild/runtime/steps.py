"""What the runner asks of each piece of GPU work."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from trtbuild.gpu.driver import Stream
from trtbuild.runtime.memory import Memory
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Shape


@dataclass(slots=True)
class Call:
    """What the host knows about one call so far."""

    profile: int
    shapes: dict[str, Shape]
    contents: Feed = field(default_factory=dict)
    """Of the tensors that are on the host."""


class Binding(Protocol):
    """A step made ready for one set of shapes. It can be made ready again for another."""

    capturable: bool

    def prepare(self, call: Call, memory: Memory) -> None:
        """Add the outputs' shapes to `call`, and reserve memory."""

    def enqueue(self, memory: Memory, stream: Stream) -> None: ...

    def finish(self, call: Call, memory: Memory) -> None:
        """Add the shapes that only running could tell."""


class Step(Protocol):
    inputs: list[str]
    host_inputs: list[str]
    """The inputs whose contents it reads on the host."""
    outputs: dict[str, np.dtype[Any]]
    waits: bool
    """Whether the host must wait for it before it knows the outputs' shapes."""

    def bind(self) -> Binding: ...

    def close(self) -> None: ...
