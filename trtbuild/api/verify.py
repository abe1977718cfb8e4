"""Compare an engine's answers with the original model's."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtbuild import serial
from trtbuild.api.recipe import Recipe
from trtbuild.api.staging import staging_folder
from trtbuild.calibration.arrays import read_arrays
from trtbuild.calibration.data import Data, array_files
from trtbuild.calibration.sample import Sample
from trtbuild.calibration.sources import Samples
from trtbuild.errors import InputError
from trtbuild.files import PathLike
from trtbuild.options.build import BuildOptions
from trtbuild.precisions import PRECISIONS, TF32_TOLERANCE
from trtbuild.progress import Progress, silent
from trtbuild.runtime.admission import OutOfRangeError
from trtbuild.runtime.opening import open_session
from trtbuild.runtime.session import Session, Specialization, run_sample
from trtbuild.shapes.feeds import Feed, synthesise
from trtbuild.shapes.ranges import CORNERS, Point, varies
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
    tolerance: float | None = None,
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
        tolerance: The relative error allowed. By default it follows the engine's precision.
        bisect: Find the first tensor that differs from `model`'s, by building the engine again.
        loads: How often to load the engine. Each further load checks the corners and three more
            shapes, in the opposite order. By default 2 if kernels are specialised, and else 1.
    """
    if (model is None) == (expected is None):
        raise InputError(
            "verify needs one thing to compare with", hint="give --model or --expected"
        )
    if bisect and model is None:
        raise InputError("--bisect needs the model's own tensors", hint="give --model")
    if loads is not None and loads < 1:
        raise InputError(f"verify cannot load the engine {loads} times", hint="give 1 or more")
    start = functools.partial(
        open_session,
        Path(engine),
        device=device,
        specialization=specialization,
        plugin_libraries=plugin_libraries,
        progress=progress,
    )
    with start() as session:
        limit = _tolerance(session) if tolerance is None else tolerance
        if data is None and not (model and corners and session.manifest):
            raise InputError("there is nothing to verify on", hint="give DATA")
        samples = None if data is None else Samples(data, session.inputs, session.shape_inputs)
        reference = _from_model(Path(model), session) if model else _Stored(Path(expected or ""))
        cases, first = Cases(limit), None
        for sample in samples or ():
            first = first or sample
            cases.add(session, sample, reference(sample), corner=False)
            progress("Verifying samples", len(cases.results), samples.total if samples else None)
        if isinstance(reference, _Stored):
            reference.check_spent(len(cases.results))
        for sample in _corners(session, first) if corners else ():
            progress(f"Verifying {sample.source}", 0, None)
            try:
                answers = reference(sample) if model else None
            except InputError as error:
                log.warning("%s has no reference: %s", sample.source, " ".join(error.details))
                answers = None
            try:
                cases.add(session, sample, answers, corner=True)
            except OutOfRangeError as error:  # Made-up data may decide any size inside.
                log.warning("%s is not verified: %s", sample.source, " ".join(error.details))
    loads = loads or (2 if _specialises(session, specialization) else 1)
    for done in range(1, loads):
        if cases.first_failure is None:
            progress("Verifying further loads", done, loads)
            with start() as session:
                cases.repeat(session)
    failure = cases.first_failure
    result = Verification(failure is None, limit, cases.results, None, failure)
    if not (bisect and model and failure):
        return result
    from trtbuild.api.bisect import bisect_engine
    from trtbuild.verification.bisect import bisect_graph

    if (manifest := session.manifest) is None:
        return replace(result, departure=bisect_graph(Path(engine), Path(model), failure, limit))
    options = replace(BuildOptions.of(manifest, plugin_libraries), device=device or 0)
    with staging_folder(Path(model), Path(engine), options, progress) as staging:
        strategy = specialization or manifest.specialization
        found = bisect_engine(staging, Recipe.of(manifest), failure, limit, strategy, cases.history)
    return replace(result, departure=found)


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
    if checked and checked.spread is not None:
        return checked.tolerance  # That of a quantised model.
    has_tf32 = session.manifest and session.manifest.options.get("tf32")
    return max(PRECISIONS[session.precision].tolerance, TF32_TOLERANCE if has_tf32 else 0)


def _from_model(path: Path, checked: Session) -> Callable[[Sample], Feed]:
    from trtbuild.runtime.cpu_session import CpuSession

    session = CpuSession(path, append_nms=checked.appended_nms)
    return lambda sample: run_sample(session, sample)


class _Stored:
    """The expected outputs in a folder, in the order of the samples."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = array_files([str(folder)])
        self._remaining = iter(self._files)

    def __call__(self, sample: Sample) -> Feed:
        path = next(self._remaining, None)
        arrays = None if path is None else read_arrays(path)
        if not isinstance(arrays, dict):
            raise self._mismatch(f"{self._folder} has no .npz for {sample.source}")
        return arrays

    def check_spent(self, samples: int) -> None:
        if samples != len(self._files):
            raise self._mismatch(
                f"{self._folder} has {len(self._files)} files for {samples} samples"
            )

    def _mismatch(self, message: str) -> InputError:
        return InputError(message, hint=f"fill it with `trtbuild run MODEL DATA -o {self._folder}`")
