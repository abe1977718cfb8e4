"""Choose each layer's scaling, and the layers to leave, by the errors that they cause."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from trtbuild.artifact.quantisation import Scaling
from trtbuild.compiler.quantisation.layers import Layer
from trtbuild.compiler.quantisation.operands import Weights
from trtbuild.compiler.quantisation.simulation import (
    Simulation,
    Variant,
    relative_error,
    worst_error,
)
from trtbuild.progress import Progress
from trtbuild.shapes.feeds import Feed

Candidates = Callable[[Layer, Weights | None], Iterable[Scaling]]

_SMOOTHING_GAIN = 0.85
"""Smoothing costs a multiplication, so it must bring a layer's error down to this share."""
_HOPELESS, _NEAR = 1.3, 0.9
"""Of the error allowed: beyond one a choice gets no more samples, and from the other it will do."""
_GUESSES = 4


@dataclass(frozen=True)
class Trials:
    """The held-out samples that each measurement runs. Each list starts as the next one does."""

    harm: Sequence[Feed]
    scaling: Sequence[Feed]
    outputs: Sequence[Feed]


@dataclass
class Placement:
    scalings: dict[Layer, Scaling] = field(default_factory=dict)
    """Of the layers that are quantised."""
    errors: dict[Layer, float] = field(default_factory=dict)
    harms: dict[Layer, float] = field(default_factory=dict)
    error: float | None = None


def place(
    simulation: Simulation,
    candidates: Candidates,
    worths: Mapping[Layer, float],
    trials: Trials,
    allowed: float,
    progress: Progress,
    *,
    shares: bool = False,
) -> Placement:
    """Quantise as much as keeps the outputs' error `allowed`. `worths` are the layers' gains.

    With `shares`, the first layer that reads a tensor chooses its scale for them all.
    """
    found, variants = Placement(), dict[Layer, Variant]()
    first: dict[tuple[ir.Value, int], Scaling] = {}

    def offered(layer: Layer, weights: Weights | None) -> Iterable[Scaling]:
        own, taken = candidates(layer, weights), first.get((layer.input, layer.axis))
        return [replace(taken, means=next(iter(own)).means)] if taken and shares else own

    for layer, states in simulation.states(trials.scaling):
        progress("Choosing scales", len(variants), len(worths))
        found.errors[layer], variants[layer] = _best(simulation, layer, offered, states)
        first.setdefault((layer.input, layer.axis), variants[layer].scaling)
    wanted = simulation.answers({}, trials.outputs)

    def error_with(layers: Iterable[Layer]) -> float:
        progress("Measuring the outputs' error", 0, None)
        if not (chosen := {layer: variants[layer] for layer in fused(layers)}):
            return 0.0
        got = simulation.answers(chosen, trials.scaling)
        if worst_error(got, wanted) < _HOPELESS * allowed:
            got += simulation.answers(chosen, trials.outputs[len(got) :])
        return worst_error(got, wanted)

    chosen, found.error = [*variants], error_with(variants)
    if found.error > allowed:
        for layer, states in simulation.states(trials.harm):
            progress("Measuring each layer's harm", len(found.harms), len(worths))
            got = simulation.answers({layer: variants[layer]}, states, layer)
            found.harms[layer] = worst_error(got, wanted)
        chosen.sort(key=lambda layer: found.harms[layer] ** 2 / worths[layer])
        harms = [found.harms[layer] for layer in chosen]
        count, found.error = most_within(
            allowed, harms, found.error, lambda n: error_with(chosen[:n])
        )
        del chosen[count:]
    found.scalings = {layer: variants[layer].scaling for layer in fused(chosen)}
    return found


def fused(layers: Iterable[Layer]) -> list[Layer]:
    """Return them, less the skip connections whose convolutions are not among them."""
    nodes = {layer.node: layer for layer in layers}
    return [layer for layer in nodes.values() if layer.product in nodes]


def _best(
    simulation: Simulation, layer: Layer, candidates: Candidates, states: Sequence[Feed]
) -> tuple[float, Variant]:
    weights, wanted = (
        None if layer.is_skip else Weights(layer),
        simulation.results(layer, None, states),
    )

    def tried(scaling: Scaling) -> tuple[float, Variant]:
        variant = simulation.variant(layer, weights, scaling)
        return relative_error(simulation.results(layer, variant, states), wanted), variant

    def cost(trial: tuple[float, Variant]) -> float:
        return trial[0] / (_SMOOTHING_GAIN if trial[1].scaling.smoothing else 1)

    return min(map(tried, candidates(layer, weights)), key=cost)


def most_within(
    allowed: float, harms: Sequence[float], of_all: float, measure: Callable[[int], float]
) -> tuple[int, float]:
    """Return how many of the first layers are measured to stay within the error, and their error.

    Harms add about as independent noises do, which guides the first tries. Later ones bisect.
    """
    sums = np.sqrt(np.cumsum(np.square([0, *harms])))
    (low, error), high, last = (0, 0.0), len(harms), (len(harms), of_all)
    for tries in range(len(harms)):
        ratio = last[1] / sums[last[0]] if 0 < sums[last[0]] < math.inf > last[1] > 0 else 1
        count = int(np.searchsorted(sums * ratio, allowed, "right")) - 1
        if high - low == 1 or (
            low and (count <= low or error > _NEAR * allowed or tries >= _GUESSES)
        ):
            break
        count = min(max(count, low + 1), high - 1) if tries < _GUESSES else (low + high) // 2
        last = count, measure(count)
        if last[1] <= allowed:
            low, error = last
        else:
            high = count
    return low, error
