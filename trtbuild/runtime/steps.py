"""What the runner asks of each piece of GPU work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from trtbuild.gpu.driver import Stream
from trtbuild.runtime.memory import Memory
from trtbuild.shapes import symbolic
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Shape


@dataclass(slots=True)
class Call:
    """What the host knows about one call so far."""

    profile: int
    shapes: dict[str, Shape]
    contents: Feed = field(default_factory=dict)
    """Of the tensors that are on the host."""


class HostSizes:
    """Lists of sizes that the host works out from what it knows of a call."""

    def __init__(self, encoded: Sequence[Sequence[Any]]) -> None:
        self._lists = [[*map(symbolic.decode, sizes)] for sizes in encoded]
        used = symbolic.symbols(size for sizes in self._lists for size in sizes)
        self.shapes_read = sorted({symbol.args[0] for symbol in used})
        self.contents_read = sorted({symbol.args[0] for symbol in used if symbol.op == "value"})

    def at(self, call: Call) -> list[list[int]]:
        def lookup(symbol: symbolic.Expr) -> int:
            name, index = symbol.args
            return int(
                (call.shapes[name] if symbol.op == "dim" else call.contents[name].flat)[index]
            )

        return [[symbolic.substitute(size, lookup) for size in sizes] for sizes in self._lists]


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
    """The tensors whose shapes decide what it does."""
    host_inputs: list[str]
    """The inputs whose contents it reads on the host."""
    outputs: dict[str, np.dtype[Any]]
    waits: bool
    """Whether the host must wait for it before it knows the outputs' shapes."""

    def bind(self) -> Binding: ...

    def compact(self) -> None:
        """Free what host memory it can, now that it has no bindings."""

    def close(self) -> None: ...


class Stage(Protocol):
    """Work that the host starts, and perhaps waits for."""

    @property
    def graphs(self) -> int: ...

    def run(self, call: Call) -> None: ...

    def close(self) -> None: ...
