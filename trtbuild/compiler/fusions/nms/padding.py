"""Pad the tensors around NMS, so that no size depends on the data.

A filter (NonZero and Gather) stops moving rows and becomes a mask. TopK and NMS see masked scores,
and give padded results whose real rows come first. All else stays as it is and runs on the padded
tensors, provided that it treats rows one by one. Where something does not, the NonZero or NMS that
feeds it keeps its true size, and the pass starts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, explain, inputs_of, is_lossy_cast
from trtbuild.compiler.analysis.rowwise import is_rowwise
from trtbuild.compiler.analysis.shape_rules import Operands, slices
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.fusions.nms.operator import emit_nms, hide
from trtbuild.compiler.fusions.nms.spaces import Positions, Rows, Space, joined
from trtbuild.model.dependence import reads_contents, shape_operands
from trtbuild.model.edit import Editor, clone
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import HEAVY, describe, name_of, op, reads
from trtbuild.plugins.nms.trim import Trim
from trtbuild.shapes.intervals import minimum
from trtbuild.shapes.ranges import Ranges
from trtbuild.shapes.symbolic import Expr, Size, exact_quotient, product, symbols

MOST_HEAVY_ROWS = 8192
"""Beyond this, computing on padding would cost more than waiting for the true size."""
_SELECTIONS = VIEWS | {"Concat", "Expand", "Gather", "GatherND", "Slice"}


class _RefusedError(Exception):
    def __init__(self, spaces: Iterable[Space], why: str) -> None:
        super().__init__(why)
        self.sources = frozenset().union(*(space.sources for space in spaces))


def with_our_nms(
    model: ir.Model, profile: Ranges, chosen: Collection[str], exact: Collection[str]
) -> ir.Model:
    """Return a copy in which our NMS makes the `chosen` tensors, padded unless they are `exact`."""
    refused = dict.fromkeys(exact, "")
    while True:
        attempt = clone(model)
        try:
            _Pass(attempt, profile, chosen, refused).run()
        except _RefusedError as error:
            assert not error.sources <= refused.keys()
            refused |= dict.fromkeys(error.sources, str(error))
            continue
        return attempt


class _Pass:
    def __init__(
        self, model: ir.Model, profile: Ranges, chosen: Collection[str], refused: Mapping[str, str]
    ):
        self._graph, self._chosen, self._refused = model.graph, chosen, refused
        self._sizes, self._editor = shapes_of(model), Editor(model.graph)
        self._bounds = self._sizes.bounds(profile)
        self._rows: dict[ir.Value, Rows] = {}
        self._positions: dict[ir.Value, Positions] = {}
        self._born: dict[Expr, Space] = {}
        self._by_size: dict[Size, Space] = {}
        self._replaced: list[tuple[ir.Value, ir.Value]] = []

    def run(self) -> None:
        for node in list(self._graph):
            if not self._visit(node, Emitter(self._editor, node)):
                spaces = [space for value in reads(node) for space in self._spaces_in(value)]
                raise _RefusedError(spaces, f"{describe(node)} needs its true size")
        ends = {value: self._final(value) for value in self._graph.outputs}
        for old, new in reversed(self._replaced):
            if not ends.get(old):
                self._editor.replace(old, new)
            else:
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                old.name, new.name = new.name, old.name
                ends[new] = ends.pop(old)
        for value, count in ends.items():
            if count:
                self._trim(value, count)

    def _final(self, value: ir.Value) -> ir.Value | None:
        """Return the count that trims an output."""
        rows = self._rows.get(value)
        count = rows.space.count if rows and rows.axis == 0 else None
        if spaces := [
            s for s in self._spaces_in(value) if not (rows and count and s is rows.space)
        ]:
            raise _RefusedError(spaces, f"the output {value.name} needs its true size")
        return count

    def _trim(self, value: ir.Value, count: ir.Value) -> None:
        anchor = self._editor.node("Identity", [value], f"{value.name}/trimmed")
        self._graph.append(anchor)
        trimmed, _ = Emitter(self._editor, anchor).operator(Trim(), value, count)
        trimmed.name, value.name = value.name, self._editor.name(f"{value.name}/padded")
        for index, output in enumerate(self._graph.outputs):
            if output is value:
                self._graph.outputs[index] = trimmed

    def _counted_in(self, sizes: Iterable[Size]) -> list[Space]:
        return [self._born[symbol] for symbol in symbols(sizes) if symbol in self._born]

    def _spaces_in(self, value: ir.Value) -> list[Space]:
        """Return the spaces whose padding changes the tensor's shape or contents."""
        spaces = [self._rows[value].space] if value in self._rows else []
        if (positions := self._positions.get(value)) and positions.target:
            spaces.append(positions.target)
        if (contents := self._sizes.contents.get(value)) is not None and contents.dtype == object:
            spaces += self._counted_in(contents.flat)
        return spaces

    def _pad(self, value: ir.Value, space: Space) -> bool:
        """Note the padded axis, if the tensor has exactly one, and it is as long as `space`."""
        dims = self._sizes.dims.get(value, ())
        axes = [axis for axis, dim in enumerate(dims) if self._counted_in([dim])]
        if [dims[axis] for axis in axes] != [space.size]:
            return False
        self._rows[value] = Rows(axes[0], space)
        self._by_size.setdefault(space.size, space)
        return True

    def _visit(self, node: ir.Node, emit: Emitter) -> bool:
        """Rewrite a node if need be, and return whether it gives the right real rows."""
        x, kind = self._sizes.operands(node), op(node)
        touched = [value for value in reads(node) if self._spaces_in(value)]
        if x is None:
            return not touched
        if node.outputs[0].name in self._chosen:
            return self._nms(x, emit)
        if kind == "NonZero" and len(x.dims[0]) == 1:
            return self._filter(x, emit)
        if not touched or not reads_contents(node):
            return True
        if all(value in self._sizes.contents for value in node.outputs):
            return True  # Arithmetic on sizes. What matters is where its result goes.
        operands = shape_operands(node)
        if any(value in self._sizes.contents and value not in operands for value in touched):
            return False
        if kind in ("Gather", "GatherND"):
            return self._gather(x, emit)
        if not self._carry_positions(x, emit):
            return False
        padded = {i: self._rows[v] for i, v in enumerate(node.inputs) if v and v in self._rows}
        if not padded:
            return (
                self._generate(x)
                if set(touched) <= set(operands)
                else node.outputs[0] in self._positions
            )
        if is_rowwise(x, {index: rows.axis for index, rows in padded.items()}):
            return self._rowwise(x, emit, list(padded.values()))
        return self._across_rows(x, emit, padded)

    def _nms(self, x: Operands, emit: Emitter) -> bool:
        node, (result,) = x.node, x.node.outputs
        boxes, scores, *settings = inputs_of(node)
        rows = self._rows.get(scores)
        if any(map(self._spaces_in, settings)) or (rows and rows.axis != 2):
            return False
        if self._rows.get(boxes) != (rows and Rows(1, rows.space)):
            return False
        padded = result.name not in self._refused
        mask = rows.space.mask if rows else None
        table, count = emit_nms(emit, node, self._sizes, padded=padded, mask=mask)
        self._replaced.append((result, table))
        self._positions[result] = Positions(_target(rows), column=2)
        if padded:
            mask = emit("Less", emit.positions(table, 0), emit.cast(count, ir.DataType.INT64))
            self._begin(result, 0, mask, count)
        return True

    def _filter(self, x: Operands, emit: Emitter) -> bool:
        (condition,), (result,) = inputs_of(x.node), x.node.outputs
        rows = self._rows.get(condition)
        if len(self._spaces_in(condition)) > bool(rows):
            return False
        mask = emit.cast(condition, ir.DataType.BOOL)
        mask = emit("And", mask, rows.space.mask) if rows else mask
        why = self._refused.get(name_of(result))
        self._positions[result] = Positions(_target(rows), why is None)
        if why is None:
            self._replaced.append((result, emit.reshape(emit.positions(condition, 0), 1, -1)))
            self._begin(result, 1, mask, None)
        else:
            explain(x.node, f"it is not padded, as {why}")
            x.node.replace_input_with(0, mask)
        return True

    def _begin(self, value: ir.Value, axis: int, mask: ir.Value, count: ir.Value | None) -> None:
        symbol = self._sizes.dims[value][axis]
        assert isinstance(symbol, Expr)
        self._born[symbol] = Space(symbol, mask, frozenset([name_of(value)]), count)
        self._pad(value, self._born[symbol])

    def _generate(self, x: Operands) -> bool:
        """Follow a tensor that is made to a padded size."""
        (result, *others), kind = x.node.outputs, op(x.node)
        spaces = [self._by_size.get(dim) for dim in self._sizes.dims.get(result, ())]
        space = next(filter(None, spaces), None)
        if others or space is None or not self._pad(result, space):
            return False
        if kind == "Range" and (x.numbers(0), x.numbers(2)) == ([0], [1]):
            self._positions[result] = Positions(_unless_in_front(space))
            return True
        return kind in ("ConstantOfShape", "Expand")

    def _carry_positions(self, x: Operands, emit: Emitter) -> bool:
        """Follow row numbers that are moved, or made into those of a flattened tensor."""
        node, kind, result = x.node, op(x.node), x.node.outputs[0]
        held = [(i, self._positions[v]) for i, v in enumerate(node.inputs) if v in self._positions]
        if len(held) == 1:
            index, positions = held[0]
            target, is_integer = positions.target, result.dtype and result.dtype.is_integer()
            if positions.column is None and index == 0 and is_integer:
                is_copy = kind in ("Cast", "Split") and len(node.outputs) == 1
                if kind in VIEWS or (is_copy and not is_lossy_cast(node)):
                    self._positions[result] = positions
                    return True
                if kind == "Slice":
                    self._positions[result] = replace(positions, whole=False)
                    return True
            if kind == "Slice" and index == 0 and slices(x) in ([(1, 2, 3, 1)],):
                self._positions[result] = replace(positions, column=None)
                return True
            match kind, x.numbers(1 - index) if kind in ("Mul", "Add") else None:
                case "Mul", [int(times)] if target and times > 0:
                    self._positions[result] = Positions(target.repeated(emit, times))
                    return True
                case "Add", _ if target and self._stays_in_its_row(node, index):
                    self._positions[result] = Positions(target, in_bounds=False)
                    return True
        return not any(positions.target for _, positions in held)

    def _stays_in_its_row(self, add: ir.Node, index: int) -> bool:
        """Return whether it is `rows * n + columns`, with every column proved to be below n."""
        scaled = inputs_of(add)[index].producer()
        if scaled is None or op(scaled) != "Mul":
            return False
        factors = [n.item() for n in map(self._sizes.constant, scaled.inputs) if n is not None]
        pending = [inputs_of(add)[1 - index]]
        while pending:
            value = pending.pop()
            maker, array = value.producer(), self._sizes.constant(value)
            if maker and array is None and op(maker) in _SELECTIONS:
                pending += inputs_of(maker)[: None if op(maker) == "Concat" else 1]
            elif array is None or not np.all((array >= 0) & (array < min(factors, default=0))):
                return False
        return True

    def _gather(self, x: Operands, emit: Emitter) -> bool:
        (data, index), (result,) = inputs_of(x.node), x.node.outputs
        axis = x.axis() if op(x.node) == "Gather" else 0
        if op(x.node) == "GatherND" and (x.dims[1][-1] != 1 or x.attribute("batch_dims")):
            return False
        rows, picked = self._rows.get(data), self._rows.get(index)
        held, positions = self._positions.get(data), self._positions.get(index)
        if held and held.column is not None and axis == 1:
            held = replace(held, column=None) if x.numbers(1) in ([2], [-1]) else None
            if held is None and x.numbers(1) not in ([0], [1]) and self._positions[data].target:
                return False
        if held:
            self._positions[result] = replace(held, whole=False)
        target = positions and positions.target
        if rows and rows.axis != axis:
            return not picked and not target and self._pad(result, rows.space)
        if target is not _target(rows):
            return False
        if positions and positions.column is not None:
            return False
        if picked and not self._pad(result, picked.space):
            return False
        length = self._sizes.dims[data][axis]
        is_vector = len(x.dims[1]) == 1 + (op(x.node) == "GatherND")
        if positions and positions.whole and picked and is_vector:
            if self._sizes.limits[picked.space.size][1] == length:  # type: ignore[index]
                self._replaced.append((result, emit("Identity", data)))
        elif held and held.whole and len(x.dims[0]) == 1 and op(x.node) == "Gather" and positions:
            self._replaced.append(
                (result, emit.cast(emit("Identity", index), data.dtype or ir.DataType.INT64))
            )
        elif not (positions and positions.in_bounds):
            safe = emit.cast(index, ir.DataType.INT64)
            if rows and rows.space.count:  # A negative index counts from the last real row.
                wrapped = emit("Add", safe, emit.cast(rows.space.count, ir.DataType.INT64))
                safe = emit("Where", emit("Less", safe, 0), wrapped, safe)
            if picked:
                safe = emit("Where", picked.mask(emit, len(x.dims[1])), safe, 0)
            x.node.replace_input_with(1, safe)
        return True

    def _rowwise(self, x: Operands, emit: Emitter, padded: list[Rows]) -> bool:
        space, kind, result = padded[0].space, op(x.node), x.node.outputs[0]
        if any(rows.space is not space for rows in padded):
            return False
        is_heavy = kind in HEAVY or kind == "RoiAlign" or operator_of(x.node)
        if is_heavy and (most := self._bounds(space.size)[1]) > MOST_HEAVY_ROWS:
            raise _RefusedError([space], f"{describe(x.node)} would run on {most:,} rows")
        if kind in ("Reshape", "Flatten"):
            dims, unit = self._sizes.dims.get(result, ()), space.unit or space
            axis = next((axis for axis, dim in enumerate(dims) if self._counted_in([dim])), None)
            times = None if axis is None else exact_quotient(dims[axis], unit.size)
            if not isinstance(times, int) or product(dims[:axis]) != product(
                x.dims[0][: padded[0].axis]
            ):
                return False
            space = unit.repeated(emit, times)
        return all(self._pad(value, space) for value in x.node.outputs if value.name)

    def _across_rows(self, x: Operands, emit: Emitter, padded: Mapping[int, Rows]) -> bool:
        node, kind, source = x.node, op(x.node), inputs_of(x.node)[0]
        if kind == "Concat" and all(rows.axis == x.axis() for rows in padded.values()):
            parts = [
                (value, x.dims[index][x.axis()], padded[index].space if index in padded else None)
                for index, value in enumerate(inputs_of(node))
            ]
            return self._pad(node.outputs[0], joined(emit, parts, x.axis()))
        if list(padded) != [0]:
            return False
        rows, is_float = padded[0], source.dtype and source.dtype.is_floating_point()
        if kind in ("Slice", "Split"):
            return self._cut(x, emit, rows)
        if kind == "TopK" and is_float and len(x.dims[0]) == 1:
            return self._top(x, emit, rows.space)
        if kind in ("ReduceMax", "ReduceMin") and is_float and source.dtype:
            fill = np.array(-np.inf if kind == "ReduceMax" else np.inf, source.dtype.numpy())
            node.replace_input_with(0, emit("Where", rows.mask(emit, len(x.dims[0])), source, fill))
            return True
        return False

    def _cut(self, x: Operands, emit: Emitter, rows: Rows) -> bool:
        """Follow a cut that takes the first rows, or the parts that were joined."""
        space, results = rows.space, x.node.outputs
        lengths = [self._sizes.dims[value][rows.axis] for value in results]
        starts: list[Size] = [0, *itertools.accumulate(lengths)]
        if op(x.node) == "Slice":
            ((_, start, end, step),) = (cut for cut in slices(x) or () if cut[0] == rows.axis)
            if step != 1:
                return False
            if start == 0 and isinstance(end, int) and end >= 0 and space.count:
                return self._pad(results[0], space.head(emit, lengths[0], end))
            starts = [start]
        offsets = [0, *itertools.accumulate(size for size, _ in space.parts)]
        parts = {(at, size): part for at, (size, part) in zip(offsets, space.parts, strict=False)}
        for value, place in zip(results, zip(starts, lengths, strict=False), strict=True):
            if place not in parts or ((part := parts[place]) and not self._pad(value, part)):
                return False
        return True

    def _top(self, x: Operands, emit: Emitter, space: Space) -> bool:
        (source, k), (values, indices) = inputs_of(x.node), x.node.outputs
        (size,) = x.numbers(1) or [None]
        limits = [n for n in size.args if isinstance(n, int)] if isinstance(size, Expr) else []
        if size not in (space.size, *(minimum(space.size, limit) for limit in limits)):
            return False
        largest = x.attribute("largest", 1)
        keys = hide(emit, source, space.mask, lowest=bool(largest))
        _, chosen = emit.many("TopK", 2, keys, k, axis=0, largest=largest)
        mask = emit("Gather", space.mask, chosen)
        count = emit("ReduceSum", emit.cast(mask, ir.DataType.INT32), keepdims=0)
        count.dtype = ir.DataType.INT32
        self._replaced += [(values, emit("Gather", source, chosen)), (indices, chosen)]
        self._positions[indices] = Positions(_unless_in_front(space))
        best = Space(size, mask, space.sources, count)
        return self._pad(values, best) and self._pad(indices, best)


def _unless_in_front(space: Space) -> Space | None:
    """Return the space, unless its real rows come first, and so keep their numbers."""
    return None if space.count else space


def _target(rows: Rows | None) -> Space | None:
    return _unless_in_front(rows.space) if rows else None
