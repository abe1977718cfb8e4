"""The original model's answers on a few samples, and how others' are judged beside them.

Rounding reorders near ties, which is no fault, and then changes all that follows. So where a model
selects, as TopK and NMS do, it is judged by what it selects from, and by how much it keeps.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.calibration.sample import Sample
from trtbuild.cpu.executor import Executor
from trtbuild.cpu.rounding import own_precision
from trtbuild.model.dependence import (
    detection_outputs,
    is_random,
    known_only_on_the_device,
    made_from_data,
    reads_contents,
    selects,
    shape_operands,
)
from trtbuild.model.edit import expose
from trtbuild.model.structure import all_nodes, name_of, op, reads
from trtbuild.precisions import TF32_TOLERANCE, Precision, coarsest
from trtbuild.shapes.feeds import Array, Feed, is_float
from trtbuild.verification.compare import Difference, compare
from trtbuild.verification.detections import compare_detections
from trtbuild.verification.sensitivity import is_quantised, nudged, quantised_tolerance, shaken

_MOST_RESELECTED, _MOST_UNMATCHED, _FEW_DETECTIONS = 0.25, 0.5, 8
_MOST_RESIZED = 0.1
_UNSTABLE = 0.02
"""An output that the last bit of the inputs moves by more is noise, as a vocoder's phase can be."""


@dataclass
class Verdict:
    error: float = 0.0
    faults: list[str] = field(default_factory=list)
    excused: set[str] = field(default_factory=set)
    """Outputs that differ only after a selection among near ties."""


def default_tolerance(model: ir.Model, precision: Precision) -> float:
    """Return the tolerance of the coarsest type in the build, or in the model itself."""
    if is_quantised(model.graph):
        return quantised_tolerance(0)
    return max(
        coarsest([precision.dtype]).tolerance, own_precision(model.graph).tolerance, TF32_TOLERANCE
    )


def _sized_by_rounding(graph: ir.Graph) -> set[str]:
    """Return the tensors whose sizes follow from rounded floats, as predicted durations do."""
    data, rounded, sized = known_only_on_the_device(graph), set[ir.Value](), set[ir.Value]()
    for node in graph:
        given = reads(node)
        if not (rounded.isdisjoint(shape_operands(node)) and sized.isdisjoint(given)):
            sized.update(node.outputs)
        is_rounding = op(node) in ("Round", "Ceil", "Floor") and not data.isdisjoint(given)
        if is_rounding or (reads_contents(node) and not rounded.isdisjoint(given)):
            rounded.update(node.outputs)
    return {*map(name_of, sized)}


def _is_a_little_resized(got: Array, want: Array) -> bool:
    if got.shape == want.shape or got.ndim != want.ndim or not is_float(got.dtype):
        return False
    return np.allclose(got.shape, want.shape, rtol=_MOST_RESIZED) and _is_as_loud(got, want)


def _is_as_loud(got: Array, want: Array) -> bool:
    ours, theirs = (np.linalg.norm(array.astype(np.float64)) for array in (got, want))
    return bool(theirs / 2 < ours < theirs * 2)


class Reference:
    def __init__(
        self, model: ir.Model, samples: Sequence[Sample], tolerance: float, *, adapts: bool = False
    ) -> None:
        """Take a normalised model over. With `adapts`, a quantised one may raise the tolerance."""
        self.spread = 0.0 if adapts and is_quantised(model.graph) else None
        """How far noise of the size of rounding has moved its answers."""
        self.samples, self.tolerance, self.answers = samples, tolerance, list[Feed]()
        self._outputs = [*map(name_of, model.graph.outputs)]
        self._detections = detection_outputs(model.graph)
        self._choices: dict[str, int | None] = {}
        """The indices that the first selections give, each with its axis if it has several."""
        self.watched: list[str] = []
        live, selected, random = made_from_data(model.graph), set[ir.Value](), set[ir.Value]()
        for node in model.graph:
            given, inside = reads(node), list(all_nodes([node]))
            if any(map(is_random, inside)) or not random.isdisjoint(given):
                random.update(node.outputs)
            elif not selected.isdisjoint(given):
                selected.update(node.outputs)
            elif any(map(selects, inside)) and not live.isdisjoint(given):
                selected.update(node.outputs)
                self.watched += [name_of(value) for value in given if value in live]
                if op(node) in ("TopK", "ArgMax", "ArgMin", "MaxPool"):
                    axis = node.attributes.get_int("axis", -1) if op(node) == "TopK" else None
                    self._choices[name_of(node.outputs[-1])] = axis
        self._selected, self._random = ({*map(name_of, each)} for each in (selected, random))
        self.watched += self._choices
        self._model = model
        self._executor: Executor | None = None
        self._shaken: Executor | None = None
        self._nudged: dict[int, Feed] = {}
        self.unstable: dict[str, float] = {}
        expose(model.graph, self.watched)

    @functools.cached_property
    def _rounded(self) -> set[str]:
        return _sized_by_rounding(self._model.graph)

    def answer(self, number: int, deadline: float) -> Feed:
        """Return the original's answer to a sample. They are asked for in order."""
        if number == len(self.answers):
            self._executor = self._executor or Executor(self._model, literal=True)
            self.answers.append(self._executor.run(self.samples[number].feed, deadline))
            if self.spread is not None:
                self._shaken = self._shaken or Executor(shaken(self._model), literal=True)
                moved = self._shaken.run(self.samples[number].feed, deadline)
                if (error := self.judge(number, moved, rounds=True).error) < np.inf:
                    self.spread = max(self.spread, error)
                    self.tolerance = quantised_tolerance(self.spread)
            if len(self.answers) == len(self.samples):
                self._executor = self._shaken = None  # Their copies of the weights are freed.
        return self.answers[number]

    def keep(self, numbers: Sequence[int]) -> None:
        """Forget all samples but those, which have been answered, and number them anew."""
        self.samples, self._nudged = [self.samples[number] for number in numbers], {}
        self.answers = [self.answers[number] for number in numbers]

    def judge(
        self, number: int, results: Feed, *, rounds: bool, share: float = 1.0, resizes: bool = False
    ) -> Verdict:
        """Judge results at a `share` of the tolerance.

        With `rounds`, near ties may move, and with `resizes`, so may lengths from rounded floats.
        """
        expected, tolerance, verdict = self.answers[number], self.tolerance * share, Verdict()
        as_sets = compare_detections(results, expected, self._detections, self.tolerance)
        is_same_choice = bool(self._choices) and all(
            name in results and np.array_equal(results[name], expected[name])
            for name in self._choices
        )
        for name, want in expected.items():
            got, is_output = results.get(name), name in self._outputs
            if name in self._random or not isinstance(want, np.ndarray):
                continue
            if got is None or (not is_output and got.shape != want.shape):
                verdict.faults += [f"{name}: it is missing"] if is_output else []
                continue
            found = as_sets.get(name) or _compare(got, want, tolerance)
            if found.fault and rounds and name in self._selected:
                may_move = name in as_sets or not is_same_choice
                if may_move and self._is_near(name, got, want, as_sets.get(name)):
                    verdict.excused.update([name] if is_output else [])
                    continue
            if resizes and name in self._rounded and _is_a_little_resized(got, want):
                verdict.excused.update([name] if is_output else [])
                continue
            if found.fault and name not in self._selected and self._is_unstable(number, name, got):
                continue
            verdict.error = max(verdict.error, 0.0 if name in as_sets else found.error)
            if found.fault:
                verdict.faults.append(f"{self.samples[number].source}: {name}: {found.fault}")
        return verdict

    def _is_unstable(self, number: int, name: str, got: Array) -> bool:
        """Return whether the model itself does not keep that output, and `got` is as loud."""
        want = self.answers[number][name]
        if self.spread is not None or not is_float(want.dtype) or got.shape != want.shape:
            return False
        if number not in self._nudged:
            feed = nudged(self.samples[number].feed)
            self._nudged[number] = Executor(self._model, literal=True).run(feed)
        moved = _compare(self._nudged[number][name], want, self.tolerance).error
        if not (max(self.tolerance, _UNSTABLE) < moved < np.inf and _is_as_loud(got, want)):
            return False
        self.unstable[name] = max(moved, self.unstable.get(name, 0))
        return True

    @property
    def notes(self) -> list[str]:
        """The outputs that cannot be checked, and why."""
        return [f"{name}, which is random" for name in self._outputs if name in self._random] + [
            f"{name}, but for its shape and loudness: the model's own answer moves by {moved:.2g} "
            "when the last bit of its inputs does"
            for name, moved in self.unstable.items()
        ]

    def _is_near(self, name: str, got: Array, want: Array, as_set: Difference | None) -> bool:
        if is_float(got.dtype) and np.isfinite(want).all() and not np.isfinite(got).all():
            return False
        if as_set:
            return as_set.error <= _MOST_UNMATCHED or max(len(got), len(want)) < _FEW_DETECTIONS
        if name not in self._choices:
            return True
        if got.shape != want.shape:
            return False
        if (axis := self._choices[name]) is None:
            return bool(np.mean(got != want) <= _MOST_RESELECTED)
        rows = (np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (got, want))
        return bool(
            np.mean([~np.isin(a, b) for a, b in zip(*rows, strict=True)]) <= _MOST_RESELECTED
        )


def _compare(got: Array, want: Array, tolerance: float) -> Difference:
    """Compare two arrays, but for the elements that are NaN in the original."""
    if is_float(want.dtype) and got.shape == want.shape and (is_nan := np.isnan(want)).any():
        got, want = got[~is_nan], want[~is_nan]
    return compare(got, want, tolerance)
