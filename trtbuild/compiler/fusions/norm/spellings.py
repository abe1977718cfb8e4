"""Recognise a LayerNorm or an RMS norm by what its nodes compute, however it is spelt."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, is_private, scaling, users
from trtbuild.compiler.analysis.shape_rules import RESHAPES, Operands
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.norm import algebra
from trtbuild.compiler.fusions.norm.algebra import ONE, Polynomial, Term, Variance, single, times
from trtbuild.model.structure import ancestors, op
from trtbuild.shapes.feeds import Array

WHOLE_NORMS = ("LayerNormalization", "RMSNormalization")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MOST_VALUES, _MOST_TERMS = 48, 6


@dataclass(frozen=True)
class Spelling:
    x: ir.Value
    axes: list[int]
    variance: Variance
    scale: Array
    bias: Array
    """Like the scale, a float32 vector over the normalised axes."""
    result: ir.Value

    @property
    def nodes(self) -> list[ir.Node]:
        made = ancestors([self.result], lambda node: self.x not in node.outputs) - {self.x}
        return [node for value in made if (node := value.producer())]


def norm_at(node: ir.Node, sizes: ShapeAnalysis) -> Spelling | None:
    """Return the norm that a node is, or whose first reduction it is."""
    operands = sizes.operands(node)
    if operands is None or not operands.dims[0] or not (axes := _axes(operands)):
        return None
    x = inputs_of(node)[0]
    if not all(isinstance(size := operands.dims[0][axis], int) and size for axis in axes):
        return None
    for start in [x] if op(node) in WHOLE_NORMS else _starts(x):
        is_alike = start.dtype in FLOAT_TYPES and sizes.dims.get(start) == operands.dims[0]
        if is_alike and (found := _Reading(start, axes, sizes, node).norm()):
            return found
    return None


def _axes(x: Operands) -> list[int]:
    if op(x.node) in WHOLE_NORMS:
        return [*range(x.axis(-1), len(x.dims[0]))]
    return sorted(set(x.axes(1, ()) or ()))


def _starts(value: ir.Value) -> list[ir.Value]:
    """Return what a reduction's input may be the square of, or a copy of, the nearest first."""
    found = [value]
    while node := found[-1].producer():
        is_square = op(node) == "Pow" or (op(node) == "Mul" and node.inputs[0] is node.inputs[1])
        if scaled := scaling(node):
            found.append(scaled[0])
        elif is_square or op(node) == "Cast":
            found.append(inputs_of(node)[0])
        else:
            break
    return found


class _Reading:
    """The polynomials of the tensors that are made from x and constants alone."""

    def __init__(self, x: ir.Value, axes: list[int], sizes: ShapeAnalysis, anchor: ir.Node) -> None:
        self._x, self._axes, self._sizes, self._anchor = x, axes, sizes, anchor
        dims = sizes.dims[x]
        self._along = tuple(
            d if n in axes and isinstance(d, int) else 1 for n, d in enumerate(dims)
        )
        self._reduced = tuple(1 if n in axes else d for n, d in enumerate(dims))
        self._known = {x: single(algebra.X)}
        self._variance: Variance | None = None

    def norm(self) -> Spelling | None:
        """Return the first that is found, with the scales and shifts that alone read it."""
        is_whole = op(self._anchor) in WHOLE_NORMS
        waiting = deque([self._anchor] if is_whole else users(self._x))
        while waiting and len(self._known) < _MOST_VALUES:
            if (value := self._read(waiting.popleft())) is None:
                continue
            if found := self._spelling(value):
                while is_private(found.result) and (
                    longer := self._spelling(self._read(users(found.result)[0]))
                ):
                    found = longer
                return found if self._anchor in found.nodes else None
            waiting += users(value)
        return None

    def _spelling(self, value: ir.Value | None) -> Spelling | None:
        if value is None or self._variance is None:
            return None
        affine = algebra.as_affine(known := self._known[value], self._variance)
        if op(value.producer()) in WHOLE_NORMS and known.keys() <= {ONE}:  # Its scale is 0.
            affine = np.zeros(()), known.get(ONE, np.zeros(()))
        if not affine:
            return None
        scale, bias = (np.broadcast_to(a, self._along).astype(np.float32).ravel() for a in affine)
        return Spelling(self._x, self._axes, self._variance, scale, bias, value)

    def _read(self, node: ir.Node) -> ir.Value | None:
        """Work out the polynomial of a node's result, and return the tensor that has it."""
        result, x = node.outputs[0], self._sizes.operands(node)
        if result in self._known or node.graph is not self._anchor.graph or x is None:
            return None
        if result.dtype not in FLOAT_TYPES or len(node.outputs) > 1:
            return None
        given = inputs_of(node)[: 1 if op(node) in REDUCTIONS else None]
        operands = [each for each in map(self._operand, given) if each is not None]
        found = self._compute(x, *operands) if len(operands) == len(given) else None
        if op(node) in REDUCTIONS and not x.attribute("keepdims", 1):
            if not is_private(result) or op(restoring := users(result)[0]) not in RESHAPES:
                return None
            result = restoring.outputs[0]
            found = found if self._sizes.dims.get(result) == self._reduced else None
        if found is None or len(found) > _MOST_TERMS:
            return None
        self._known[result] = found
        return result

    def _operand(self, value: ir.Value) -> Polynomial | None:
        if value in self._known:
            return self._known[value]
        array = self._sizes.constant(value)
        if array is None or array.ndim > len(self._along):
            return None
        pairs = zip(array.shape[::-1], self._along[::-1], strict=False)
        is_along = all(size in (1, wanted) for size, wanted in pairs)
        return single(ONE, array) if is_along and np.isfinite(array).all() else None

    def _compute(self, x: Operands, a: Polynomial, *rest: Polynomial) -> Polynomial | None:
        kind = op(x.node)
        match kind, rest:
            case "Cast" | "Identity", ():
                return a
            case "Neg", ():
                return algebra.plus({}, a, -1)
            case "Add" | "Sub", (b,):
                return algebra.plus(a, b, 1 if kind == "Add" else -1)
            case "Mul", (b,):
                return times(a, b)
            case "Div", (b,):
                return None if (inverse := algebra.reciprocal(b)) is None else times(a, inverse)
            case "Reciprocal", ():
                return self._power(a, -1)
            case "Sqrt", ():
                return self._power(a, 0.5)
            case "Pow", (b,) if b.keys() == {ONE} and b[ONE].size == 1:
                return self._power(a, b[ONE].item())
            case ("Max", (b,)) if not (a and b):  # A variance that rounding may have made negative.
                return a or b if algebra.as_variance(a or b) else None
        if kind not in (*REDUCTIONS, *WHOLE_NORMS) or _axes(x) != self._axes:
            return None
        if x.dims[0] != self._sizes.dims[self._x]:
            return None
        if kind in WHOLE_NORMS:
            return self._whole(x, *rest) if x.node.inputs[0] is self._x else None
        mean = algebra.mean_of(times(a, a) if kind == "ReduceSumSquare" else a)
        count = 1 if kind == "ReduceMean" else math.prod(self._along)
        return None if mean is None else times(mean, single(ONE, count))

    def _whole(
        self, x: Operands, scale: Polynomial, bias: Polynomial | None = None
    ) -> Polynomial | None:
        variance = Variance(op(x.node) == WHOLE_NORMS[0], x.attribute("epsilon", 1e-5))
        if not self._divides_by(variance):
            return None
        return algebra.plus(times(algebra.normal(variance), scale), bias or {})

    def _power(self, a: Polynomial, power: float) -> Polynomial | None:
        if power == 2:
            return times(a, a)
        if power == -1:
            return algebra.reciprocal(a)
        found = algebra.as_variance(a) if abs(power) == 0.5 else None
        if found is None or not self._divides_by(found[0]):
            return None
        return single(Term(inverse=round(-2 * power)), found[1] ** power)

    def _divides_by(self, variance: Variance) -> bool:
        """Say what `Term.inverse` stands for, and return whether it stood for nothing else."""
        self._variance = self._variance or variance
        return self._variance == variance
