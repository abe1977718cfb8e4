"""Reshape to symbolic dims, reading each from a tensor that will outlive the rewrite."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import op
from trtbuild.shapes.symbolic import Size


class Reshaper:
    def __init__(self, graph: ir.Graph, sizes: ShapeAnalysis) -> None:
        self.sizes, self.dims = sizes, sizes.dims
        self._positions = {node: position for position, node in enumerate(graph)}
        self._holders: dict[Size, list[tuple[ir.Value, int]]] = {}
        self._doomed: set[ir.Value] = set()
        self._end = 0
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            for axis, dim in enumerate(sizes.dims.get(value, ())):
                self._holders.setdefault(dim, []).append((value, axis))

    def begin(self, before: ir.Node, doomed: Iterable[ir.Value]) -> None:
        """Read from now on only tensors that come before that node, and none of `doomed`."""
        self._end = self._positions[before]
        self._doomed.update(doomed)

    def _holder(self, dim: Size) -> tuple[ir.Value, int] | None:
        for value, axis in self._holders.get(dim, ()):
            if (node := value.producer()) and self._positions[node] >= self._end:
                break
            if value not in self._doomed:
                return value, axis
        return None

    def _lacking(self, dims: Sequence[Size]) -> int:
        return sum(not isinstance(dim, int) and not self._holder(dim) for dim in dims)

    def shape(self, emit: Emitter, dims: Sequence[Size], *, unknown: int = 0) -> ir.Value:
        """Emit a shape tensor, in which up to `unknown` dims may be -1."""
        expect(self._lacking(dims) <= unknown, "its shapes cannot be followed")
        if all(isinstance(dim, int) for dim in dims):
            return emit.value(list(dims))
        parts: list[object] = []
        for dim in dims:
            holder = None if isinstance(dim, int) else self._holder(dim)
            known = [dim if isinstance(dim, int) else -1]
            parts.append(emit("Gather", emit("Shape", holder[0]), [holder[1]]) if holder else known)
        return emit("Concat", *parts, axis=0)

    def reshape(
        self, emit: Emitter, value: ir.Value, own: Sequence[Size], dims: Sequence[Size]
    ) -> ir.Value:
        if tuple(own) == tuple(dims):
            return value
        return emit.standing_for([value])("Reshape", value, self.shape(emit, dims, unknown=1))

    def release(self, editor: Editor, values: Iterable[ir.Value]) -> None:
        """Read those tensors' shapes elsewhere if it can, so that nothing keeps them alive."""
        for value in values:
            for node in value.consumers():
                if op(node) == "Shape" and node in self._positions and value in self.dims:
                    span = node.attributes.get_int("start", 0), node.attributes.get_int("end")
                    dims, self._end = self.dims[value][slice(*span)], self._positions[node]
                    if dims and not self._lacking(dims):
                        editor.replace(node.outputs[0], self.shape(Emitter(editor, node), dims))
