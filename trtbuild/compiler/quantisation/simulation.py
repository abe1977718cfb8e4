"""Run a graph on the CPU with any of its layers quantised, and measure what that does."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor as Pool
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.quantisation import Scaling
from trtbuild.compiler.quantisation.layers import Layer
from trtbuild.compiler.quantisation.operands import Weights, along, rounded_input
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.stages import Stages, lean_executor
from trtbuild.model.structure import constant, input_at, name_of
from trtbuild.precisions import ONE_SAMPLE, Precision
from trtbuild.shapes.feeds import Array, Feed

_MOST_COMPARED = 1 << 16
"""Elements of one tensor of one sample. More are thinned out evenly."""
_LEAST_SPREAD = 0.005
"""An output counts as varying by at least this share of its size, which is ten steps of FP16."""
_MOST_SAMPLES = 0.75
"""This share of the samples must each be within twice the error of them all."""


@dataclass(frozen=True)
class Variant:
    """A quantised layer, ready to run."""

    scaling: Scaling
    weights: Array | None = None
    correction: Array | None = None


def _thinned(array: Array) -> Array:
    stride = array.size // _MOST_COMPARED + 1
    while math.gcd(stride, array.size) > 1 < stride:  # Or it could miss whole channels.
        stride += 1
    return array.ravel()[::stride].astype(np.float64)


def relative_error(
    got: Sequence[Array], wanted: Sequence[Array], least: float = _LEAST_SPREAD
) -> float:
    """Return the norm of the difference over that of the wanted arrays less their mean.

    An offset, such as a classifier's logits may have, would otherwise hide the error. The divisor
    is no less than that `least` share of their whole norm.
    """
    if any(ours.shape != theirs.shape for ours, theirs in zip(got, wanted, strict=True)):
        return math.inf
    ours, theirs = np.concatenate(got), np.concatenate(wanted)
    ours, theirs = ours[is_finite := np.isfinite(theirs)], theirs[is_finite]
    gap = float(np.sqrt(np.square(ours - theirs).sum()))
    if not gap:
        return 0.0
    spread = max(theirs.var(), least**2 * np.square(theirs).mean()) * theirs.size
    return gap / math.sqrt(spread) if spread and math.isfinite(gap) else math.inf


class Simulation:
    def __init__(
        self,
        model: ir.Model,
        layers: Sequence[Layer],
        judged: Sequence[ir.Value],
        precision: Precision,
        pool: Pool,
    ) -> None:
        self._layers = {layer.node: layer for layer in layers}
        self._stages, self._precision = Stages(model, self._layers, judged), precision
        self._products = {layer: _alone(layer.node, model) for layer in layers if not layer.is_skip}
        self._judged, self._pool = [*map(name_of, judged)], pool

    def variant(self, layer: Layer, weights: Weights | None, scaling: Scaling) -> Variant:
        if weights is None:
            return Variant(scaling)
        made = weights.quantised(scaling, self._precision)
        scales = along(made.scales, layer.weight_axes[1], made.levels.ndim)
        alpha = layer.node.attributes.get_float("alpha", 1.0)
        correction = None if made.correction is None else made.correction * alpha
        return Variant(scaling, made.levels * scales, correction)

    def _result(
        self, variants: Mapping[Layer, Variant], node: ir.Node, known: Mapping[str, Array]
    ) -> Array:
        layer = self._layers[node]
        x, variant = known[name_of(layer.input)], variants.get(layer)
        dtype, x = x.dtype, x.astype(np.float32, copy=False)
        if variant:
            x = rounded_input(layer, variant.scaling, x, self._precision)
        if layer.is_skip:
            result: Array = x + known[name_of(node.inputs[1 - layer.index])]  # type: ignore[arg-type]
            return result.astype(dtype, copy=False)
        feed = {"x": x, "w": variant.weights if variant else layer.weights}
        if bias := input_at(node, 2):
            feed["b"] = known.get(name_of(bias), constant(bias))
        arrays = {name: np.asarray(array, np.float32) for name, array in feed.items()}
        result = self._products[layer].run(arrays)["y"]
        if variant and variant.correction is not None:
            result += along(variant.correction, layer.axis, result.ndim)
        return result.astype(dtype, copy=False)

    def states(self, feeds: Sequence[Feed]) -> Iterator[tuple[Layer, list[Feed]]]:
        """Yield each layer, with what each sample has come to by then with nothing quantised."""
        runs = [self._stages.steps(feed, functools.partial(self._result, {})) for feed in feeds]
        for layer in self._layers.values():
            yield layer, [known for _, known in self._pool.map(next, runs)]

    def results(self, layer: Layer, variant: Variant | None, states: Sequence[Feed]) -> list[Array]:
        """Return the layer's own result from each of those states."""
        result = functools.partial(self._result, {layer: variant} if variant else {}, layer.node)
        return [*self._pool.map(lambda known: _thinned(result(known)), states)]

    def answers(
        self, variants: Mapping[Layer, Variant], states: Sequence[Feed], start: Layer | None = None
    ) -> list[list[Array]]:
        """Return the judged tensors of each sample, from its inputs or from a layer's states."""

        def answer(known: Feed) -> list[Array]:
            compute = functools.partial(self._result, variants)
            with np.errstate(all="ignore"):
                ends = self._stages.run(known, compute, start.node if start else None)
            return [_thinned(ends[name]) for name in self._judged]

        return [*self._pool.map(answer, states)]


def worst_error(got: Sequence[Sequence[Array]], wanted: Sequence[Sequence[Array]]) -> float:
    """Return the largest of the judged tensors' errors, each over as many samples as `got` has."""
    return max(map(_error, zip(*got, strict=True), zip(*wanted[: len(got)], strict=True)))


def _error(got: Sequence[Array], wanted: Sequence[Array]) -> float:
    """Count the samples one by one too, as a few loud ones would hide the error of the others."""
    each = [relative_error([a], [b], least=1) for a, b in zip(got, wanted, strict=True)]
    usual = np.quantile(each, _MOST_SAMPLES, method="inverted_cdf")
    return max(relative_error(got, wanted), float(usual) / ONE_SAMPLE)


def _alone(node: ir.Node, model: ir.Model) -> Executor:
    """Load that product in FP32, with all its operands as inputs."""
    names = "xwb"[: 3 if input_at(node, 2) else 2]
    inputs = [ir.val(name, ir.DataType.FLOAT) for name in names]
    result = ir.val("y", ir.DataType.FLOAT)
    copy = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=[result])
    opsets = {"": model.opset_imports[""]}
    graph = ir.Graph(inputs, [result], nodes=[copy], opset_imports=opsets, name="product")
    return lean_executor(ir.Model(graph, ir_version=model.ir_version))
