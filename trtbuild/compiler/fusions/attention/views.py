"""Follow reshapes, transposes and slices, to learn where a tensor's elements lie in its source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.analysis.shape_rules import slices
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.structure import op
from trtbuild.shapes.symbolic import Size, exact_quotient, product

PICKS = {"Gather", "Slice", "Split"}


@dataclass(eq=False)
class _Factor:
    size: Size


class View:
    """A view whose axes are products of factors, which `_order` nests as the source does."""

    def __init__(self, dims: Sequence[Size]) -> None:
        self._axes = [[_Factor(dim)] if dim != 1 else [] for dim in dims]
        self._order = [factor for axis in self._axes for factor in axis]
        self._third: list[_Factor] = []
        self.third: int | None = None
        """Which of three equal parts of the source this is, if it is not the whole."""

    @property
    def dims(self) -> list[Size]:
        return [product(factor.size for factor in axis) for axis in self._axes]

    def transpose(self, order: Sequence[int]) -> None:
        self._axes = [self._axes[axis] for axis in order]

    def reshape(self, dims: Sequence[Size]) -> None:
        pending = [factor for axis in self._axes for factor in axis]
        self._axes = [[] for _ in dims]
        for axis, missing in zip(self._axes, dims, strict=True):
            while missing != 1:
                expect(pending, "its shapes cannot be followed")
                factor = pending.pop(0)
                if (rest := exact_quotient(missing, factor.size)) is not None:
                    missing = rest
                elif (inner := exact_quotient(factor.size, missing)) is not None:
                    pending.insert(0, _Factor(inner))
                    self._order.insert(self._order.index(factor) + 1, pending[0])
                    factor.size, missing = missing, 1
                else:
                    raise NoMatchError("its shapes cannot be followed")
                axis.append(factor)
        expect(not pending, "its shapes cannot be followed")

    def follow(self, result: ir.Value, sizes: ShapeAnalysis) -> None:
        """Go on through the node that makes `result`."""
        node = result.producer()
        x = node and sizes.operands(node)
        if not node or not x or result not in sizes.dims:
            raise NoMatchError("its shapes are not known")
        if op(node) == "Transpose":
            return self.transpose(x.attribute("perm", range(len(self._axes))[::-1]))
        if op(node) in PICKS:
            axis, start, length = x.axis(), None, 1
            if op(node) == "Gather" and x.dims[1] in ((), (1,)):
                (start,) = x.numbers(1) or [None]
            elif op(node) == "Split" and len({sizes.dims.get(v) for v in node.outputs}) == 1:
                length = sizes.dims[result][axis]  # type: ignore[assignment]
                start = (result.index() or 0) * length
            elif op(node) == "Slice" and len(cuts := slices(x) or []) == 1 and cuts[0][3] == 1:
                axis, start = cuts[0][:2]
                length = sizes.dims[result][axis]  # type: ignore[assignment]
            self._pick(axis, start, length)
        return self.reshape(sizes.dims[result])

    def _pick(self, axis: int, start: object, length: Size) -> None:
        dims = self.dims
        if not isinstance(start, int) or not isinstance(length, int) or not length:
            raise NoMatchError("it is not a fixed part")
        is_third = dims[axis] == 3 * length and start % length == 0 and abs(start) <= 3 * length
        expect(is_third and self.third is None, "it is not one of three parts")
        self.reshape([*dims[:axis], 3, length, *dims[axis + 1 :]])
        self._third, self.third = self._axes.pop(axis), start // length % 3

    def layout(self, letters: str) -> str:
        """Return the axes, named by `letters`, in the order in which the source has them."""
        named = dict(zip(letters + "3", [*self._axes, self._third], strict=True))
        order = sorted((a for a in named if named[a]), key=lambda a: self._order.index(named[a][0]))
        nested = [factor for letter in order for factor in named[letter]]
        expect(nested == self._order, "its axes are interleaved")
        for letter in (letter for letter in "dhsb" if letter not in order):  # Size 1 fits anywhere.
            order.insert({"d": len(order), "h": len(order) - 1}.get(letter, 0), letter)
        return "".join(order)
