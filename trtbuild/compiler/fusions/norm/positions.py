"""Recognise the lookups whose row depends only on the place in the sequence."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of
from trtbuild.compiler.analysis.shape_rules import RESHAPES, Operands, slices
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.structure import constant, op
from trtbuild.shapes.feeds import Array

_COPYING = RESHAPES | {"Expand", "Slice", "Tile", "Gather", "GatherElements"}


def by_position(term: ir.Value, longest: int, sizes: ShapeAnalysis) -> Array | None:
    """Return a table of `longest` rows, whose row n is all that `term[..., n, :]` ever holds."""
    if (found := _rows(term, longest, sizes)) is None or len(found) < longest:
        return None
    return found[:longest]


def _rows(term: ir.Value, longest: int, sizes: ShapeAnalysis) -> Array | None:
    node, dims = term.producer(), sizes.dims.get(term, ())
    if (array := constant(term)) is not None:
        is_table = array.ndim > 1 and set(array.shape[:-2]) <= {1}
        return array.reshape(array.shape[-2:]) if is_table else None
    if node is None or (x := sizes.operands(node)) is None or not node.inputs:
        return None
    first = inputs_of(node)[0]
    if op(node) == "Gather" and len(x.dims[0]) == 2 and x.axis() == 0:
        table, ids = constant(first), _ids(inputs_of(node)[1], longest, sizes)
        if table is None or ids is None or not x.dims[1] or not ids.size:
            return None
        ids = ids[:longest]
        return table[ids] if -len(table) <= ids.min() <= ids.max() < len(table) else None
    if op(node) in (*RESHAPES, "Expand") and x.dims[0][-2:] == dims[-2:]:
        return _rows(first, longest, sizes)
    if op(node) == "Slice" and (start := _start(x, len(dims) - 2)) is not None:
        rows = _rows(first, start + longest, sizes)
        return None if rows is None else rows[start:]
    return None


def _ids(value: ir.Value, longest: int, sizes: ShapeAnalysis) -> Array | None:
    """Return a vector whose element n is all that `value[..., n]` ever holds."""
    node, dims = value.producer(), sizes.dims.get(value, ())
    if (number := _uniform(value, sizes)) is not None:
        return np.full(longest, number)
    if (array := sizes.constant(value)) is not None:
        return array.ravel() if array.size == array.shape[-1] else None
    if node is None or (x := sizes.operands(node)) is None or not node.inputs or not dims:
        return None
    given = inputs_of(node)
    if op(node) == "Range":
        start, step = _uniform(given[0], sizes), _uniform(given[2], sizes)
        return None if start is None or step is None else start + step * np.arange(longest)
    if op(node) in ("Add", "Sub") and (number := _uniform(given[1], sizes)) is not None:
        ids = _ids(given[0], longest, sizes) if x.dims[0][-1:] == dims[-1:] else None
        return None if ids is None else ids + (number if op(node) == "Add" else -number)
    if op(node) == "Slice" and (start := _start(x, len(dims) - 1)) is not None:
        ids = _ids(given[0], start + longest, sizes)
        return None if ids is None else ids[start:]
    is_copy = op(node) in (*RESHAPES, "Expand", "Tile") or _is_exact_cast(node)
    return _ids(given[0], longest, sizes) if is_copy and x.dims[0][-1:] == dims[-1:] else None


def _uniform(value: ir.Value, sizes: ShapeAnalysis) -> int | None:
    """Return the whole number that all its elements are."""
    node, array = value.producer(), sizes.constant(value)
    if array is None and node and op(node) == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        array = np.zeros(1) if fill is None else fill.numpy()
    if array is not None:
        is_whole = array.dtype.kind == "i" and array.size
        return int(array.min()) if is_whole and array.min() == array.max() else None
    is_copy = node and (op(node) in _COPYING or _is_exact_cast(node))
    return _uniform(inputs_of(node)[0], sizes) if node and is_copy else None


def _is_exact_cast(node: ir.Node) -> bool:
    types = [value.dtype for value in (inputs_of(node)[0], node.outputs[0])]
    return op(node) == "Cast" and set(types) <= {ir.DataType.INT32, ir.DataType.INT64}


def _start(x: Operands, axis: int) -> int | None:
    """Return where a Slice starts, if it cuts that axis alone, with a step of 1."""
    match slices(x):
        case [(cut, int(start), _, 1)] if cut == axis and start >= 0:
            return start
    return None
