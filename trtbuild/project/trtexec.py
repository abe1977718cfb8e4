"""trtexec's build flags, with its meanings."""

from __future__ import annotations

import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtbuild.api.bench import Benchmark, bench
from trtbuild.api.build import build, check_files, sources
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import copy_engine
from trtbuild.backend.libraries import find_library
from trtbuild.errors import InputError, TrtbuildError, did_you_mean
from trtbuild.gpu.devices import find_gpu, survey
from trtbuild.options.build import BuildOptions
from trtbuild.precisions import FP32, PRECISIONS
from trtbuild.progress import Progress
from trtbuild.runtime.admission import admit
from trtbuild.shapes.feeds import synthesise
from trtbuild.shapes.ranges import Corner, Point, Shape
from trtbuild.shapes.syntax import parse_shapes, parse_size

log = logging.getLogger(__name__)

_REDUCED = [f"--{name}" for name, precision in PRECISIONS.items() if precision.is_reduced]
SWITCHES = (
    *_REDUCED, "--noTF32", "--stronglyTyped", "--explicitBatch", "--versionCompatible",
    "--vc", "--skipInference", "--verbose",
)  # fmt: skip
VALUED = (
    "--onnx", "--saveEngine", "--minShapes", "--optShapes", "--maxShapes", "--shapes", "--profile",
    "--memPoolSize", "--workspace", "--builderOptimizationLevel", "--timingCacheFile",
    "--staticPlugins", "--plugins", "--hardwareCompatibilityLevel", "--device", "--calib",
)  # fmt: skip
_CORNERS: dict[str, Corner] = {"--minShapes": "min", "--optShapes": "opt", "--maxShapes": "max"}
_STAND_INS: dict[Corner, tuple[Corner, ...]] = {
    "min": ("min", "opt", "max"),
    "opt": ("opt", "max", "min"),
    "max": ("max", "opt", "min"),
}
_LEVELS = {
    "none": None,
    "ampere+": "ampere-plus",
    "samecomputecapability": "same-compute-capability",
}
_SPELLINGS = {
    "--timing-cache": "--timingCacheFile",
    "--version-compatible": "--versionCompatible",
    "--hardware-compatibility": "--hardwareCompatibilityLevel",
    "--plugin-library": "--staticPlugins",
    "--optimization-level": "--builderOptimizationLevel",
    **{f"--{corner}-shapes": flag for flag, corner in _CORNERS.items()},
}
Shapes = dict[str, Shape]


@dataclass(frozen=True)
class Request:
    model: Path
    output: Path | None
    options: BuildOptions
    timed_at: Shapes | None
    """The shapes that differ from the first profile's opt. None with --skipInference."""


@contextmanager
def _in_its_words() -> Iterator[None]:
    """Let errors name trtexec's flags, and not ours."""
    try:
        yield
    except TrtbuildError as error:
        for ours, theirs in _SPELLINGS.items():
            error.message = error.message.replace(ours, theirs)
            error.hint = error.hint and error.hint.replace(ours, theirs)
        raise


@_in_its_words()
def parse(arguments: Sequence[str]) -> Request:
    pairs = [*map(_pair, arguments)]
    given = dict(pairs)
    libraries = [value for flag, value in pairs if flag in ("--staticPlugins", "--plugins")]
    for flag in given.keys() - {"--staticPlugins", "--plugins", "--profile", *_CORNERS}:
        if len({value for other, value in pairs if other == flag}) > 1:
            raise InputError(f"{flag} is given twice", hint="give it once")
    if "--onnx" not in given:
        raise InputError("there is no model", hint="give --onnx=model.onnx")
    model = Path(given["--onnx"])
    timed = _shapes(given["--shapes"], "--shapes", model) if "--shapes" in given else {}
    first, *others = _profiles(pairs, model)
    first = {corner: timed | shapes for corner, shapes in first.items()}

    def value(flag: str, read: Callable[[str], Any], default: Any = None) -> Any:
        try:
            return read(given[flag]) if flag in given else default
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{flag} cannot be '{given[flag]}'", hint="see `trtbuild trtexec --help`"
            ) from error

    shapes: dict[str, Any] = {f"{corner}_shapes": own or None for corner, own in first.items()}
    options = BuildOptions(
        **shapes,
        more_shapes=others,
        precision=_precision(given),
        calib=given.get("--calib"),
        tf32="--noTF32" not in given,
        workspace=value("--memPoolSize", _workspace, value("--workspace", parse_size)),
        optimization_level=value("--builderOptimizationLevel", int),
        timing_cache=given.get("--timingCacheFile"),
        plugin_libraries=tuple(map(find_library, libraries)),
        version_compatible=bool({"--versionCompatible", "--vc"} & given.keys()),
        hardware_compatibility=value("--hardwareCompatibilityLevel", lambda v: _LEVELS[v.lower()]),
        device=value("--device", int, 0),
    )
    output = value("--saveEngine", Path)
    return Request(model, output, options, None if "--skipInference" in given else timed)


@_in_its_words()
def execute(request: Request, progress: Progress) -> tuple[Manifest, Benchmark | None]:
    """Build and time the engine. It may have any name, so it is built under another."""
    options, output = request.options, request.output
    check_files(request.model, output, options)
    with tempfile.TemporaryDirectory(prefix="trtbuild-") as folder:
        engine = Path(folder, "model.trtb" if output and is_bundle(output) else "model.engine")
        manifest = build(request.model, engine, options, progress=progress)
        opt, timed = Point.at(manifest.profiles[0], "opt"), request.timed_at or {}
        shapes = {name: shape for name, shape in timed.items() if name not in opt.values}
        point = Point(opt.shapes | shapes, {n: timed.get(n, v) for n, v in opt.values.items()})
        admit(manifest, point, "--shapes")
        if output:
            manifest = replace(manifest, sources=sources(request.model, output, options))
            copy_engine(engine, output, manifest)
        if request.timed_at is None:
            return manifest, None
        if not find_gpu(options.device):
            log.warning("the engine is not run, as %s; --skipInference says so", survey().problem)
            return manifest, None
        sample, libraries = synthesise(manifest.inputs, point), options.plugin_libraries
        return manifest, bench(engine, [sample], device=options.device, plugin_libraries=libraries)


def _pair(argument: str) -> tuple[str, str]:
    flag, _, value = argument.partition("=")
    if flag not in (*SWITCHES, *VALUED):
        nearest = did_you_mean(flag, (*SWITCHES, *VALUED))
        if flag == "--loadEngine":  # The nearest would overwrite it.
            nearest = "time an engine with `trtbuild bench ENGINE`;"
        listed = "`trtbuild trtexec --help` lists those that it takes"
        raise InputError(
            f"trtbuild trtexec has no {flag}", hint=f"{nearest} {listed}" if nearest else listed
        )
    if bool(value) != (flag in VALUED):
        raise InputError(
            f"cannot read '{argument}'", hint=f"write {flag}{'=VALUE' * (flag in VALUED)}"
        )
    return flag, value


def _precision(given: Iterable[str]) -> str:
    asked = [flag for flag in _REDUCED if flag in given]
    if asked and "--stronglyTyped" in given:
        log.warning("%s has no effect with --stronglyTyped, as in trtexec", " and ".join(asked))
        return FP32.name
    if quantised := [flag for flag in asked if PRECISIONS[flag[2:]].levels]:
        asked = [*quantised, *(flag for flag in asked if flag not in (*quantised, "--fp16"))]
    if asked[1:]:
        log.warning(
            "an engine has one reduced type, so of %s the first is used", " and ".join(asked)
        )
    return asked[0].removeprefix("--") if asked else FP32.name


def _workspace(pools: str) -> int | None:
    size = None
    for name, _, text in (pool.rpartition(":") for pool in pools.split(",")):
        if name != "workspace":
            raise InputError(f"--memPoolSize has no pool '{name}' here", hint="give workspace:SIZE")
        size = parse_size(text)
    return size


def _shapes(text: str, flag: str, model: Path) -> Shapes:
    """Parse shapes, whose names may hold one `*`. An exact name goes before that."""
    shapes = parse_shapes(text, flag)
    for pattern in [name for name in shapes if name.count("*") == 1]:
        from trtbuild.model.outline import outline

        form = re.compile(".*".join(map(re.escape, pattern.split("*"))))
        if names := [name for name in outline(model)[1] if form.fullmatch(name)]:
            shapes = dict.fromkeys(names, shapes.pop(pattern)) | shapes
    return shapes


def _profiles(pairs: Sequence[tuple[str, str]], model: Path) -> list[dict[Corner, Shapes]]:
    """Return the profiles. Shape flags follow their --profile, and stand in for missing ones."""
    found: dict[str, dict[Corner, Shapes]] = {}
    current = None if any(flag == "--profile" for flag, _ in pairs) else found.setdefault("0", {})
    for flag, value in pairs:
        if flag == "--profile":
            if value in found:
                raise InputError(
                    f"--profile={value} is given twice", hint="number them 0, 1 and so on"
                )
            current = found[value] = {}
        elif flag in _CORNERS:
            if current is None or _CORNERS[flag] in current:
                raise InputError(
                    f"{flag} belongs to no profile",
                    hint="put --profile=N before each set of shapes",
                )
            current[_CORNERS[flag]] = _shapes(value, flag, model)
    numbers = [*map(str, range(len(found)))]
    if set(found) != set(numbers) or (numbers[1:] and not all(found.values())):
        raise InputError(
            "a --profile is missing, or has no shapes", hint="number them 0, 1 and so on"
        )
    profiles = []
    for given in (found[number] for number in numbers):
        sources = {c: next((s for s in order if s in given), c) for c, order in _STAND_INS.items()}
        for corner, source in sources.items():
            if source != corner:
                log.warning("--%sShapes is taken for --%sShapes too, as in trtexec", source, corner)
        profiles.append({corner: given.get(source, {}) for corner, source in sources.items()})
    return profiles
