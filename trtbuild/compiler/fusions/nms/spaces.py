"""How the real rows of a padded axis lie in it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.model.emit import Emitter
from trtbuild.shapes.symbolic import Size


@dataclass(eq=False)
class Space:
    """A padded axis. Tensors that share one have their real rows in the same places."""

    size: Size
    """How many rows are real, as the original graph has it."""
    mask: ir.Value
    sources: frozenset[str]
    """The NonZero and NMS nodes that must keep their true sizes if this cannot be padded."""
    count: ir.Value | None = None
    """An int32 scalar, if the real rows come first."""
    parts: Sequence[tuple[Size, Space | None]] = ()
    """What it is joined from. None is a part with no padding."""
    unit: Space | None = None
    """The space whose rows it repeats, as when [n,C] is flattened."""
    derived: dict[object, Space] = field(default_factory=dict)

    def repeated(self, emit: Emitter, times: int) -> Space:
        if times != 1 and times not in self.derived:
            mask = emit.reshape(emit("Expand", emit.reshape(self.mask, -1, 1), [1, times]), -1)
            count = self.count and emit("Mul", self.count, np.int32(times))
            self.derived[times] = Space(self.size * times, mask, self.sources, count, unit=self)
        return self.derived.get(times, self)

    def head(self, emit: Emitter, size: Size, limit: int) -> Space:
        """Return the first rows, of a space whose real rows come first."""
        if ("head", limit) not in self.derived:
            count = (
                emit("Min", emit.cast(self.count, ir.DataType.INT64), limit) if self.count else None
            )
            count = count and emit.cast(count, ir.DataType.INT32)
            mask = emit.slice(self.mask, 0, 0, limit)
            self.derived["head", limit] = Space(size, mask, self.sources, count)
        return self.derived["head", limit]


def joined(emit: Emitter, parts: Sequence[tuple[ir.Value, Size, Space | None]], axis: int) -> Space:
    spaces = [space for *_, space in parts if space]
    layout = tuple((size, space) for _, size, space in parts)
    if layout not in spaces[0].derived:
        masks = [
            space.mask if space else emit("Less", -1, emit.positions(value, axis))
            for value, _, space in parts
        ]
        sources = frozenset().union(*(space.sources for space in spaces))
        total: Size = sum(size for size, _ in layout)
        spaces[0].derived[layout] = Space(
            total, emit("Concat", *masks, axis=0), sources, parts=layout
        )
    return spaces[0].derived[layout]


@dataclass(frozen=True)
class Rows:
    """A tensor's padded axis."""

    axis: int
    space: Space

    def mask(self, emit: Emitter, rank: int) -> ir.Value:
        """Emit the mask, shaped to broadcast against the tensor."""
        after = rank - self.axis - 1
        return emit.reshape(self.space.mask, -1, *[1] * after) if after else self.space.mask


@dataclass(frozen=True)
class Positions:
    """What is known of integers that are row numbers."""

    target: Space | None
    """The space whose padded rows they count, unless they are what the original graph has too."""
    whole: bool = False
    """Whether they are 0, 1, 2 and so on, through all of the target."""
    in_bounds: bool = True
    """Whether even the padded ones are valid."""
    column: int | None = None
    """Which column holds them, in the table that NMS gives."""
