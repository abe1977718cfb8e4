"""Put our operators in the place of a product whose operands are dequantised."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.activations import activation_of
from trtbuild.compiler.analysis.matching import NoMatchError, expect, inputs_of, only_user
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.conv.layouts import TO_FIRST, TO_LAST, window_of
from trtbuild.compiler.fusions.quantised.operands import (
    Rounded,
    bias_of,
    has_results_first,
    rounded,
    weights_of,
)
from trtbuild.compiler.passes.fold_affine import affine
from trtbuild.compiler.unit import Unit
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import collected_as, constant, is_named, op
from trtbuild.plugins.quantised.conv import QuantisedConv
from trtbuild.plugins.quantised.linear import QuantisedLinear
from trtbuild.plugins.quantised.product import DEEPEST, Product
from trtbuild.plugins.quantised.rounding import Quantise
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.statistics import fits_fp16

_HALF = ir.DataType.FLOAT16


def why_not_ours(node: ir.Node, weights: Sequence[int], sizes: ShapeAnalysis) -> str | None:
    """Return why our kernels cannot take a product with weights of that shape, as it has them."""
    is_conv, x = op(node) == "Conv", sizes.operands(node)
    if op(node) == "ConvTranspose" or node.attributes.get_int("group", 1) > 1:
        return "our kernels have no quantised convolution that is grouped or transposed"
    if not x or node.outputs[0] not in sizes.dims:
        return "its shapes are not known"
    if len(weights) != (4 if is_conv else 2) or x.attribute("transA"):
        return "our quantised kernels take only matrices and two-dimensional convolutions"
    channels = weights[has_results_first(node)]
    if channels % 16 or channels * math.prod(weights[2:]) > DEEPEST:
        return f"our quantised kernels take channels in multiples of 16, up to {DEEPEST:,} a sum"
    try:
        window_of(x, list(weights[2:])) if is_conv else None
    except NoMatchError as why:
        return str(why)
    return None


@dataclass(frozen=True)
class _Found:
    """A product with what its epilogue has taken so far."""

    operator: Product
    scales: Array
    bias: Array
    nodes: tuple[ir.Node, ...]
    residual: ir.Value | Rounded | None = None

    @property
    def end(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


class Products:
    """A replacer of a graph's quantised products, which rounds each tensor once for each scale."""

    def __init__(self, unit: Unit) -> None:
        self._unit, self.sizes, self.editor = unit, unit.shapes, Editor(unit.model.graph)
        self._made: dict[tuple[Rounded, bool], ir.Value] = {}
        self._taken: set[ir.Node] = set()

    def replace(self, node: ir.Node) -> None:
        x, weights, is_conv = self._rounded(node.inputs[0]), weights_of(node), op(node) == "Conv"
        levels, width = weights.levels, len(weights.levels)
        why = why_not_ours(node, levels.shape[:: 1 if has_results_first(node) else -1], self.sizes)
        expect(not why, why or "")
        expect(x.levels.removeprefix("u") == levels.dtype.name, "its operands differ in type")
        expect(self._fits(node.outputs[0]), "its result must stay in FP32")
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        scales, bias = alpha * x.scale * weights.scales, beta * bias_of(node, width)
        if x.zero_point:
            bias = bias - x.zero_point * scales * levels.reshape(width, -1).sum(1, np.int64)
        found = _Found(QuantisedLinear(), scales, bias, (node,))
        if is_conv and (operands := self.sizes.operands(node)):
            conv = QuantisedConv(*window_of(operands, list(levels.shape[2:])))
            expect(not (x.zero_point and any(conv.pads)), "it pads an input with a zero point")
            found, levels = self._grown(replace(found, operator=conv)), levels.transpose(TO_LAST)
        self._emit(found, x, levels)

    def _rounded(self, value: ir.Value | None) -> Rounded:
        """Return its levels, which in a plan are signed, as plugins cannot have uint8."""
        found = rounded(value)
        if found.levels != "uint8" or self._unit.is_bundle:
            return found
        return replace(found, levels="int8", zero_point=found.zero_point - 128)

    def _fits(self, value: ir.Value) -> bool:
        """Return whether FP16 may hold it. Before the downcast, its magnitude tells."""
        known, named = self._unit.magnitudes or {}, self._unit.named.values()
        if value.dtype != ir.DataType.FLOAT:
            return value.dtype == _HALF
        names = {*collected_as(value), getattr(value.producer(), "name", None)}
        is_kept = any(not names.isdisjoint(each) for each in named)
        return not is_kept and all(fits_fp16(known.get(n, 0.0)) for n in collected_as(value))

    def _may_take(self, *nodes: ir.Node) -> bool:
        ends = [node.outputs[0] for node in nodes]
        is_free = self._taken.isdisjoint(nodes) and not is_named(ends, self._unit.spared)
        return is_free and all(end in self.sizes.dims and self._fits(end) for end in ends)

    def _grown(self, found: _Found) -> _Found:
        """Return a convolution with the scales, shifts, residual and activation after it."""
        while (user := only_user(found.end)) and self._may_take(user):
            by = affine(user, found.end, len(found.bias))
            if not by or not np.isfinite(by[0] + by[1]).all():
                break
            scales, bias = found.scales * by[0], found.bias * by[0] + by[1]
            found = replace(found, scales=scales, bias=bias, nodes=(*found.nodes, user))
        found = self._added(found, "before")
        active = activation_of(found.end, 4)
        if not active or not self._may_take(*active.nodes):
            return found
        operator = replace(found.operator, activation=active.name, alpha=active.alpha)
        found = replace(found, operator=operator, nodes=(*found.nodes, *active.nodes))
        return found if found.residual else self._added(found, "after")

    def _added(self, found: _Found, place: str) -> _Found:
        user, dims, width = only_user(found.end), self.sizes.dims, len(found.bias)
        if not user or op(user) != "Add" or width % 8 or not self._may_take(user):
            return found
        other = inputs_of(user)[user.inputs[0] is found.end]
        if dims.get(other) != dims[found.end] or not self._fits(other):
            return found
        operator = replace(found.operator, residual=place)
        found = replace(found, operator=operator, nodes=(*found.nodes, user), residual=other)
        with contextlib.suppress(NoMatchError):
            skip = self._rounded(other)
            expect(width % 16 == 0 and (place == "before" or not skip.zero_point), "")
            operator = replace(operator, residual_scale=skip.scale)
            bias = found.bias - skip.zero_point * skip.scale
            found = replace(found, operator=operator, bias=bias, residual=skip)
        return found

    def _emit(self, found: _Found, x: Rounded, levels: Array) -> None:
        emit, is_conv = Emitter(self.editor, found.nodes[-1]), levels.ndim == 4
        width, extra = len(levels), -len(levels) % 8
        inputs = [self._levels(emit, x, is_conv, levels.shape[-1])]
        for array in (levels, found.scales.astype(np.float32), found.bias.astype(np.float32)):
            more = np.zeros((extra, *array.shape[1:]), array.dtype)
            inputs.append(emit.value(np.ascontiguousarray(np.concatenate([array, more]))))
        if isinstance(found.residual, Rounded):
            inputs.append(self._levels(emit, found.residual, is_conv, width))
        elif found.residual:
            inputs.append(emit.cast(emit("Transpose", found.residual, perm=TO_LAST), _HALF))
        (result,) = emit.operator(found.operator, *inputs)
        result = emit.slice(result, -1, 0, width) if extra else result
        result = emit("Transpose", result, perm=TO_FIRST) if is_conv else result
        result = emit.cast(result, found.end.dtype or _HALF)
        self.sizes.dims[result] = self.sizes.dims[found.end]
        self._taken.update(found.nodes)
        self.editor.take_over(found.end, result)

    def _levels(self, emit: Emitter, x: Rounded, is_image: bool, channels: int) -> ir.Value:
        """Emit its levels. A product with a number for each channel goes into their factors."""
        if (x, is_image) not in self._made:
            source, factors = x.source, np.full(channels, 1 / x.scale)
            if found := self._smoothing(source, channels, 2 * is_image):
                source, factors = found[0], factors * found[1]
            given = emit("Transpose", source, perm=TO_LAST) if is_image else source
            operator = Quantise(x.levels, x.zero_point)
            (self._made[x, is_image],) = emit.operator(operator, given, factors.astype(np.float32))
            if not is_image and source in self.sizes.dims:
                self.sizes.dims[self._made[x, is_image]] = self.sizes.dims[source]
        return self._made[x, is_image]

    def _smoothing(
        self, x: ir.Value, channels: int, trailing: int
    ) -> tuple[ir.Value, Array] | None:
        if not (maker := x.producer()) or op(maker) != "Mul":
            return None
        source, by = sorted(inputs_of(maker), key=lambda given: constant(given) is not None)
        array, dims = constant(by), self.sizes.dims
        if array is None or source not in dims or dims[source] != dims.get(x):
            return None
        is_along = array.size == channels and array.shape[-1 - trailing :][:1] == (channels,)
        is_along = is_along and array.ndim > trailing
        return (source, array.astype(np.float64).ravel()) if is_along or array.size == 1 else None
