"""trtexec's flags for running and timing, with its meanings and the defaults of TensorRT 10."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.api.bench import MAX_STREAMS
from trtbuild.artifact.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.files import PathLike, os_error, write_bytes
from trtbuild.progress import Progress
from trtbuild.project import trtexec_reports as reports
from trtbuild.runtime.admission import admit, shape_inputs
from trtbuild.runtime.gpu_session import GpuSession
from trtbuild.runtime.layers import layers_of
from trtbuild.runtime.profiling import profile
from trtbuild.runtime.streams import Load, drive
from trtbuild.shapes.feeds import Array, Feed, point_of, synthesise
from trtbuild.shapes.ranges import Point, Shape, format_shape
from trtbuild.shapes.signature import TensorSpec, check_names

_OPPOSITES = (("--useCudaGraph", "--noCudaGraph"), ("--noDataTransfers", "--includeDataTransfers"))
EXPORTS = ("--exportTimes", "--exportProfile", "--exportLayerInfo", "--exportOutput")
SWITCHES = (
    *_OPPOSITES[0], *_OPPOSITES[1], "--exposeDMA", "--threads", "--useSpinWait",
    "--separateProfileRun", "--dumpProfile", "--dumpLayerInfo",
)  # fmt: skip
VALUED = (
    "--iterations", "--warmUp", "--duration", "--infStreams", "--streams", "--loadInputs",
    "--avgRuns", "--percentile", *EXPORTS,
)  # fmt: skip
_INPUT = re.compile(r"('[^']*'|[^,:']+):([^,]+)(?:,|$)")


@dataclass(frozen=True)
class Inference:
    load: Load
    streams: int
    graphs: bool | None
    """By default a bundle has them, and a plan has not."""
    inputs: dict[str, Path]
    averaged: int
    percentiles: list[float]
    flags: frozenset[str]
    exports: dict[str, Path]

    @property
    def results_asked(self) -> list[str]:
        """The flags that only a GPU can answer."""
        return sorted({*self.exports, *self.flags & {"--dumpProfile", "--dumpLayerInfo"}})


def parse(given: Mapping[str, str]) -> Inference:
    def number(flag: str, kind: Callable[[str], Any], text: str, low: int, high: float) -> Any:
        try:
            if low <= (found := kind(text)) <= high:
                return found
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise InputError(f"{flag} cannot be '{text}'", hint=f"give {what} from {low} to {high:,}")

    def value(flag: str, default: float, low: int = 0, high: int = 10**9) -> Any:
        return number(flag, type(default), given.get(flag, str(default)), low, high)

    for pair in (*_OPPOSITES, ("--infStreams", "--streams")):
        if given.keys() >= set(pair):
            raise InputError(f"{pair[0]} and {pair[1]} cannot go together", hint="give one")
    copies, is_endless = "--noDataTransfers" not in given, given.get("--duration") == "-1"
    load = Load(
        iterations=value("--iterations", 10),
        warm_up=value("--warmUp", 200.0) / 1e3,
        seconds=math.inf if is_endless else value("--duration", 3.0),
        copies=copies,
        overlap=copies and "--exposeDMA" not in given,
        threads="--threads" in given,
    )
    percentiles = given.get("--percentile", "90,95,99").split(",")
    return Inference(
        load,
        streams=value("--streams" if "--streams" in given else "--infStreams", 1, 1, MAX_STREAMS),
        graphs=True if "--useCudaGraph" in given else False if "--noCudaGraph" in given else None,
        inputs=_files(given.get("--loadInputs", "")),
        averaged=value("--avgRuns", 10, 1),
        percentiles=[number("--percentile", float, text, 0, 100) for text in percentiles],
        flags=frozenset(given),
        exports={flag: Path(given[flag]) for flag in EXPORTS if flag in given},
    )


def _files(text: str) -> dict[str, Path]:
    files, position = dict[str, Path](), 0
    while position < len(text):
        if not (match := _INPUT.match(text, position)):
            raise InputError(
                f"--loadInputs: cannot read '{text[position:][:60]}'",
                hint="write name:file for each input, as in x:x.bin,'ids:0':ids.bin",
            )
        name, path, position = match[1].strip("'"), Path(match[2]), match.end()
        if name in files:
            raise InputError(f"--loadInputs: {name} is given twice", hint="give it once")
        if not path.is_file():
            raise InputError(
                f"--loadInputs: no such file: {path}", hint="a name with a colon goes in 'quotes'"
            )
        files[name] = path
    return files


def _by_input(given: Mapping[str, Any], inputs: Sequence[TensorSpec], flag: str) -> dict[str, Any]:
    """Spell out the names that hold one `*`. An exact name goes before those."""
    found, names = dict(given), [spec.name for spec in inputs]
    for pattern in (name for name in given if name.count("*") == 1 and name not in names):
        if matched := fnmatch.filter(names, re.sub(r"[\[?]", r"[\g<0>]", pattern)):
            found = dict.fromkeys(matched, found.pop(pattern)) | found
    check_names(found, inputs, flag)
    return found


def point_for(manifest: Manifest, timed_at: Mapping[str, Shape]) -> Point:
    """Return the shapes to time: the first profile's opt, but for those that are given."""
    opt = Point.at(manifest.profiles[0], "opt")
    timed = _by_input(timed_at, manifest.inputs, "--shapes")
    shapes = {name: shape for name, shape in timed.items() if name not in opt.values}
    point = Point(opt.shapes | shapes, {n: timed.get(n, v) for n, v in opt.values.items()})
    admit(manifest, point, "--shapes")
    return point


def feed_for(manifest: Manifest, point: Point, files: Mapping[str, Path]) -> Feed:
    feed = synthesise(manifest.inputs, point)
    for name, path in _by_input(files, manifest.inputs, "--loadInputs").items():
        feed[name] = _raw(path, name, feed[name])
    admit(manifest, point_of(feed, shape_inputs(manifest)), "--loadInputs")
    return feed


def _raw(path: Path, name: str, like: Array) -> Array:
    try:
        if (size := path.stat().st_size) == like.nbytes:
            return np.frombuffer(path.read_bytes(), like.dtype).reshape(like.shape)
    except OSError as error:
        raise os_error(f"read {path}", error) from error
    raise InputError(
        f"--loadInputs: {path} has {size:,} bytes, and {name} takes {like.nbytes:,}",
        f"{name} is {format_shape(like.shape)} of {like.dtype}",
        hint="write the bare elements, as NumPy's `tofile` does, and give their shape in --shapes",
    )


def run(
    engine: Path,
    feed: Feed | None,
    settings: Inference,
    device: int,
    libraries: Sequence[PathLike],
    progress: Progress,
) -> Iterator[str]:
    """Yield what trtexec would print, and write its files. With no feed, only the layers."""
    graphs = engine.suffix.lower() == ".trtb" if settings.graphs is None else settings.graphs
    load, flags = settings.load, settings.flags

    def export(flag: str, text: Callable[[], str]) -> None:
        if flag in settings.exports:
            write_bytes(settings.exports[flag], text().encode())

    with ExitStack() as stack:
        sessions = [
            stack.enter_context(
                GpuSession(
                    engine,
                    device=device,
                    graphs=int(graphs),
                    plugin_libraries=libraries,
                    progress=progress,
                )
            )
            for _ in range(1 if feed is None else settings.streams)
        ]
        session = sessions[0]
        if feed is not None:
            results = session.run(feed)
            export("--exportOutput", lambda: reports.outputs_json(results))
        if flags & {"--dumpLayerInfo", "--exportLayerInfo"}:
            layers = [x for own in session.manifest.segments for x in layers_of(session, own)]
            export("--exportLayerInfo", lambda: reports.layers_json(layers, session))
            yield from reports.layer_lines(layers) if "--dumpLayerInfo" in flags else ()
        if feed is None:
            return
        yield f"Timing {point_of(feed, session.shape_inputs)} on {session.gpu}"
        yield f"CUDA Graph: {'Enabled' if graphs else 'Disabled'}"
        yield f"Data transfers: {'Enabled' if load.copies else 'Disabled'}"
        timed = drive([each._replay(feed) for each in sessions], session.context, load)
        export("--exportTimes", lambda: reports.times_json(timed))
        yield from reports.timing_lines(timed, load, settings.averaged, settings.percentiles)
        if flags & {"--dumpProfile", "--exportProfile"}:
            found = profile(session, feed, copies=False)
            export("--exportProfile", lambda: reports.profile_json(found))
            yield from reports.profile_lines(found) if "--dumpProfile" in flags else ()
