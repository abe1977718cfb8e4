"""Quantised arithmetic in floats, which hold each level of up to 24 bits exactly.

A rewrite gives its integers as a Cast of such floats, and the next one reads from before that Cast.
So integers are left only where the model's inputs, outputs or other operators need them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.compiler.passes.legalise.rewrite import Place
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, label, op
from trtbuild.shapes.feeds import Array

FLOAT = ir.DataType.FLOAT
EXACT = "quantisation's own arithmetic"
"""Why those nodes stay in FP32."""

Operand = ir.Value | Array
"""An array is worked on at once, and a tensor by new nodes."""

_LEVELS = "trtbuild.levels"
_FOLDS: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_MOVED = {
    **dict.fromkeys(("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Expand", "Tile", "Split"), (0,)),
    **dict.fromkeys(("MaxPool", "ReduceMax", "ReduceMin", "DepthToSpace", "SpaceToDepth"), (0,)),
    **dict.fromkeys(("Relu", "Resize", "Identity"), (0,)),
    **dict.fromkeys(("Concat", "Max", "Min", "Clip"), range(1 << 16)),
    "Pad": (0, 2),
    "Where": (1, 2),
}
"""The operators whose results are among the elements of those inputs."""


def type_of(value: ir.Value | None, default: ir.DataType | None = None) -> ir.DataType:
    if (dtype := value.dtype if value else default) is None:
        raise NoMatchError("its type is not known")
    return dtype


def has_levels(value: ir.Value) -> bool:
    """Return whether a rewrite made these integers of floats, and they have only moved since."""
    pending, seen = [value], {value}
    while pending:
        node = (value := pending.pop()).producer()
        if op(node) == "Cast" and _LEVELS in value.meta:
            return True
        if node and _only_moves(node, value):
            moved = {v for n, v in enumerate(node.inputs) if v and n in _MOVED[op(node)]}
            pending += moved - seen
            seen |= moved
    return False


def _only_moves(node: ir.Node, result: ir.Value) -> bool:
    if op(node) == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
        return False
    return op(node) in _MOVED and (op(node) == "Split" or result is node.outputs[0])


@dataclass(frozen=True)
class Arithmetic:
    """An emitter of that arithmetic, in the place of one node."""

    place: Place
    emit: Emitter

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Emit a node that stays in FP32."""
        return self.kept(self.emit(kind, *inputs, **attributes))

    def kept(self, value: ir.Value) -> ir.Value:
        self.keep(filter(None, [value.producer()]))
        return value

    def keep(self, nodes: Iterable[ir.Node]) -> None:
        if (unit := self.place.unit).precision.is_reduced:
            unit.named.setdefault(EXACT, []).extend(map(label, nodes))

    def note(self, difference: str) -> None:
        """Say how the results differ from ONNX Runtime's."""
        self.place.unit.report.inexact[f"{self.place.node.op_type}: {difference}"] = None

    def fold(self, kind: str, a: Operand, b: Operand | None) -> Operand:
        """Return `a` and `b` combined, with no node if both are arrays or `b` changes nothing."""
        if b is None:
            return a
        if not isinstance(b, ir.Value) and b.size == 1 and b.item() == (kind in ("Mul", "Div")):
            return a
        if isinstance(a, ir.Value) or isinstance(b, ir.Value):
            return self(kind, a, b)
        return np.asarray(_FOLDS[kind](a, b), np.float32)

    def shaped(self, x: Operand, *shape: int) -> Operand:
        return self.emit.reshape(x, *shape) if isinstance(x, ir.Value) else x.reshape(shape)

    def read(self, index: int, trailing: int = 0) -> Operand | None:
        """Return an input as floats: one number as a scalar, a vector with that many more axes."""
        if (value := self.place.input(index)) is None:
            return None
        x, dims = self.levels(value), self.place.dims(value)
        if dims == (1,):
            return self.shaped(x)
        return self.shaped(x, -1, *[1] * trailing) if trailing and len(dims) == 1 else x

    def scales(self, first: int, second: int, rows: int = 0) -> Operand:
        """Return the product of two inputs. The first, if a vector, gets `rows` more axes."""
        scale = self.read(first, rows)
        assert scale is not None
        return self.fold("Mul", scale, self.read(second))

    def levels(self, value: ir.Value | None) -> Operand:
        """Return a tensor as floats."""
        assert value is not None
        if (array := constant(value)) is not None:
            return array.astype(np.float32)
        if value.dtype == FLOAT:
            return value
        known: ir.Value | None = value.meta.get(_LEVELS)
        if known is not None and known.uses():  # Or it may have been pruned.
            return known
        node = value.producer()
        if node is None or not _only_moves(node, value) or not type_of(value).is_integer():
            dtype = type_of(value)
            expect(dtype.bitwidth >= (8 if dtype.is_integer() else 16), f"it is given {dtype}")
            return self.kept(self.emit.cast(value, FLOAT))
        own = Arithmetic(self.place, Emitter(self.emit.editor, node))
        pairs = enumerate(node.inputs)
        inputs = [own.levels(v) if v and n in _MOVED[op(node)] else v for n, v in pairs]
        twins = Site(node, self.place.opset, self.place.sizes).again(own.emit, *inputs)
        for old, new in zip(node.outputs, twins, strict=True):
            if _only_moves(node, old):
                old.meta[_LEVELS], new.type = new, ir.TensorType(FLOAT)
        if made := twins[0].producer():
            made.name = twins[0].name
        twin: ir.Value = value.meta[_LEVELS]
        return twin if type_of(value).bitwidth <= 8 else self.kept(twin)

    def stored(self, levels: Operand, dtype: ir.DataType) -> ir.Value:
        """Emit floats that are levels already in that type."""
        floats = self.emit.value(levels)
        result = self.emit("Cast", floats, to=int(dtype))
        result.dtype, result.meta[_LEVELS] = dtype, floats
        return result

    def rounded(self, steps: Operand, zero: Operand | None, dtype: ir.DataType) -> ir.Value:
        """Emit the levels that many steps from the zero point: half to even, and saturated."""
        low, high = np.float32(dtype.min), np.float32(dtype.max)
        if isinstance(steps, ir.Value) or isinstance(zero, ir.Value):
            levels = self("Clip", self.fold("Add", self("Round", steps), zero), low, high)
            return self.stored(levels, dtype)
        levels = np.clip(np.asarray(self.fold("Add", np.rint(steps), zero)), low, high)
        return self.emit.value(ir.Tensor(np.asarray(levels).astype(dtype.numpy()), dtype))

    def real(self, index: int) -> ir.Value:
        """Emit the numbers that an input stands for. Its scale and zero point follow it."""
        steps = self.fold("Sub", self.levels(self.place.input(index)), self.read(index + 2))
        return self.emit.value(self.fold("Mul", steps, self.read(index + 1)))

    def quantised(self, x: Operand, index: int, like: int = 0) -> ir.Value:
        """Emit numbers as levels, by the scale that is that input and the zero point after it."""
        dtype = type_of(self.place.input(index + 1) or self.place.input(like))
        return self.rounded(self.fold("Div", x, self.read(index)), self.read(index + 1), dtype)
