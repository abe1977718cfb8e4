"""Everything that can be asked of a build."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trtbuild import flags, serial
from trtbuild.artifact.backends import Backend
from trtbuild.artifact.bundle import is_bundle
from trtbuild.artifact.fingerprint import digest_of, of_data
from trtbuild.artifact.manifest import Manifest
from trtbuild.calibration.data import Data, with_image_options
from trtbuild.calibration.image_options import ImageOptions
from trtbuild.errors import InputError, suggest
from trtbuild.files import PathLike, file_digest, sidecar
from trtbuild.gpu.devices import Gpu
from trtbuild.options.builder import BuilderSettings, builder
from trtbuild.plugins import FUSIONS
from trtbuild.precisions import ERROR_BUDGET, FP32, PRECISIONS, Precision
from trtbuild.shapes.ranges import CORNERS, Corner, Shape
from trtbuild.shapes.statistics import is_calibration, stored_digest
from trtbuild.shapes.syntax import parse_shape, parse_shapes, share
from trtbuild.version import __version__

Shapes = str | Mapping[str, Sequence[int]]
"""`"ids:1x8,mask:1x8"`, or `{"ids": (1, 8), "mask": (1, 8)}`."""


_QUANTISING = "INT8 and FP8"
_LONGEST = 1_000_000
_NMS_SETTINGS = ("nms_head", "score_threshold", "iou_threshold", "max_detections", "nms_classes")

shapes = functools.partial(
    flags.section("Shapes (one source; a static model needs none)"), recorded=None
)
profile = flags.section("Profiles")
graph = flags.section("Graph")
quantising = flags.section(_QUANTISING)
checking = flags.section("Checking")
gpu = flags.section("With a GPU")
head = functools.partial(flags.section("A raw YOLO-style head"), recorded=None)
machine = functools.partial(builder, recorded=None)


def _read_shapes(value: Any) -> Any:
    if isinstance(flags.one(str, dict)(value), str):
        return value
    return {name: parse_shape(str(shape)) for name, shape in value.items()}


def _read_count(value: Any) -> Any:
    return int(value) if str(flags.one(int, str)(value)).isdecimal() else value


corner = functools.partial(shapes, None, read=_read_shapes, metavar="S")
_DATA = {"repeats": True, "path": "input", "metavar": "DATA", "recorded": None}


@dataclass(frozen=True, kw_only=True)
class BuildOptions(BuilderSettings, ImageOptions):
    """The long options of `trtbuild build`. Shapes come from `ranges`, `data` or `*_shapes`."""

    ranges: PathLike | None = shapes(None, "A range file, from `collect` or Paddle.", path="input")
    data: Data | None = shapes(None, "Collect from these samples.", **_DATA)
    min_shapes: Shapes | None = corner("As in trtexec: ids:1x8,mask:1x8.")
    opt_shapes: Shapes | None = corner("Given alone, it fixes the shapes.")
    max_shapes: Shapes | None = corner("For a shape tensor, S gives its contents.")
    more_shapes: Sequence[Mapping[Corner, Shapes]] = ()
    """Further profiles given by hand, each as its min, opt and max."""
    profiles: int | Literal["auto"] = profile(
        1, "Split the collected shapes among N.", metavar="N|auto", typed="1", read=_read_count
    )
    headroom: float | str = profile(
        0.0, "Widen the axes that varied, as in 25%.", metavar="SHARE", typed="0%",
        read=flags.one(str, float, int),
    )  # fmt: skip
    batch: int | str | None = profile(
        None, "Set the batch axis outright.", metavar="[MIN:]MAX", read=flags.one(int, str)
    )
    precision: str = graph(
        FP32.name, "Input and output types do not change.", choices=[*PRECISIONS], recorded="always"
    )
    outputs: Sequence[str] = graph(
        (), "Give only these: outputs, or inner tensors.", metavar="NAME", repeats=True
    )
    io_precision: str | None = graph(None, "For float inputs and outputs.", choices=["fp16"])
    preprocess: bool = graph(False, "Take uint8 pictures, and apply --mean, --std and --bgr.", bool)
    plugins: str | Sequence[str] = graph(
        "auto", f"Our operators to use: auto, none, all, or some of {','.join(FUSIONS)}.",
        metavar="LIST", read=flags.words,
    )  # fmt: skip
    keep_fp32: Sequence[str] = graph(
        (), "Keep this node, or its result, in FP32.", metavar="NODE", repeats=True
    )
    on_host: Sequence[str] = graph(
        (), "In a bundle, run this node on the CPU.", metavar="NODE", repeats=True
    )
    save_onnx: PathLike | None = graph(
        None, "Also write the rewritten graph.", path="output", recorded=None
    )
    dump_passes: PathLike | None = graph(
        None, "Write the graph after each pass here.", metavar="DIR", path="output", recorded=None
    )
    error_budget: float | None = quantising(
        None, f"The outputs' error that quantising may cause; by default {ERROR_BUDGET}.", float,
        limits=(0, math.inf),
    )  # fmt: skip
    calib_method: str = quantising(
        "auto", "How a scale is set; auto measures which is best for each layer.",
        choices=("auto", "max", "percentile", "entropy", "least-squares"),
    )  # fmt: skip
    smoothing: bool = quantising(True, "Move outliers into the weights where that helps.", bool)
    calib: PathLike | None = quantising(
        None, "TensorRT's calibration cache, or a range file from `collect --calibrate`.",
        path="input", recorded=None,
    )  # fmt: skip
    no_check: bool = checking(False, "Do not compare with the model on a few of the samples.", bool)
    check_seconds: float = checking(
        120, "For each of checking the graph, mending it and running the engine.", float,
        limits=(1e-9, _LONGEST),
    )  # fmt: skip
    verify_data: Data | None = checking(None, "Check on these, not on --data.", **_DATA)
    tolerance: float | None = checking(
        None, "The relative error allowed.", float, limits=(0, math.inf)
    )
    tune: bool = gpu(False, "Time our operators against TensorRT's, and keep the faster.", bool)
    verify: bool = gpu(False, "Write the engine only once every sample and corner passes.", bool)
    append_nms: bool = head(False, "Add NMS, and output padded detections with a count.", bool)
    nms_head: str = head(
        "auto", "auto takes [B,N,5+C] for yolov5 and [B,4+C,N] for yolov8.",
        choices=("auto", "yolov5", "yolov8"),
    )  # fmt: skip
    nms_classes: int | None = head(
        None, "If other columns follow the N scores.", int, limits=(1, math.inf)
    )
    score_threshold: float = head(0.25, "The least kept.", float, limits=(0, 1))
    iou_threshold: float = head(0.45, "The least suppressed.", float, limits=(0, 1))
    max_detections: int = head(100, "For each image.", int, limits=(1, math.inf))
    backend: str = machine(
        "auto", "auto takes TensorRT if it and a GPU are present.",
        choices=("auto", "tensorrt", "rtx"),
    )  # fmt: skip
    device: int = machine(0, "The GPU to build on.", int, limits=(0, math.inf))
    builder_timeout: float = machine(
        3600, "Seconds that TensorRT may take over one plan; 0 sets no limit.", float,
        limits=(0, _LONGEST),
    )  # fmt: skip

    def __post_init__(self) -> None:
        ImageOptions.__post_init__(self)
        if sum((self.ranges is not None, self.data is not None, bool(self.given_shapes()))) > 1:
            raise InputError(
                "the shapes are given in more than one way",
                hint="use one of --ranges, --data and --min-shapes/--opt-shapes/--max-shapes",
            )
        self._check_shaping()
        if self.families() is not None and self.tune:
            raise InputError("--tune and --plugins both choose operators", hint="leave one out")
        is_told = self.verify_data is not None or self.tolerance is not None
        if is_told and not (self.verify or self.is_checked):
            raise InputError(
                "--verify-data and --tolerance are for --verify, or for the check on samples",
                hint="add --verify, or give --data and leave --no-check out",
            )
        changed = [
            name for name in _NMS_SETTINGS if getattr(self, name) != getattr(BuildOptions, name)
        ]
        if changed and not self.append_nms:
            flag = changed[0].replace("_", "-")
            raise InputError(f"--{flag} is a setting of --append-nms", hint="add --append-nms")

    @property
    def number_format(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def is_exact(self) -> bool:
        """Whether it is in FP32 without TF32."""
        return not (self.number_format.is_reduced or self.tf32)

    @property
    def is_checked(self) -> bool:
        has_samples = self.data is not None or self.verify_data is not None
        return not self.no_check and (has_samples or self.number_format.levels is not None)

    @property
    def budget(self) -> float:
        return ERROR_BUDGET if self.error_budget is None else self.error_budget

    @property
    def calib_ranges(self) -> Path | None:
        """The range file that `calib` names, by itself or by its calibration. None for a cache."""
        path = Path(self.calib or "")
        if path.suffix == ".calib" and is_calibration(path):
            return path.with_suffix("")
        return path if self.calib and (path.suffix == ".pbtxt" or sidecar(path).exists()) else None

    def _check_shaping(self) -> None:
        self.batch_range()
        self.headroom_share()
        if self.profiles != "auto" and not (isinstance(self.profiles, int) and self.profiles > 0):
            raise InputError(
                f"--profiles cannot take '{self.profiles}'", hint="give 1 or more, or auto"
            )
        if self.more_shapes and (self.headroom_share() or self.batch or not self.given_shapes()):
            raise InputError(
                "more_shapes goes only with a first profile given by hand",
                hint="give opt_shapes, and no headroom or batch",
            )

    def check(self, backend: Backend) -> None:
        super().check(backend)
        precision, spans = self.number_format, self.hardware_compatibility == "ampere-plus"
        for target in ("sm80",) if spans else self.targets:
            if divmod(int(target.removeprefix("sm")), 10) < precision.capability:
                raise InputError(
                    f"{precision.name.upper()} needs {precision.oldest} or later, and not {target}",
                    hint="use --precision int8, or build only for later GPUs",
                )

    def quantising_flags(self) -> list[str]:
        """Return the flags of INT8 and FP8 that are given."""
        own = {n: flag for n, flag in flags.of(BuildOptions).items() if flag.section == _QUANTISING}
        return [f"--{own[n].name}" for n in own if getattr(self, n) != getattr(BuildOptions, n)]

    def headroom_share(self) -> float:
        return share(self.headroom, "--headroom")

    def batch_range(self) -> tuple[int, int] | None:
        if self.batch is None:
            return None
        match = re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", str(self.batch))
        if not match or not int(match[1] or 1) <= int(match[2]) > 0:
            raise InputError(f"--batch cannot take '{self.batch}'", hint="give MAX or MIN:MAX")
        return int(match[1] or 1), int(match[2])

    def samples(self, instead: Data | None = None) -> Data | None:
        """Return `instead` or else `data`, with the options for pictures."""
        data = self.data if instead is None else instead
        pictures = self.as_pixels() if self.preprocess else self
        return None if data is None else with_image_options(data, pictures)

    def families(self) -> frozenset[str] | None:
        """Return the operators of ours that are asked for. None is `auto`."""
        given = self.plugins.split(",") if isinstance(self.plugins, str) else self.plugins
        names = [name.strip().lower() for name in given]
        words = {"auto": None, "none": frozenset[str](), "all": frozenset(FUSIONS)}
        if len(names) == 1 and names[0] in words:
            return words[names[0]]
        for name in names:
            if name not in FUSIONS:
                hint = (
                    f"give '{name}' alone" if name in words else suggest(name, [*words, *FUSIONS])
                )
                raise InputError(f"--plugins cannot take '{name}'", hint=hint)
        return frozenset(names)

    def appended_nms(self) -> list[Any] | None:
        settings = (getattr(self, name) for name in _NMS_SETTINGS)
        return [each for each in settings if each is not None] if self.append_nms else None

    def given_shapes(self) -> list[dict[Corner, dict[str, Shape]]]:
        """Return the shapes of each profile that is given by hand."""
        first = {c: shapes for c in CORNERS if (shapes := getattr(self, f"{c}_shapes")) is not None}
        return [
            {
                corner: parse_shapes(shapes, f"--{corner}-shapes")
                if isinstance(shapes, str)
                else {name: tuple(map(int, shape)) for name, shape in shapes.items()}
                for corner, shapes in profile.items()
            }
            for profile in ((first, *self.more_shapes) if first else ())
        ]

    def settings(self) -> BuilderSettings:
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(BuilderSettings)}
        values["timing_cache"] = self.timing_cache and str(self.timing_cache)
        values["plugin_libraries"] = tuple(map(os.path.abspath, self.plugin_libraries))
        return BuilderSettings(**values)

    def recorded(self) -> dict[str, Any]:
        """Return the options that shape the engine, less paths and most defaults, as JSON."""
        values = {
            name: value
            for name, flag in flags.of(BuildOptions).items()
            for value in [serial.plain(getattr(self, name))]
            if flag.recorded
            if flag.recorded == "always" or value != serial.plain(getattr(BuildOptions, name))
        }
        values |= {  # These have several spellings for one meaning.
            "plugins": None if (families := self.families()) is None else sorted(families),
            "plugin_libraries": [*map(os.path.basename, self.plugin_libraries)] or None,
            "append_nms": self.appended_nms(),
            "shapes": self.given_shapes() or None,
            "headroom": self.headroom_share() or None,
            "batch": self.batch_range(),
            "targets": sorted(self.targets) or None,
            "keep_fp32": sorted(self.keep_fp32) or None,
            "on_host": sorted(self.on_host) or None,
        }
        return {name: serial.plain(value) for name, value in values.items() if value is not None}

    def fingerprint(self, output: Path) -> dict[str, str]:
        """Return the parts of an engine's fingerprint that come from these options."""
        parts = {
            "trtbuild": __version__,
            "options": digest_of([is_bundle(output), self.recorded()]),
        }
        for library in self.plugin_libraries:
            parts[f"plugin library {os.path.basename(library)}"] = file_digest(Path(library))
        if self.calib and self.number_format.levels:
            parts["calibration"] = stored_digest(self.calib_ranges or Path(self.calib))
        given = {"data": self.data, "verify data": self.verify_data}
        return parts | {name: of_data(data) for name, data in given.items() if data is not None}

    @classmethod
    def of(cls, manifest: Manifest, plugin_libraries: Sequence[PathLike] = ()) -> BuildOptions:
        """Return the options that, with its `Recipe`, make that engine again."""
        names = (n for n, flag in flags.of(cls).items() if flag.section in ("Graph", "Builder"))
        given = {name: manifest.options[name] for name in names if name in manifest.options}
        if how := manifest.edges and manifest.edges.preprocess:
            given |= {"mean": how.mean, "std": how.std, "bgr": how.bgr}
        given["plugin_libraries"] = tuple(map(str, plugin_libraries))
        if appended := manifest.options.get("append_nms"):
            given |= dict(zip(_NMS_SETTINGS, appended, strict=False), append_nms=True)
        return cls(backend="rtx" if manifest.backend.is_rtx else "tensorrt", **given)


def is_estimable(options: BuildOptions, gpu: Gpu | None) -> bool:
    """Return whether our dense kernels take the precision, and their times on the GPU are known."""
    is_hopper = gpu is not None and gpu.capability == (9, 0)
    return is_hopper and options.number_format.is_reduced and not options.targets
