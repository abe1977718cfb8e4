"""Run samples for the figures that quantisation needs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtbuild.calibration.probe import Observation, Probe
from trtbuild.calibration.sample import Sample
from trtbuild.cpu.ort import RunError
from trtbuild.model.dependence import made_from_data
from trtbuild.model.edit import clone
from trtbuild.model.structure import label, name_of, op
from trtbuild.progress import Progress, silent
from trtbuild.shapes.calibration import MOST_SAMPLES, Activation, Calibration, Kept, key
from trtbuild.shapes.feeds import is_float

CHANNEL_AXES = {"Conv": 1, "ConvTranspose": 1, "MatMul": -1, "Gemm": -1}
"""The products that may be quantised, with the axis of their input that they sum over."""
_AFFINE = ("BatchNormalization", "Add", "Mul", "Identity")
_HELD_OUT = 4
"""At most one sample in this many is held out, with its repeats."""


@dataclass(frozen=True)
class Watched:
    """A node with an input that may be quantised."""

    node: str
    input: str
    axis: int


def _watch(graph: ir.Graph) -> tuple[dict[str, Watched], set[Watched]]:
    """Return the products with weights, and the sums of a convolution and another tensor.

    A product goes by the name of its result, and by those of the scales and shifts after it.
    """
    live, products, sums = made_from_data(graph), dict[str, Watched](), set[Watched]()

    def watched(node: ir.Node, value: ir.Value, axis: int) -> Watched:
        while op(maker := value.producer()) == "Identity" and maker and maker.inputs[0]:
            value = maker.inputs[0]
        return Watched(label(node), name_of(value), axis)

    for node in graph:
        given, result = [value for value in node.inputs if value in live], name_of(node.outputs[0])
        origins = [products.get(name_of(value)) for value in given]
        if op(node) in CHANNEL_AXES and given and given[0] is node.inputs[0]:
            if node.inputs[1] not in live:
                products[result] = watched(node, given[0], CHANNEL_AXES[op(node)])
        elif op(node) in _AFFINE and len(given) == 1 and origins[0]:
            products[result] = origins[0]
        elif op(node) == "Add" and any(origin and origin.axis == 1 for origin in origins):
            sums.update(watched(node, value, 1) for value in given)
    return products, sums


class Calibrator:
    def __init__(self, model: ir.Model) -> None:
        self._model = clone(model)
        self.products, sums = _watch(self._model.graph)
        self._watched = sorted({(w.input, w.axis) for w in (*self.products.values(), *sums)})
        self.calibration, self._sources = Calibration(), dict[str, str]()

    @functools.cached_property
    def _probe(self) -> Probe:
        return Probe(self._model, whole={name for name, _ in self._watched})

    def offer(self, sample: Sample) -> None:
        if not (kept := Kept.of(sample.feed)).size:
            return
        self._sources[kept.digest] = sample.source
        self.calibration = self.trimmed(self.calibration + Calibration(kept={kept.digest: kept}))

    def trimmed(self, calibration: Calibration) -> Calibration:
        """Return it with no more whole samples than a collection keeps."""
        return self._counting(calibration, calibration.surplus())

    def settled(self, calibration: Calibration, progress: Progress) -> Calibration:
        """Return it with every sample counted, but for those that are to be held out."""
        usual = calibration.without(calibration.surplus()).kept.values()
        most = (calibration.samples - sum(kept.count - 1 for kept in usual)) // _HELD_OUT
        beyond = calibration.surplus(min(max(most, 1), MOST_SAMPLES))
        if not (calibration.counted or beyond):
            beyond = [*calibration.kept][-1:]
        whole = self._counting(calibration, beyond, progress)
        for digest, kept in whole.kept.items():  # FP16 must hold these too.
            whole += Calibration(magnitudes=self._observe(digest, kept).magnitudes or {})
        return whole

    def _observe(self, digest: str, kept: Kept) -> Observation:
        source = self._sources.pop(digest, "a sample that the calibration keeps")
        try:
            return self._probe.observe(kept.feed)
        except RunError as error:
            message = f"the model does not run on {source}"
            raise RunError(message, *error.details, hint=error.hint) from error

    def _counting(
        self, calibration: Calibration, digests: Sequence[str], progress: Progress = silent
    ) -> Calibration:
        whole = calibration.without(digests)
        for done, digest in enumerate(digests):
            progress("Calibrating", done, len(digests))
            kept = calibration.kept[digest]
            seen = self._observe(digest, kept)
            activations = {
                key(name, axis): Activation.of(seen.arrays[name], axis, kept.count)
                for name, axis in self._watched
                if is_float(seen.arrays[name].dtype)
            }
            whole += Calibration(activations, seen.magnitudes or {}, kept.count)
        return whole
