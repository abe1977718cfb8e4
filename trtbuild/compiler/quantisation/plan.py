"""Decide how a compiled model is quantised."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.artifact.quantisation import LayerRecord, Quantisation, Scaling
from trtbuild.calibration.calibrator import Watched
from trtbuild.compiler.analysis.work import is_product, multiply_adds, typical_shapes
from trtbuild.compiler.quantisation.candidates import candidates
from trtbuild.compiler.quantisation.judged import judged_tensors
from trtbuild.compiler.quantisation.layers import Layer, find_layers, reads_a_signal, unsuited
from trtbuild.compiler.quantisation.levels import scale_for
from trtbuild.compiler.quantisation.operands import Weights
from trtbuild.compiler.quantisation.placement import Placement, fused, place
from trtbuild.compiler.quantisation.simulation import Simulation
from trtbuild.compiler.quantisation.trials import share_out
from trtbuild.compiler.unit import Unit
from trtbuild.model.dependence import reads_contents
from trtbuild.model.structure import all_nodes, ancestors, collected_as, label, op
from trtbuild.progress import Progress
from trtbuild.shapes.calibration import Activation, key
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.statistics import LARGEST

log = logging.getLogger(__name__)

_MARGIN = 0.9
"""The share of the budget that is spent. The rest is for data that was not held out."""
_LITTLE = 0.02
"""Of the multiply-adds."""
_SKIP_WORTH = 32
"""The multiply-adds that one byte less of a skip connection's traffic is taken to be worth."""


@dataclass(frozen=True)
class Evidence:
    """What is known of the original model's tensors."""

    watched: Mapping[str, Watched]
    """Its products, by the names of their results."""
    activations: Mapping[str, Activation]
    calibrated: int
    held_out: Sequence[Feed]
    cache: Mapping[str, float] | None = None
    """Clipping points that the user has, which go before the activations."""

    def origin(self, layer: Layer) -> Watched | None:
        made = () if layer.is_skip else collected_as(layer.node.outputs[0])
        return next((self.watched[name] for name in made if name in self.watched), None)

    def _input(self, layer: Layer) -> tuple[str, int]:
        origin = self.origin(layer)
        return (origin.input, origin.axis) if origin else (collected_as(layer.input)[0], layer.axis)

    def activation(self, layer: Layer) -> Activation | None:
        name, axis = self._input(layer)
        seen = self.activations.get(key(name, axis))
        return seen.whole() if seen and axis != layer.axis else seen

    def limit(self, layer: Layer) -> float | None:
        """Return the cache's clipping point for the layer's input, or else its magnitude."""
        if self.cache is not None:
            return self.cache.get(self._input(layer)[0])
        return seen.largest if (seen := self.activation(layer)) else None


def plan(
    exact: Unit, rounded: Unit, evidence: Evidence, spent: float, progress: Progress
) -> Quantisation:
    """Decide on the graph before its downcast. `spent` is the error that `rounded` has already."""
    graph, options = exact.model.graph, exact.options
    shape_of = typical_shapes(exact.shapes, exact.profile)
    work = {node: multiply_adds(node, shape_of) for node in all_nodes(graph) if is_product(node)}
    layers = {layer.node: layer for layer in find_layers(graph)}
    left = _reasons([*layers.values()], exact, rounded, evidence)
    total = sum(work.values())
    for layer in layers.values():
        if 0 < work.get(layer.node, 0) < _LITTLE * total and reads_a_signal(layer):
            left.setdefault(layer, "it is little of the work, and would round the model's input")
    # An epilogue of ours writes one set of levels, so the readers of a tensor share its scaling.
    if shares := exact.policy.prefers("quantised"):
        lone = _lone_skips([layer for layer in layers.values() if layer not in left])
        left |= dict.fromkeys(lone, "it would take a kernel of its own to round it")
    suited = fused(layer for layer in layers.values() if layer not in left)
    skipped = {layer.input for layer in suited if layer.is_skip and shares}

    def scalings(layer: Layer, weights: Weights | None) -> Iterable[Scaling]:
        if evidence.cache is None and (seen := evidence.activation(layer)):
            found = candidates(seen, weights, options)
            return (each for each in found if not (each.smoothing and layer.input in skipped))
        scale = scale_for(evidence.limit(layer) or 0.0, exact.precision)
        return [Scaling("from the cache", float(scale))]

    judged = judged_tensors(graph, (layer.node.outputs[0] for layer in suited))
    if evidence.held_out:
        measured = ancestors(judged, reads_contents)
        unmeasured = (layer for layer in suited if layer.node.outputs[0] not in measured)
        left |= dict.fromkeys(
            unmeasured, "a selection or noise comes first, so its error is unknown"
        )
        suited = fused(layer for layer in suited if layer not in left)
    found, held_out = Placement(error=0.0), len(evidence.held_out)
    if not evidence.held_out:
        found = Placement({layer: next(iter(scalings(layer, None))) for layer in suited})
    elif suited:
        trials, held_out = share_out(exact, evidence.held_out, total)
        worths = {
            layer: work.get(layer.node) or _SKIP_WORTH * math.prod(shape_of(layer.input)) or 1
            for layer in suited
        }
        allowed = math.sqrt(max((_MARGIN * options.budget) ** 2 - spent**2, 0))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            simulation = Simulation(exact.model, suited, judged, exact.precision, pool)
            found = place(simulation, scalings, worths, trials, allowed, progress, shares=shares)

    def record(node: ir.Node) -> LayerRecord:
        share = work.get(node, 0) / max(total, 1)
        if not (layer := layers.get(node)):
            inner = node.graph is not graph
            why = "it is inside an If or a Loop" if inner else f"{op(node)} is not quantised"
            return LayerRecord(label(node), collected_as(node.outputs[0])[0], share, left=why)
        origin, scaling = evidence.origin(layer), found.scalings.get(layer)
        why = left.get(layer, "it would take the outputs past the error budget")
        if layer.is_skip and all(other.node is not layer.product for other in found.scalings):
            why = "its convolution is not quantised"
        return LayerRecord(
            origin.node if origin else label(node),
            layer.key,
            share,
            scaling,
            None if scaling else why,
            found.errors.get(layer),
            found.harms.get(layer),
        )

    records = [record(node) for node in all_nodes(graph) if node in work or node in layers]
    error = None if found.error is None else math.hypot(found.error, spent)
    return Quantisation(records, options.budget, evidence.calibrated, held_out, error)


def _lone_skips(layers: Sequence[Layer]) -> list[Layer]:
    """Return the skip connections that no quantised product reads or makes."""
    products = [layer for layer in layers if not layer.is_skip]
    near = {value for layer in products for value in (layer.input, layer.node.outputs[0])}
    return [layer for layer in layers if layer.input not in near]


def _reasons(
    layers: Sequence[Layer], exact: Unit, rounded: Unit, evidence: Evidence
) -> dict[Layer, str]:
    """Return why each of the layers that are not even tried is left."""
    downcast = {layer.key: layer for layer in find_layers(rounded.model.graph)}
    kept = {name: why for why, names in rounded.report.kept_in_fp32.items() for name in names}
    used = ancestors(exact.model.graph.outputs, reads_contents)

    def reason(layer: Layer) -> str | None:
        if layer.node.outputs[0] not in used:
            return "only its shape is used"
        if why := unsuited(layer, exact):
            return why
        if not (twin := downcast.get(layer.key)) or twin.input.dtype != ir.DataType.FLOAT16:
            why = kept.get(label(twin.node if twin else layer.node))
            return f"it stays in FP32: {why}" if why else "it is not in FP16"
        if (limit := evidence.limit(layer)) is None:
            source = "the samples gave" if evidence.cache is None else "the cache has"
            return f"{source} no scale for its input"
        return None if limit <= 4 * LARGEST else "its input is beyond FP16's range"

    return {layer: why for layer in layers if (why := reason(layer))}
