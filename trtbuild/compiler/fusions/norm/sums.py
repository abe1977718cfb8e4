"""The sum before a norm, as the operands that our operators can add up themselves."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, is_private, scaling
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.fusions.norm.positions import by_position
from trtbuild.compiler.fusions.norm.spellings import FLOAT_TYPES
from trtbuild.compiler.unit import Unit
from trtbuild.model.structure import constant, op
from trtbuild.plugins.norm.embedding import MOST_TABLES
from trtbuild.plugins.norm.rows import AXES
from trtbuild.plugins.norm.tiling import MAX_WIDTH
from trtbuild.shapes.feeds import Array

_MOST_POSITIONS = 1 << 17


@dataclass(frozen=True)
class Lookup:
    ids: ir.Value
    table: ir.Value
    gain: float


@dataclass
class Terms:
    lookups: list[Lookup] = field(default_factory=list)
    tensors: list[ir.Value] = field(default_factory=list)
    positions: Array | None = None
    """A table, whose row n is added at index n of the sequence."""

    @property
    def fits(self) -> bool:
        """Whether one Embedding, or with no lookups one Norm, takes them all."""
        others = len(self.tensors) + (self.positions is not None)
        if not self.lookups:
            return bool(self.tensors) and others <= 2
        is_alike = len({lookup.table.dtype for lookup in self.lookups}) == 1
        return is_alike and len(self.lookups) <= MOST_TABLES and others <= 1


def before_casts(value: ir.Value) -> ir.Value:
    """Return what it is converted from, unless that is wider and the Cast would stay anyway."""
    while (node := value.producer()) and op(node) == "Cast":
        source = inputs_of(node)[0]
        if source.dtype not in FLOAT_TYPES:
            break
        if value.dtype not in (ir.DataType.FLOAT, source.dtype) and not is_private(value):
            break
        value = source
    return value


class Sums:
    """Reads the sums of a graph. `dims` must be told of each tensor that is replaced."""

    def __init__(self, unit: Unit) -> None:
        self.sizes = shapes_of(unit.model, unit.profile)
        self.dims, self._bounds = self.sizes.dims, self.sizes.bounds(unit.profile)

    def width(self, value: ir.Value) -> int:
        """Return its last dim, or 0 if that is not fixed."""
        dims = self.dims.get(value)
        return dims[-1] if dims and isinstance(dims[-1], int) else 0

    def terms(self, total: ir.Value) -> Terms | None:
        """Return the most that can be taken of what makes `total`, or None if that is nothing."""
        is_rows = total.dtype in FLOAT_TYPES and 0 < self.width(total) <= MAX_WIDTH
        if not is_rows or len(self.dims[total]) > AXES + 1:
            return None
        for parts in (self._parts(total, 8), self._parts(total, 1)):
            for found in (self._with_positions(parts, total), self._sorted(parts, total)):
                if found and found.fits and found.tensors != [total]:
                    return found
        parts = self._parts(total, 1)
        return Terms(tensors=parts) if parts[1:] else None

    def _parts(self, total: ir.Value, depth: int) -> list[ir.Value]:
        node = total.producer()
        if node is None or op(node) not in ("Add", "Sum") or len(node.inputs) != 2 or not depth:
            return [total]
        if any(self.dims.get(v, ())[-1:] != self.dims[total][-1:] for v in inputs_of(node)):
            return [total]
        return [
            part
            for value in map(before_casts, inputs_of(node))
            for part in self._parts(value, (depth - 1) * is_private(value))
        ]

    def _sorted(self, parts: list[ir.Value], total: ir.Value) -> Terms:
        found = Terms()
        for part in parts:
            if (part is total or is_private(part)) and (lookup := self._lookup(part)):
                found.lookups.append(lookup)
            else:
                found.tensors.append(part)
        return found

    def _with_positions(self, parts: list[ir.Value], total: ir.Value) -> Terms | None:
        """Return the terms, with one table for all those that depend only on the position."""
        dims = self.dims[total]
        longest = self._bounds(dims[-2])[1] if len(dims) > 1 else 0
        if not 0 < longest <= _MOST_POSITIONS:
            return None
        tables = {
            part: table.astype(np.float32)
            for part in parts
            if self.dims.get(part, ())[-2:] == dims[-2:] and parts.count(part) == 1
            if (table := by_position(part, int(longest), self.sizes)) is not None
        }
        rest = [part for part in parts if part not in tables]
        if not tables or not any(self.dims.get(part) == dims for part in rest):
            return None
        found = self._sorted(rest, total)
        found.positions = np.sum([*tables.values()], 0)
        return found

    def _lookup(self, value: ir.Value) -> Lookup | None:
        gain = 1.0
        if (scaled := scaling(value.producer())) and is_private(scaled[0]):
            if self.dims.get(scaled[0]) != self.dims.get(value):
                return None
            value, gain = scaled
        node = before_casts(value).producer()
        if (
            node is None
            or op(node) != "Gather"
            or node.attributes.get_int("axis", 0) not in (0, -2)
        ):
            return None
        table, ids = inputs_of(node)
        array = constant(table)
        is_table = array is not None and array.ndim == 2 and array.size
        return Lookup(ids, table, gain) if is_table and table.dtype in FLOAT_TYPES else None
