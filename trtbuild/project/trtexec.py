"""trtexec's command, and its flags for building, with its meanings."""

from __future__ import annotations

import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtbuild.api.build import build, check_files, sources
from trtbuild.api.inputs import files_read
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.storage import copy_engine, read_manifest, write_engine
from trtbuild.backend.libraries import find_library
from trtbuild.errors import InputError, MachineError, TrtbuildError, did_you_mean
from trtbuild.files import sidecar
from trtbuild.gpu.devices import find_gpu, survey
from trtbuild.options.build import BuildOptions
from trtbuild.ownership import ENGINE, REPORT, TIMING_CACHE, check_outputs
from trtbuild.precisions import FP32, PRECISIONS
from trtbuild.progress import Progress
from trtbuild.project import trtexec_running as running
from trtbuild.runtime.foreign import read_foreign
from trtbuild.runtime.session import is_onnx
from trtbuild.shapes.ranges import Corner, Shape
from trtbuild.shapes.syntax import parse_shapes, parse_size

log = logging.getLogger(__name__)

_REDUCED = [f"--{name}" for name, precision in PRECISIONS.items() if precision.is_reduced]
SWITCHES = (
    *_REDUCED, "--noTF32", "--stronglyTyped", "--explicitBatch", "--versionCompatible",
    "--vc", "--skipInference", "--verbose", *running.SWITCHES,
)  # fmt: skip
VALUED = (
    "--onnx", "--saveEngine", "--minShapes", "--optShapes", "--maxShapes", "--shapes", "--profile",
    "--memPoolSize", "--workspace", "--builderOptimizationLevel", "--timingCacheFile",
    "--staticPlugins", "--plugins", "--hardwareCompatibilityLevel", "--device", "--calib",
    "--profilingVerbosity", "--loadEngine", *running.VALUED,
)  # fmt: skip
_WHEN_LOADING = {
    "--loadEngine", "--shapes", "--optShapes", "--staticPlugins", "--plugins", "--device",
    "--skipInference", "--verbose", "--profilingVerbosity", *running.SWITCHES, *running.VALUED,
}  # fmt: skip
_VERBOSITIES = "layer_names_only", "detailed", "none", "default", "verbose"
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
    model: Path | None
    output: Path | None
    options: BuildOptions
    timed_at: Shapes | None
    """The shapes that differ from the first profile's opt. None with --skipInference."""
    inference: running.Inference
    engine: Path | None = None
    """The one to load, if there is no model."""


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
    if not given.keys() & {"--onnx", "--loadEngine"}:
        raise InputError("there is no model", hint="give --onnx=model.onnx, or --loadEngine=FILE")

    def value(flag: str, read: Callable[[str], Any], default: Any = None) -> Any:
        try:
            return read(given[flag]) if flag in given else default
        except (ValueError, KeyError) as error:
            raise InputError(
                f"{flag} cannot be '{given[flag]}'", hint="see `trtbuild trtexec --help`"
            ) from error

    value("--profilingVerbosity", _VERBOSITIES.index)  # Plans always keep every detail.
    inference, is_run = running.parse(given), "--skipInference" not in given
    options = BuildOptions(
        plugin_libraries=tuple(map(find_library, libraries)), device=value("--device", int, 0)
    )
    if "--loadEngine" in given:
        if "--saveEngine" in given:
            raise InputError("--loadEngine and --saveEngine cannot go together", hint="give one")
        if idle := [flag for flag in given if flag not in _WHEN_LOADING]:
            log.warning(
                "with --loadEngine nothing is built, so these do nothing: %s", " ".join(idle)
            )
        timed: Shapes = {}
        for flag in (flag for flag in ("--optShapes", "--shapes") if flag in given):
            timed |= parse_shapes(next(text for own, text in pairs if own == flag), flag)
        return Request(
            None, None, options, timed if is_run else None, inference, value("--loadEngine", Path)
        )

    model = Path(given["--onnx"])
    timed = _shapes(given["--shapes"], "--shapes", model) if "--shapes" in given else {}
    first, *others = _profiles(pairs, model)
    first = {corner: timed | shapes for corner, shapes in first.items()}
    shapes: dict[str, Any] = {f"{corner}_shapes": own or None for corner, own in first.items()}
    options = replace(
        options,
        **shapes,
        more_shapes=others,
        precision=_precision(given),
        calib=given.get("--calib"),
        tf32="--noTF32" not in given,
        workspace=value("--memPoolSize", _workspace, value("--workspace", parse_size)),
        optimization_level=value("--builderOptimizationLevel", int),
        timing_cache=given.get("--timingCacheFile"),
        version_compatible=bool({"--versionCompatible", "--vc"} & given.keys()),
        hardware_compatibility=value("--hardwareCompatibilityLevel", lambda v: _LEVELS[v.lower()]),
    )
    output = value("--saveEngine", Path)
    return Request(model, output, options, timed if is_run else None, inference)


@_in_its_words()
def execute(request: Request, progress: Progress) -> tuple[Manifest, list[str]]:
    """Build or load the engine and run it. Return its manifest, and the lines to print."""
    options, output, inference = request.options, request.output, request.inference
    libraries = options.plugin_libraries
    written = [(path, REPORT) for path in inference.exports.values()] + [(output, ENGINE)]
    read = request.model, request.engine, options.calib, *inference.inputs.values(), *libraries
    check_outputs([*written, (options.timing_cache, TIMING_CACHE)], files_read(*read))
    asked, is_run = inference.results_asked, request.timed_at is not None
    if not is_run and (idle := [flag for flag in asked if "LayerInfo" not in flag]):
        raise InputError(f"{idle[0]} needs a run", hint="leave it or --skipInference out")
    problem = None if find_gpu(options.device) else survey().problem or "there is no such GPU"
    if request.model and asked and problem:
        raise MachineError(f"{asked[0]} needs a GPU", problem, hint="leave it out")
    with tempfile.TemporaryDirectory(prefix="trtbuild-") as folder:
        if request.model:  # It may have any name, so it is built under another.
            check_files(request.model, output, options)
            engine = Path(folder, "model.trtb" if output and is_bundle(output) else "model.engine")
            manifest = build(request.model, engine, options, progress=progress)
        else:
            engine, manifest = _loaded(request, Path(folder))
        point = running.point_for(manifest, request.timed_at or {})
        if output and request.model:
            manifest = replace(manifest, sources=sources(request.model, output, options))
            copy_engine(engine, output, manifest)
        feed = running.feed_for(manifest, point, inference.inputs) if is_run else None
        if request.model and is_run and problem:
            log.warning("the engine is not run, as %s; --skipInference says so", problem)
        if request.model and (problem or not (is_run or asked)):
            return manifest, []
        lines = running.run(engine, feed, inference, options.device, libraries, progress)
        return manifest, [*lines]


def _loaded(request: Request, folder: Path) -> tuple[Path, Manifest]:
    """Return the engine to load. A plan from another builder is copied, with a manifest."""
    path, options = request.engine or Path(), request.options
    if is_onnx(path):
        raise InputError(f"{path} is a model, not an engine", hint=f"give --onnx={path}")
    if not path.is_file() or is_bundle(path) or sidecar(path).exists():
        return path, read_manifest(path)
    manifest, plan = read_foreign(path, options.device, options.plugin_libraries)
    write_engine(copy := folder / "model.engine", manifest, [plan])
    return copy, manifest


def _pair(argument: str) -> tuple[str, str]:
    flag, _, value = argument.partition("=")
    if flag not in (*SWITCHES, *VALUED):
        nearest = did_you_mean(flag, (*SWITCHES, *VALUED))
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
