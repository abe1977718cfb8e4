"""Move each rounding to levels into the kernel that makes the tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, is_private, users
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.unit import Unit
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, is_named, op, stand_for
from trtbuild.plugins.attention.attention import Attention
from trtbuild.plugins.conv.pool import Pool
from trtbuild.plugins.norm.rows import NONE, RowOperator
from trtbuild.plugins.quantised.product import Product
from trtbuild.plugins.quantised.rounding import Quantise, QuantisedPool
from trtbuild.plugins.spec import Operator


def _with_levels(maker: ir.Node, x: ir.Value, rounding: Quantise, keeps: bool) -> Operator | None:
    """Return the operator that also gives the levels of `x`, its first output, as its last."""
    own = operator_of(maker) if x is maker.outputs[0] else None
    levels, zero_point = rounding.levels, rounding.zero_point
    if isinstance(own, Product) and not own.levels:
        if own.activation == "gelu" and not keeps:  # They are within 5e-4, far less than a level.
            own = replace(own, activation="gelu_tanh")
        return replace(own, levels=levels, zero_point=zero_point, keeps_floats=keeps)
    if isinstance(own, RowOperator) and own.levels_to == NONE != own.to and not zero_point:
        return replace(own, levels_to=levels, to=own.to if keeps else NONE)
    if isinstance(own, Attention) and not (own.levels or keeps or zero_point):
        return replace(own, levels=levels)
    if isinstance(own, Pool) and own.mode == "max" and not keeps:
        return QuantisedPool(own.strides, own.pads, own.dilations, levels, zero_point, own.window)
    return None


class Hoister:
    def __init__(self, unit: Unit) -> None:
        self._dims, self._editor = unit.shapes.dims, Editor(unit.model.graph)
        self._spared = unit.spared

    def hoist(self, node: ir.Node, rounding: Quantise) -> None:
        x, factors = inputs_of(node)
        views: list[ir.Node] = []
        while (maker := x.producer()) and self._keeps_channels(maker) and is_private(x):
            views.insert(0, maker)
            x = inputs_of(maker)[0]
        if not maker or constant(factors) is None or is_named([x], self._spared):
            return
        keeps = not is_private(x)
        if not (operator := _with_levels(maker, x, rounding, keeps)):
            return
        if isinstance(operator, QuantisedPool) and (
            levels := self._pooled(maker, operator, factors)
        ):
            self._take(maker, x, [levels], keeps=False)
        else:
            emit = Emitter(self._editor, maker)
            made = emit.operator(operator, *maker.inputs, factors)
            levels = self._take(maker, x, made, keeps=keeps)
        for view in (view for view in views if op(view) != "Cast"):
            (seen,) = view.outputs
            view.replace_input_with(0, levels)
            seen.name, seen.type = self._editor.name(f"{seen.name}/levels"), levels.type
            levels = seen
        self._editor.replace(node.outputs[0], levels)

    def _keeps_channels(self, node: ir.Node) -> bool:
        is_upcast = op(node) == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT
        if op(node) not in RESHAPES and not is_upcast:
            return False
        given, made = (self._dims.get(v, ())[-1:] for v in (inputs_of(node)[0], node.outputs[0]))
        return bool(given) and given == made

    def _take(
        self, old: ir.Node, x: ir.Value, made: Sequence[ir.Value], *, keeps: bool
    ) -> ir.Value:
        """Replace the node's results, and return the levels."""
        for before, after in zip(old.outputs[not keeps :], made[:-1], strict=True):
            self._dims[after] = self._dims.get(before, ())
            stand_for(after, [before])
            self._editor.take_over(before, after)
        for reader in () if keeps else {*x.consumers()} - {*users(x)}:  # Those read its shape.
            reader.replace_input_with(0, made[-1])
        for index in range(len(old.inputs)):
            old.replace_input_with(index, None)
        return made[-1]

    def _pooled(self, pool: ir.Node, operator: QuantisedPool, factors: ir.Value) -> ir.Value | None:
        """Pool the levels, if the kernel before can give them. Rounding keeps their order."""
        x, array = inputs_of(pool)[0], constant(factors)
        maker, keeps = x.producer(), not is_private(x)
        if not maker or array is None or (array < 0).any():
            return None
        if not isinstance(earlier := _with_levels(maker, x, operator, keeps), Product):
            return None
        made = Emitter(self._editor, maker).operator(earlier, *maker.inputs, factors)
        levels = self._take(maker, x, made, keeps=keeps)
        return Emitter(self._editor, pool).operator(replace(operator, zero_point=0), levels)[0]
