"""Compare an engine's answers with the original model's, or with another engine's."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtbuild import serial
from trtbuild.api.recipe import Recipe
from trtbuild.api.references import OtherSession, Stored
from trtbuild.api.staging import staging_folder
from trtbuild.artifact.edges import Edges
from trtbuild.calibration.data import Data
from trtbuild.calibration.sample import Sample
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.options.build import BuildOptions
from trtbuild.plugins.alarms import BadDataError
from trtbuild.precisions import FP16, PRECISIONS, TF32_TOLERANCE
from trtbuild.progress import Progress, silent
from trtbuild.runtime.admission import OutOfRangeError
from trtbuild.runtime.edges import samples_for
from trtbuild.runtime.opening import open_session
from trtbuild.runtime.session import Session, Specialization
from trtbuild.shapes.feeds import Feed, synthesise
from trtbuild.shapes.ranges import CORNERS, Point, varies
from trtbuild.verification.agreement import Agreement, total
from trtbuild.verification.cases import Case, Cases
from trtbuild.verification.compare import Mismatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verification:
    """The result of `verify`, which is true if it passed."""

    passed: bool
    tolerance: float
    cases: list[Case]
    departure: Mismatch | None = None
    """`mismatch`, under the name that it has in release 0.1.0 and in JSON."""
    first_failure: Feed | None = field(default=None, repr=False, metadata=serial.UNSTORED)
    agreement: dict[str, Agreement] | None = None
    """For each output, in the task's terms, over the real samples."""

    @property
    def mismatch(self) -> Mismatch | None:
        """With `bisect`, where the first failing case goes wrong."""
        return self.departure

    def faults(self) -> list[str]:
        return [
            f"{case.source} ({Point(case.shapes)}): {name}: {difference.fault}"
            for case in self.cases
            for name, difference in case.outputs.items()
            if difference.fault
        ]

    def __bool__(self) -> bool:
        return self.passed


def verify(
    engine: PathLike,
    data: Data | None,
    *,
    model: PathLike | None = None,
    expected: PathLike | None = None,
    against: PathLike | None = None,
    tolerance: float | None = None,
    class_axis: int | None = None,
    corners: bool = True,
    bisect: bool = False,
    loads: int | None = None,
    device: int | None = None,
    specialization: Specialization | None = None,
    plugin_libraries: Sequence[PathLike] = (),
    progress: Progress = silent,
) -> Verification:
    """Check each sample, and the corners of each profile. A mismatch is returned, not raised.

    Args:
        engine: An engine, or an ONNX file to run on the CPU.
        model: The original model, to run with ONNX Runtime.
        expected: Instead of `model`, a folder with one .npz for each sample, as `run` writes.
        against: Instead of `model`, another engine, or an ONNX file to run on the CPU.
        tolerance: The relative error allowed. By default it follows the coarser precision.
        class_axis: The axis along which top classes and rows' cosines are taken. By default it is
            the last, or the second of an output that has four or more.
        bisect: Find the first tensor that differs from `model`'s, by building the engine again.
        loads: How often to load the engine. Each further load checks the corners and three more
            shapes, in the opposite order. By default 2 if kernels are specialised, and else 1.
    """
    if [model, expected, against].count(None) != 2:
        raise InputError(
            "verify needs one thing to compare with",
            hint="give --model or --expected, or --against another engine",
        )
    if bisect and model is None:
        raise InputError("--bisect needs the model's own tensors", hint="give --model")
    if loads is not None and loads < 1:
        raise InputError(f"verify cannot load the engine {loads} times", hint="give 1 or more")
    start = functools.partial(
        open_session,
        device=device,
        specialization=specialization,
        plugin_libraries=plugin_libraries,
        progress=progress,
    )
    with start(Path(engine)) as session, ExitStack() as stack:
        _check_axis(class_axis, session)
        if data is None and not (expected is None and corners and session.manifest):
            raise InputError("there is nothing to verify on", hint="give DATA")
        samples = None if data is None else samples_for(session, data)
        limit = _tolerance(session)
        reference: OtherSession | Stored
        if against is not None:
            other = stack.enter_context(start(Path(against)))
            reference = OtherSession(session, other, Path(against))
            limit = max(limit, _tolerance(other))
        elif model is not None:
            reference = OtherSession(session, _cpu_model(Path(model), session), Path(model))
        else:
            reference = Stored(Path(expected or ""))
        limit = limit if tolerance is None else tolerance
        cases, first, real = Cases(limit, class_axis), None, list[int]()
        for sample in samples or ():
            first = first or sample
            real += [len(cases.results)] if sample.is_real else []
            cases.add(session, sample, _chosen(reference(sample), session), corner=False)
            progress("Verifying samples", len(cases.results), samples.total if samples else None)
        if isinstance(reference, Stored):
            reference.check_spent(len(cases.results))
        for sample in _corners(session, first) if corners else ():
            progress(f"Verifying {sample.source}", 0, None)
            try:
                answers = _chosen(reference(sample), session) if expected is None else None
            except InputError as error:
                log.warning("%s has no reference: %s", sample.source, " ".join(error.details))
                answers = None
            try:
                cases.add(session, sample, answers, corner=True)
            except (OutOfRangeError, BadDataError) as error:
                # Made-up data may decide any size inside, or be what the model refuses too.
                if isinstance(error, BadDataError) and answers is not None:
                    raise
                log.warning("%s is not verified: %s", sample.source, " ".join(error.details))
    loads = loads or (2 if _specialises(session, specialization) else 1)
    for done in range(1, loads):
        if cases.first_failure is None:
            progress("Verifying further loads", done, loads)
            with start(Path(engine)) as session:
                cases.repeat(session)
    failure = cases.first_failure
    agreement = _agreement([cases.results[number] for number in real])
    result = Verification(failure is None, limit, cases.results, None, failure, agreement or None)
    if not (bisect and model and failure):
        return result
    from trtbuild.api.bisect import bisect_engine
    from trtbuild.verification.bisect import bisect_graph

    if (manifest := session.manifest) is None:
        found = bisect_graph(Path(engine), Path(model), failure, limit, session.edges)
        return replace(result, departure=found)
    options = replace(BuildOptions.of(manifest, plugin_libraries), device=device or 0)
    with staging_folder(Path(model), Path(engine), options, progress) as staging:
        strategy = specialization or manifest.specialization
        found = bisect_engine(staging, Recipe.of(manifest), failure, limit, strategy, cases.history)
    return replace(result, departure=found)


def _agreement(cases: Sequence[Case]) -> dict[str, Agreement]:
    names = dict.fromkeys(name for case in cases for name in case.outputs)
    totals = {n: total(c.outputs[n].agreement for c in cases if n in c.outputs) for n in names}
    return {name: found for name, found in totals.items() if found}


def _specialises(session: Session, specialization: Specialization | None) -> bool:
    if not (manifest := session.manifest) or not manifest.backend.is_rtx:
        return False
    return varies(manifest.profiles) and (specialization or manifest.specialization) != "none"


def _corners(session: Session, like: Sample | None) -> Iterator[Sample]:
    """Yield a real sample, cropped or repeated to fit each corner."""
    seen = set()
    for number, profile in enumerate(session.manifest.profiles if session.manifest else ()):
        for corner in CORNERS:
            if (point := Point.at(profile, corner)) not in seen:
                seen.add(point)
                feed = synthesise(session.inputs, point, like.feed if like else None)
                yield Sample(f"the {corner} of profile {number}", feed)


def _tolerance(session: Session) -> float:
    checked = session.manifest and session.manifest.checked
    quantised = session.manifest and session.manifest.quantisation
    if checked and (quantised or checked.spread is not None):
        return checked.tolerance
    if quantised:
        return max(2 * quantised.budget, FP16.tolerance)
    ends = (session.edges and session.edges.io_precision) or session.precision
    has_tf32 = session.manifest and session.manifest.options.get("tf32")
    own = max(PRECISIONS[name].tolerance for name in (session.precision, ends))
    return max(own, TF32_TOLERANCE if has_tf32 else 0)


def _cpu_model(path: Path, checked: Session) -> Session:
    from trtbuild.runtime.cpu_session import CpuSession

    outputs = checked.edges.outputs if checked.edges else None
    return CpuSession(path, append_nms=checked.appended_nms, edges=Edges(outputs))


def _chosen(answers: Feed, session: Session) -> Feed:
    """Return the answers, less those that the engine was built to leave out."""
    if not (session.edges and session.edges.outputs):
        return answers
    return {spec.name: answers[spec.name] for spec in session.outputs if spec.name in answers}


def _check_axis(axis: int | None, session: Session) -> None:
    ranks = [len(spec.shape) for spec in session.outputs if spec.shape is not None]
    if (
        axis is not None
        and len(ranks) == len(session.outputs)
        and not -max(ranks) <= axis < max(ranks)
    ):
        raise InputError(
            f"no output has an axis {axis}", *map(str, session.outputs), hint="change --class-axis"
        )
