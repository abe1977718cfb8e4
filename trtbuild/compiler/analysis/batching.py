"""Prove that the first axis is a batch, along which a server may join requests.

No row's answer may depend on another row, on its own number, or on how many there are.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of
from trtbuild.compiler.analysis.rowwise import PER_IMAGE, touched_axes
from trtbuild.compiler.analysis.shape_rules import ELEMENTWISE, RESHAPES, Operands, slices
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.model.dependence import reads_contents, shape_operands
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import ancestors, describe, op, reads
from trtbuild.plugins.attention.attention import Attention
from trtbuild.plugins.norm.embedding import Embedding
from trtbuild.plugins.norm.rows import RowOperator
from trtbuild.plugins.topk.topk import TopK
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.symbolic import Expr, Size, exact_quotient, product, symbols

_ALONG_AN_AXIS = {"GatherElements": 0, "Hardmax": -1, "LpNormalization": -1, "RMSNormalization": -1}
_BY_FIRST_AXIS = PER_IMAGE | {
    "Attention", "GridSample", "LpPool", "LRN", "RotaryEmbedding", "SpaceToDepth",
}  # fmt: skip
_POINTWISE = ELEMENTWISE | {"Expand", "Transpose", "Celu", "Swish", "Atan", "Tan", "CastLike"}
_VIEWS = RESHAPES | {"Cast", "Expand"}


@dataclass(frozen=True)
class _Place:
    """The batch is the part of `axis` that has `inner` elements after it."""

    axis: int
    inner: Size = 1


def why_not_batched(model: ir.Model, profile: Ranges) -> str | None:
    try:
        _Proof(model, profile).run()
    except NoMatchError as why:
        return str(why)
    return None


class _Proof:
    def __init__(self, model: ir.Model, profile: Ranges) -> None:
        self._graph, self._sizes = model.graph, shapes_of(model, within=profile)
        firsts = {self._sizes.dims.get(value, ())[:1] for value in model.graph.inputs}
        (batch,) = (firsts.pop() if len(firsts) == 1 else ()) or (0,)
        expect(isinstance(batch, Expr), "the inputs do not start with one varying axis")
        self._batch: Size = batch
        self._places = dict.fromkeys(model.graph.inputs, _Place(0))
        self._rows: dict[ir.Value, tuple[Size, bool]] = {}
        """Row numbers times a factor, and whether positions below that factor were added."""
        self._counts: dict[ir.Value, Size] = {}
        """Positions from 0 up to a size."""

    def run(self) -> None:
        read = ancestors(self._graph.outputs, reads_contents)
        for node in (node for node in self._graph if not read.isdisjoint(node.outputs)):
            try:
                self._visit(node)
            except NoMatchError as why:
                raise NoMatchError(f"{describe(node)} {why}") from why
        for value in self._graph.outputs:
            is_whole = self._sizes.dims.get(value, ())[:1] == (self._batch,)
            is_own = self._places.get(value) == _Place(0) and value not in self._rows
            expect(is_whole and is_own, f"{value.name} does not start with it")

    def _holds_size(self, value: ir.Value) -> bool:
        array = self._sizes.contents.get(value)
        return array is not None and array.dtype == object and self._batch in symbols(array.flat)

    def _axis(self, value: ir.Value) -> int:
        dims = self._sizes.dims.get(value, ())
        axes = [axis for axis, dim in enumerate(dims) if self._batch in symbols([dim])]
        rest = exact_quotient(dims[axes[0]], self._batch) if len(axes) == 1 else None
        expect(rest is not None and self._batch not in symbols([rest]), "does not keep its rows")
        return axes[0]

    def _visit(self, node: ir.Node) -> None:
        x, kind, given = self._sizes.operands(node), op(node), reads(node)
        results = [value for value in node.outputs if value.name]
        if not reads_contents(node) or all(value in self._sizes.contents for value in results):
            return expect(all(v in self._sizes.contents for v in results), "reads unknown sizes")
        places = {n: self._places[v] for n, v in enumerate(node.inputs) if v and v in self._places}
        sized = [value for value in given if self._holds_size(value)]
        if x and not places and self._count(x):
            return None
        if not sized and self._places.keys().isdisjoint(given):
            return None
        expect(x and set(sized) <= set(shape_operands(node)), "depends on how many rows there are")
        assert x is not None
        if not places:  # The same for every row.
            expect(kind in ("Expand", "ConstantOfShape", "Tile"), "makes rows that differ")
            inner: Size | None = x.dims[0][self._axis(results[0])] if kind == "Tile" else 1
        elif kind in RESHAPES:
            after = product(x.dims[0][places[0].axis + 1 :]) * places[0].inner
            dims = self._sizes.dims.get(results[0], ())[self._axis(results[0]) + 1 :]
            inner = exact_quotient(after, product(dims))
        elif self._picks_own_rows(x):
            inner, places = places[1].inner, {1: places[1]}
        else:
            for index, place in places.items():
                expect(place.axis not in self._mixed(x, index, places), "mixes its rows")
            inners = {place.inner for place in places.values()}
            inner = inners.pop() if len(inners) == 1 else None
        expect(inner is not None, "splits or interleaves its rows")
        if any(value in self._rows for value in given) and not self._picks_own_rows(x):
            self._follow_rows(x)
        for value in results:
            self._places[value] = _Place(self._axis(value), inner or 1)
            whole = exact_quotient(self._sizes.dims[value][self._axis(value)], self._batch)
            expect(exact_quotient(whole or 0, inner or 1) is not None, "splits its rows")
        return None

    def _count(self, x: Operands) -> bool:
        """Note a Range, or a view of one. Return whether it numbers the rows."""
        result, first = x.node.outputs[0], x.node.inputs[0] if x.node.inputs else None
        if op(x.node) == "Range" and (x.numbers(0), x.numbers(2)) == ([0], [1]):
            if x.numbers(1) == [self._batch]:
                self._places[result], self._rows[result] = _Place(0), (1, False)
                return True
            self._counts[result] = (x.numbers(1) or [0])[0]
        elif first in self._counts and first:
            is_same = op(x.node) == "Add" and x.numbers(1) == [0]
            if op(x.node) in _VIEWS or is_same:
                self._counts[result] = self._counts[first]
        return False

    def _follow_rows(self, x: Operands) -> None:
        """Require that row numbers pick only from their own rows, as in transformers' masks."""
        kind, given = op(x.node), inputs_of(x.node)
        index = next(n for n, value in enumerate(given) if value in self._rows)
        factor, is_offset = found = self._rows[given[index]]
        others = [n for n in range(len(given)) if n != index]
        expect(not any(given[n] in self._rows for n in others), "depends on a row's number")
        if kind == "Mul" and not is_offset and len(x.numbers(others[0]) or ()) == 1:
            found = factor * x.numbers(others[0])[0], False
        elif kind == "Add" and not is_offset and self._counts.get(given[others[0]]) == factor:
            found = factor, True
        elif kind == "Concat" and (index, x.axis()) == (0, len(x.dims[0]) - 1):
            expect(found == (1, False) and x.dims[0][-1] == 1, "depends on a row's number")
            found = 0, True  # Coordinates whose first is the row.
        else:
            expect(kind in _VIEWS and index == 0, "depends on a row's number")
        self._rows[x.node.outputs[0]] = found

    def _picks_own_rows(self, x: Operands) -> bool:
        if op(x.node) not in ("Gather", "GatherND") or x.attribute("batch_dims") or x.axis():
            return False
        data, indices = inputs_of(x.node)
        if indices not in self._rows or data not in self._places or data in self._rows:
            return False
        place, (factor, is_offset) = self._places[data], self._rows[indices]
        if op(x.node) == "GatherND":
            return (place, factor, x.dims[0][0]) == (_Place(0), 0, self._batch)
        is_inside = is_offset or factor == 1
        return is_inside and place == _Place(0, factor) and x.dims[0][0] == self._batch * factor

    def _mixed(self, x: Operands, index: int, places: Collection[int]) -> Collection[int]:
        """Return the axes of that input along which the node moves or combines values."""
        kind, rank, operator = op(x.node), len(x.dims[index]), operator_of(x.node)
        if kind in _POINTWISE or "uantizeLinear" in kind:
            return ()
        if isinstance(operator, Attention):
            orders = operator.layout.split(",")
            order = orders[index] if index < len(orders) else "bhsd"[-rank:]
            return [axis for axis, letter in enumerate(order) if letter not in "bh"]
        if kind in ("Resize", "Upsample") and x.node.outputs[0] in self._sizes.dims and not index:
            pairs = zip(x.dims[0], self._sizes.dims[x.node.outputs[0]], strict=True)
            return [axis for axis, (old, new) in enumerate(pairs) if old != new]
        if isinstance(operator, Embedding) and index < operator.own_inputs:
            return range(rank if index % 2 else 0)
        if isinstance(operator, RowOperator):
            return [rank - 1]
        if isinstance(operator, TopK):
            return [operator.axis % rank]
        is_per_image = operator is not None and operator.family in ("conv", "norm")
        if (
            is_per_image
            or kind in _BY_FIRST_AXIS
            or x.node.op_type.endswith(("NMS_TRT", "Detections"))
        ):
            is_weight = index == 1 and "Conv" in kind
            return range(0 if is_weight or x.attribute("training_mode") else 1, rank)
        if kind in ("MatMul", "Gemm"):
            is_turned = x.attribute("transB" if index else "transA", 0)
            return () if index == 2 else [max(rank - 1 - (index ^ is_turned), 0)]
        if kind == "Einsum":
            terms, _, result = x.attribute("equation").replace(" ", "").partition("->")
            term = terms.split(",")[index]
            term = term.replace("...", "." * (rank - len(term) + 3))
            return [axis for axis, letter in enumerate(term) if letter not in result]
        if kind in ("LSTM", "GRU", "RNN") and not x.attribute("layout"):
            return [axis for axis in range(rank) if axis != {0: 1, 4: 0, 5: 1, 6: 1}.get(index)]
        if kind == "Concat" or kind in _ALONG_AN_AXIS:
            is_onward = kind in ("Hardmax", "RMSNormalization")
            first = x.axis(_ALONG_AN_AXIS.get(kind, 0))
            return range(first, rank if is_onward else first + 1)
        if kind in ("Gather", "OneHot") and list(places) == [kind == "Gather"]:
            return ()
        if index:
            return range(rank)
        if kind == "Slice" and (cuts := slices(x)) is not None:
            kept = self._sizes.dims[x.node.outputs[0]]
            return [
                a for a, start, _, step in cuts if (start, step, kept[a]) != (0, 1, x.dims[0][a])
            ]
        if kind == "CumSum" and (axes := x.axes(1)):
            return axes
        if kind == "Tile" and (repeats := x.numbers(1)):
            return [axis for axis, times in enumerate(repeats) if times != 1]
        touched = [rank - 2, rank - 1] if kind == "Trilu" else touched_axes(x)
        expect(touched is not None, "is not known to treat its rows one by one")
        return touched or ()
