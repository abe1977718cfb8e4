"""An engine that grows to take a shape outside its profiles."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from trtbuild.api.recipe import Recipe
from trtbuild.api.shaping import declare_inputs
from trtbuild.api.staging import staging_folder
from trtbuild.api.verify import verify
from trtbuild.artifact import fingerprint
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import read_manifest
from trtbuild.compiler.analysis.headroom import Widener
from trtbuild.compiler.analysis.runnable import Runnable
from trtbuild.compiler.normalise import normalise
from trtbuild.errors import CheckError, InputError
from trtbuild.files import PathLike, locked
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.limits import MAX_GROWTH
from trtbuild.model.load import Model, load_model
from trtbuild.options.build import BuildOptions
from trtbuild.progress import silent
from trtbuild.runtime.admission import OutOfRangeError
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.session import Session
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.ranges import Point, Range, Ranges, envelope, nearest_excesses
from trtbuild.shapes.statistics import Collection

log = logging.getLogger(__name__)
T = TypeVar("T")
_REMADE = (
    "profiles", "segments", "buffers", "outputs", "kernels", "fusions", "coverage", "regions",
    "batched", "unbatched_because",
)  # fmt: skip


def source_model(engine: Path, manifest: Manifest) -> Model:
    path = engine.parent / manifest.sources.get("model", "")
    hint = "an engine is rebuilt from the model that it was built from; run `trtbuild build` again"
    if not path.is_file():
        raise InputError(f"the model of {engine} is not at {path}", hint=hint)
    model = load_model(path)
    if model.digest != manifest.fingerprint.get("model"):
        raise InputError(f"{path} has changed since {engine} was built", hint=hint)
    return model


def grow(
    engine: Path,
    point: Point,
    *,
    max_growth: float = MAX_GROWTH,
    device: int = 0,
    plugin_libraries: Sequence[PathLike] = (),
    accept: Callable[[Path], None] = lambda staged: None,
) -> bool:
    """Rebuild `engine` to hold `point`, unless another process just has. Returns whether it built.

    `accept` is shown the new engine before that replaces the old, and may raise.
    """
    with locked(engine):
        old = read_manifest(engine)
        if not nearest_excesses(old.profiles, point):
            accept(engine)
            return False
        model, whole = source_model(engine, old), envelope(old.profiles[::-1])
        first = old.grown_from or Point.at(whole, "max").volume
        grown = _grown(model, old, whole, point, max_growth * first)
        last = {name: bounds.widened(grown[name]) for name, bounds in old.profiles[-1].items()}
        log.info("rebuilding %s for %s, up to %s", engine, point, Point.at(grown, "max"))
        ranges = engine.parent / old.sources["ranges"] if "ranges" in old.sources else None
        options = replace(BuildOptions.of(old, plugin_libraries), device=device)
        collected = Collection.read(ranges) if ranges and ranges.exists() else None
        recipe = replace(Recipe.of(old), profiles=[*old.profiles[:-1], last], collection=collected)
        with staging_folder(model.path, engine, options, silent) as staging:
            staged = staging.build(recipe)
            made = {name: getattr(staged.manifest, name) for name in _REMADE}
            checked = old.checked and replace(old.checked, gpu=None, gpu_error=None)
            new = replace(old, **made, grown_from=first, checked=checked)
            staged = replace(staged, manifest=new)
            if old.verified:
                _verify_corners(staged.path, model.path, old.verified.tolerance, options)
            accept(staged.path)
            if ranges:
                before, after = (
                    fingerprint.of_ranges(state, model.digest, whole, engine, old.options)["ranges"]
                    for state in _extend_ranges(ranges, whole, grown)
                )
                if before == old.fingerprint.get("ranges"):  # One that was stale stays so.
                    new = replace(
                        new, fingerprint=old.fingerprint | {"ranges": after}, ranges_digest=None
                    )
            staged.write(engine, new)
    return True


def _grown(model: Model, old: Manifest, whole: Ranges, point: Point, ceiling: float) -> Ranges:
    just = {name: bounds.widened(point.range_of(name)) for name, bounds in whole.items()}
    if Point.at(just, "max").volume > ceiling:
        raise OutOfRangeError(
            f"the engine will not grow to take {point}",
            f"its inputs would hold {Point.at(just, 'max').volume:,} elements, "
            f"and the ceiling is {int(ceiling):,}",
            hint="if such calls are meant, raise --max-growth",
        )
    declare_inputs(model, old.inputs)
    normalise(model.ir)
    runnable = Runnable(model.ir)
    if fault := runnable.fault(point):
        raise InputError(f"the model does not run at {point}", fault, hint="check that input")
    widener = Widener(model.ir, runnable, whole)
    widener.double_to(point)
    return widener.profile if Point.at(widener.profile, "max").volume <= ceiling else just


def _verify_corners(engine: Path, model: Path, tolerance: float, options: BuildOptions) -> None:
    libraries = options.plugin_libraries
    result = verify(
        engine,
        None,
        model=model,
        tolerance=tolerance,
        device=options.device,
        plugin_libraries=libraries,
    )
    if not result:
        raise CheckError(
            "the rebuilt engine does not pass, so the old one stays",
            *result.faults()[:5],
            hint="collect such samples, and run `trtbuild build --verify`",
        )


def _extend_ranges(path: Path, before: Ranges, after: Ranges) -> tuple[Collection, Collection]:
    """Move only the bounds that grew: the engine's others may hold headroom.

    Returns what the file held, and what it holds now.
    """

    def moved(stored: Range, old: Range, new: Range) -> Range:
        low = [
            min(s, n) if n != o else s
            for s, o, n in zip(stored.min, old.min, new.min, strict=False)
        ]
        high = [
            max(s, n) if n != o else s
            for s, o, n in zip(stored.max, old.max, new.max, strict=False)
        ]
        values = stored.values
        if values and old.values and new.values:
            values = moved(values, old.values, new.values)
        return Range(tuple(low), stored.opt, tuple(high), values)

    with locked(path):
        known = Collection.read(path) if path.exists() else Collection(before)
        changed = {
            name: moved(known.ranges.get(name, bounds), bounds, after[name])
            for name, bounds in before.items()
            if after[name] != bounds
        }
        extended = replace(known, ranges=known.ranges | changed)
        extended.write(path)
    return known, extended


class GrowingSession(Session):
    """A `GpuSession` that is replaced when a call is outside its profiles."""

    manifest: Manifest

    def __init__(
        self,
        path: Path,
        first: GpuSession,
        start: Callable[[Path], GpuSession],
        max_growth: float,
        plugin_libraries: Sequence[PathLike],
    ) -> None:
        source_model(path, first.manifest)  # Better to refuse now than in the middle of traffic.
        self._path, self._start = path.absolute(), start
        self._max_growth, self._libraries = max_growth, plugin_libraries
        self._lock = threading.Lock()
        self.stream, self.context, self.gpu = first.stream, first.context, first.gpu
        self.inputs, self.outputs, self.precision = first.inputs, first.outputs, first.precision
        self.detections, self.appended_nms = first.detections, first.appended_nms
        self._current, self.manifest, self.shape_inputs = first, first.manifest, first.shape_inputs
        self.rebuilds, first.records_refusals = 0, False  # Such a call is made again.

    def run(self, inputs: object) -> Feed:
        return self._call(lambda session: session.run(inputs))

    def run_device(self, inputs: object, *, trim: bool = True) -> dict[str, DeviceArray]:
        return self._call(lambda session: session.run_device(inputs, trim=trim))

    def synchronize(self) -> None:
        self._current.synchronize()

    def _call(self, call: Callable[[GpuSession], T]) -> T:
        try:
            return call(self._current)
        except OutOfRangeError as error:
            if (point := error.point) is None:
                raise
        with self._lock:
            if nearest_excesses(self.manifest.profiles, point):
                self._grow(point)
        return call(self._current)

    def _grow(self, point: Point) -> None:
        loaded: list[GpuSession] = []
        with self.context:
            self.rebuilds += grow(
                self._path,
                point,
                max_growth=self._max_growth,
                device=self.gpu.index,
                plugin_libraries=self._libraries,
                accept=lambda path: loaded.append(self._start(path)),
            )
        # The old one is freed as the last call to it ends.
        loaded[0].recorder = self._current.recorder
        loaded[0].records_refusals = False
        self._current, self.manifest = loaded[0], loaded[0].manifest

    def close(self) -> None:
        with self._lock:
            self._current.close()
