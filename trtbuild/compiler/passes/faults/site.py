"""A node, with what its fault's test and remedy need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError
from trtbuild.compiler.analysis.shape_rules import Dims
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import constant, input_at, label
from trtbuild.shapes.feeds import Array

MENDED = "trtbuild.mended"


@dataclass(frozen=True)
class Site:
    node: ir.Node
    opset: int
    sizes: Callable[[], ShapeAnalysis]
    """Worked out only if a test asks."""
    marks: tuple[str, ...] = ()
    """The faults that the node is clear of once it is rewritten."""
    _heirs: list[ir.Node] = field(default_factory=list, init=False)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def input(self, index: int) -> ir.Value | None:
        return input_at(self.node, index)

    @property
    def x(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def dtype(self) -> ir.DataType:
        return self.x.dtype or ir.DataType.FLOAT

    def constant(self, index: int) -> Array | None:
        if (value := self.input(index)) is None or (array := constant(value)) is not None:
            return None if value is None else array
        return self.sizes().constant(value)

    def dims(self, value: ir.Value | None = None) -> Dims:
        """Return a tensor's dims, by default the first input's."""
        if (dims := self.sizes().dims.get(value or self.x)) is None:
            raise NoMatchError("its rank is not known")
        return dims

    def again(self, emit: Emitter, *inputs: Any, **changes: Any) -> Sequence[ir.Value]:
        """Emit the same operator on other inputs, less any attribute changed to None."""
        given = {name: attribute.value for name, attribute in self.node.attributes.items()}
        attributes = {name: value for name, value in (given | changes).items() if value is not None}
        results = emit.many(self.node.op_type, len(self.node.outputs), *inputs, **attributes)
        for old, new in zip(self.node.outputs, results, strict=True):
            new.name, new.type, new.meta[MENDED] = old.name and new.name, old.type, self.marks
        if (made := results[0].producer()) and not self._heirs:  # Reports know it by that name.
            made.name = label(self.node)
            self._heirs.append(made)
        return results

    def reduce(self, emit: Emitter, kind: str, value: ir.Value, axes: Any, keep: int) -> ir.Value:
        """Emit a reduction. `axes` is a list, a tensor if the opset takes one, or None."""
        if axes is None:
            return emit(kind, value, keepdims=keep)
        if self.opset >= (13 if kind == "ReduceSum" else 18):
            return emit(kind, value, axes, keepdims=keep)
        return emit(kind, value, axes=axes, keepdims=keep)

    def axes(self) -> Any:
        """Return a reduction's axes, in the form that `reduce` takes."""
        if (given := self.input(1)) is not None:
            return None if self.dims(given) == (0,) else given
        return list(self.attribute("axes", ())) or None
