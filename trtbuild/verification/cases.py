"""Samples' outputs, judged against those expected."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.runtime.session import Session, run_sample
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Point, Shape
from trtbuild.verification.agreement import agreement
from trtbuild.verification.compare import Difference, compare
from trtbuild.verification.detections import compare_detections

_KEPT_SHAPES = 3


@dataclass(frozen=True)
class Case:
    source: str
    shapes: dict[str, Shape]
    outputs: dict[str, Difference]
    compared: bool = True
    """False where there was no reference, and the outputs were only checked to be finite."""

    @property
    def passed(self) -> bool:
        return not any(difference.fault for difference in self.outputs.values())

    def at_worst(self, again: Case) -> Case:
        """Return the case with each output's worse result of two runs."""
        outputs = {
            name: max(first, again.outputs[name], key=lambda d: (bool(d.fault), d.error))
            for name, first in self.outputs.items()
        }
        return replace(self, outputs=outputs)


def compare_outputs(
    results: Feed,
    expected: Feed | None,
    detections: Sequence[str],
    tolerance: float,
    class_axis: int | None = None,
) -> dict[str, Difference]:
    as_sets = compare_detections(results, expected or {}, detections, tolerance)

    def one(name: str) -> Difference:
        if name not in results:
            return Difference(np.inf, fault="the engine has no such output")
        wanted = None if expected is None else expected[name]
        found = as_sets.get(name) or compare(results[name], wanted, tolerance)
        if wanted is None or name in as_sets:
            return found
        return replace(found, agreement=agreement(results[name], wanted, class_axis))

    return {name: one(name) for name in (results if expected is None else expected)}


def _check(
    session: Session,
    sample: Sample,
    expected: Feed | None,
    tolerance: float,
    class_axis: int | None,
) -> Case:
    """Run a sample twice, as a shape's first call is plain, and later ones replay a graph."""
    shapes = {name: array.shape for name, array in sample.feed.items()}

    def once() -> Case:
        results = run_sample(session, sample)
        outputs = compare_outputs(results, expected, session.detections, tolerance, class_axis)
        if unchecked := [name for name in results if name not in outputs]:
            raise InputError(
                f"nothing is expected for {', '.join(unchecked)} on {sample.source}",
                hint="compare with the model that the engine was built from",
            )
        return Case(sample.source, shapes, outputs, expected is not None)

    return once().at_worst(once()) if session.manifest else once()


class Cases:
    """The results so far, and a few of the samples for checking further loads of the engine.

    Whether a specialised kernel is right can depend on the load, and on the shapes before it.
    """

    def __init__(self, tolerance: float, class_axis: int | None = None) -> None:
        self.results: list[Case] = []
        self.first_failure: Feed | None = None
        self.history: list[Point] = []
        """The shapes that its load had met before the first failure, in order."""
        self._tolerance, self._class_axis = tolerance, class_axis
        self._kept: list[tuple[int, Sample, Feed | None]] = []
        self._met: dict[Point, None] = {}

    def add(self, session: Session, sample: Sample, expected: Feed | None, *, corner: bool) -> None:
        is_new = sample.point(session.shape_inputs) not in self._met
        self.results.append(self._run(session, sample, expected))
        if is_new and (corner or len(self._kept) < _KEPT_SHAPES):
            self._kept.append((len(self.results) - 1, _copied(sample), expected))

    def repeat(self, session: Session) -> None:
        """Run the kept samples on a further load, in the opposite order to the last."""
        self._met.clear()
        self._kept.reverse()
        for number, sample, expected in self._kept:
            self.results[number] = self.results[number].at_worst(
                self._run(session, sample, expected)
            )

    def _run(self, session: Session, sample: Sample, expected: Feed | None) -> Case:
        case = _check(session, sample, expected, self._tolerance, self._class_axis)
        if not case.passed and self.first_failure is None:
            self.first_failure, self.history = _copied(sample).feed, list(self._met)
        self._met[sample.point(session.shape_inputs)] = None
        return case


def _copied(sample: Sample) -> Sample:
    """Return a copy, as a loader may fill the same arrays again for its next sample."""
    return Sample(sample.source, {name: array.copy() for name, array in sample.feed.items()})
