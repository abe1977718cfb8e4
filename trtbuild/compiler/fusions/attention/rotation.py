"""Prove that a tensor is a rotary embedding of another, however it is spelt.

Each column of a head is worked out as a sum of terms, and a term is a signed column of the input,
times an entry of a table. The first three axes, which are batch, head and sequence, never move.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, NoMatchError, expect, inputs_of, source
from trtbuild.compiler.analysis.shape_rules import RESHAPES, Dims, as_slice, slices
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.model.structure import constant, input_at, op
from trtbuild.shapes.feeds import Array

_PICKS = {"Slice", "Split", "Gather"}
_MOST_NODES = 200


@dataclass(frozen=True)
class Rotation:
    cos: ir.Value
    sin: ir.Value
    dims: Dims
    """Of each table, as [B or 1, S or 1, entries]."""
    width: int
    interleaved: bool
    positions: ir.Value | None = None
    """The rows to gather from the tables first."""


class _Term(NamedTuple):
    column: int
    sign: int = 1
    table: ir.Value | None = None
    entry: int = 0


@dataclass(frozen=True)
class _Sum:
    terms: tuple[_Term, ...]

    def __add__(self, other: _Sum) -> _Sum:
        expect(len(self.terms + other.terms) <= 2, "it adds more than two columns")
        expect(self.terms != other.terms, "it adds a column to itself")
        return _Sum(self.terms + other.terms)

    def __neg__(self) -> _Sum:
        return _Sum(tuple(term._replace(sign=-term.sign) for term in self.terms))

    def times(self, table: ir.Value, entry: int) -> _Sum:
        return _Sum(tuple(term._replace(table=table, entry=entry) for term in self.terms))


def rotation_of(
    value: ir.Value, layout: str, dims: Dims, sizes: ShapeAnalysis
) -> tuple[ir.Value, Rotation] | None:
    """Return what `value` is a rotary embedding of, and how. `dims` are in `layout`'s order."""
    node = value.producer()
    with contextlib.suppress(NoMatchError):
        if node and op(node) == "RotaryEmbedding":
            return inputs_of(node)[0], _of_node(node, layout, dims, sizes)
        if op(node) in ("Add", "Sub", "Concat"):
            return _Reader(layout, dims, sizes).read(value)
    return None


def _of_node(node: ir.Node, layout: str, dims: Dims, sizes: ShapeAnalysis) -> Rotation:
    (x, cos, sin, *_), positions = inputs_of(node), input_at(node, 3)
    expect(all(value in sizes.dims for value in inputs_of(node)), "its shapes are not known")
    heads = node.attributes.get_int("num_heads", 0)
    is_joined = layout == "bshd" and sizes.dims[x][:2] == dims[:2] and heads == dims[2]
    is_split = layout == "bhsd" and sizes.dims[x] == dims
    expect(is_joined if len(sizes.dims[x]) == 3 else is_split, "it has other heads")
    width = node.attributes.get_int("rotary_embedding_dim", 0) or dims[3]
    table = (*sizes.dims[positions], sizes.dims[cos][-1]) if positions else sizes.dims[cos]
    fits = len(table) == 3 and 2 * table[2] == width and sizes.dims[cos] == sizes.dims[sin]
    if not fits or not isinstance(width, int):
        raise NoMatchError("its tables do not fit")
    interleaved = bool(node.attributes.get_int("interleaved", 0))
    return Rotation(cos, sin, table, width, interleaved, positions)


class _Reader:
    def __init__(self, layout: str, dims: Dims, sizes: ShapeAnalysis) -> None:
        self._layout, self._dims, self._sizes = layout, tuple(dims), sizes
        self._inputs: set[ir.Value] = set()
        self._tables: dict[ir.Value, Dims] = {}
        self._left = _MOST_NODES

    def read(self, value: ir.Value) -> tuple[ir.Value, Rotation]:
        found = [set(each.terms) for each in self._columns(value, is_moved=False).ravel()]
        expect(len(self._inputs) == 1, "it has several inputs")
        expect(len(found) == self._dims[3] and len(found[0]) == 2, "it does not turn")
        (x,), width = self._inputs, sum(len(terms) == 2 for terms in found)
        own, other = sorted(found[0], key=lambda term: term.column)
        cos, sin = own.table, other.table
        if cos is None or sin is None or self._tables[cos] != self._tables[sin] or width % 2:
            raise NoMatchError("its tables do not fit")
        rotation = Rotation(cos, sin, self._tables[cos], width, interleaved=other.column == 1)
        expect(rotation.dims[2] in (width, width // 2), "its tables do not fit")
        expect(found == [_wanted(rotation, n) for n in range(len(found))], "it does not turn")
        expect(math.prod(self._tail(x)) == len(found), "it takes a part of its input")
        return x, rotation

    def _has_lead(self, value: ir.Value) -> bool:
        return self._sizes.dims.get(value, ())[:3] == self._dims[:3]

    def _tail(self, value: ir.Value) -> Any:
        tail: Any = self._sizes.dims.get(value, ())[3:]
        is_small = all(isinstance(dim, int) for dim in tail) and math.prod(tail) <= 1024
        expect(self._has_lead(value) and is_small, "its shapes cannot be followed")
        return tail

    def _columns(self, value: ir.Value, is_moved: bool) -> Array:
        """Return the sums along its last axes. With `is_moved`, no arithmetic is followed."""
        self._left -= 1
        expect(self._left > 0, "it is spelt in too many nodes")
        node, tail = value.producer(), self._tail(value)
        kind, given = op(node), inputs_of(node) if node else []
        is_whole = tail == self._dims[3:]
        if node and kind == "Concat":
            axis = self._axis(node.attributes.get_int("axis", 0), value)
            return np.concatenate([self._columns(x, is_moved) for x in given], axis)
        if kind == "Neg":
            return np.negative(self._columns(given[0], is_moved))
        if kind in RESHAPES and self._has_lead(given[0]):
            return self._columns(given[0], is_moved).reshape(tail)
        if node and kind in _PICKS and not is_whole:
            return self._picked(node, value, self._columns(given[0], is_moved=True))
        if kind in ("Add", "Sub") and not is_moved:
            a, b = (self._columns(x, is_moved) for x in given)
            expect(a.shape == b.shape, "it broadcasts")
            return np.asarray(a + (b if kind == "Add" else -b))
        if kind == "Mul" and not is_moved:
            x, table = sorted(given, key=lambda v: (not self._has_lead(v), _is_a_table(v)))
            columns = self._columns(x, is_moved=True)
            self._note(table, columns.shape)
            products = [each.times(table, n) for n, each in enumerate(columns.ravel())]
            return np.array(products).reshape(tail)
        self._inputs.add(value)
        return np.array([_Sum((_Term(n),)) for n in range(math.prod(tail))]).reshape(tail)

    def _axis(self, axis: int, value: ir.Value) -> int:
        axis %= len(self._sizes.dims[value])
        expect(axis >= 3, "it moves heads or tokens")
        return axis - 3

    def _picked(self, node: ir.Node, value: ir.Value, columns: Array) -> Array:
        given, picks = inputs_of(node)[0], picked_by(value, self._sizes)
        for axis, indices in picks.items():
            columns = columns.take(indices, self._axis(axis, given))
        return np.asarray(columns).reshape(self._tail(value))

    def _note(self, table: ir.Value, tail: Dims) -> None:
        own = self._sizes.dims.get(table, ())
        dims = (1,) * (3 + len(tail) - len(own)) + tuple(own)
        named = dict(zip(self._layout, dims[:3], strict=False))
        expect(table in self._sizes.dims and dims[3:] == tail, "its tables do not fit")
        expect(named["h"] == 1, "each head has its own angles")
        self._tables[table] = named["b"], named["s"], math.prod(tail)


def picked_by(value: ir.Value, sizes: ShapeAnalysis) -> dict[int, list[int]]:
    """Return the indices that a Slice, Split or Gather takes to make `value`, by axis."""
    node = value.producer()
    x = node and op(node) in _PICKS and sizes.operands(node)
    if not node or not x:
        raise NoMatchError("it is not a fixed part")
    cuts: Any = [(x.axis(), 0, None, 1)]
    if op(node) == "Slice":
        cuts = slices(x) or [(0, None, None, None)]
    elif op(node) == "Split":
        lengths: Any = [sizes.dims.get(v, [None] * len(x.dims[0]))[x.axis()] for v in node.outputs]
        expect(all(isinstance(length, int) for length in lengths), "it is not a fixed part")
        start = sum(lengths[: value.index()])
        cuts = [(x.axis(), start, start + lengths[value.index() or 0], 1)]
    elif (indices := constant(node.inputs[1])) is not None:
        length = x.dims[0][x.axis()]
        is_inside = isinstance(length, int) and ((-length <= indices) & (indices < length)).all()
        expect(is_inside, "it is not a fixed part")
        return {x.axis(): indices.ravel().tolist()}
    found = {}
    for axis, *cut in cuts:
        size: Any = x.dims[0][axis]
        expect(all(isinstance(n, int) for n in (size, *cut)), "it is not a fixed part")
        found[axis] = list(range(size)[as_slice(size, *cut)])
    return found


def _is_a_table(value: ir.Value) -> bool:
    """Return whether it looks like one. Where there is one head, shapes do not tell."""
    origin = source(value, VIEWS | _PICKS | {"Cast", "Concat", "Expand", "Mul", "Tile"})
    return op(origin.producer()) in ("", "Constant", "Cos", "Sin")


def _wanted(rotation: Rotation, column: int) -> set[_Term]:
    if column >= (width := rotation.width):
        return {_Term(column)}
    partner = column ^ 1 if rotation.interleaved else (column + width // 2) % width
    pair = column // 2 if rotation.interleaved else min(column, partner)
    entry, sign = column if rotation.dims[2] == width else pair, 1 if partner < column else -1
    return {_Term(column, 1, rotation.cos, entry), _Term(partner, sign, rotation.sin, entry)}
