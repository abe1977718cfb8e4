"""Everything that can be asked of a build."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from trtbuild import records
from trtbuild.artifact.manifest import FUSIONS, Manifest, Precision
from trtbuild.calibration.image_options import ImageOptions
from trtbuild.calibration.sources import Data, with_image_options
from trtbuild.errors import InputError, suggest
from trtbuild.files import PathLike
from trtbuild.settings import BuilderSettings
from trtbuild.shapes.ranges import CORNERS, Corner, Shape
from trtbuild.shapes.syntax import parse_shapes, share

Shapes = str | Mapping[str, Sequence[int]]
"""`"ids:1x8,mask:1x8"`, or `{"ids": (1, 8), "mask": (1, 8)}`."""

BackendChoice = Literal["auto", "tensorrt", "rtx"]
Head = Literal["auto", "yolov5", "yolov8"]

_LONGEST = 1_000_000
_NMS_SETTINGS = ("nms_head", "score_threshold", "iou_threshold", "max_detections", "nms_classes")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(BuilderSettings, ImageOptions):
    """`trtbuild build`'s long options. Shapes come from `ranges`, `data` or the three `_shapes`."""

    ranges: PathLike | None = None
    data: Data | None = None
    min_shapes: Shapes | None = None
    opt_shapes: Shapes | None = None
    max_shapes: Shapes | None = None
    more_shapes: Sequence[Mapping[Corner, Shapes]] = ()
    """Further profiles given by hand, each as its min, opt and max."""
    profiles: int | Literal["auto"] = 1
    headroom: float | str = 0.0
    """A share, as 0.25 or "25%"."""
    batch: int | str | None = None
    """`MAX`, from 1, or `MIN:MAX`."""
    precision: Precision = "fp32"
    keep_fp32: Sequence[str] = ()
    """Nodes, by their names or those of their results."""
    tune: bool = False
    verify: bool = False
    verify_data: Data | None = None
    """By default `data`, or else made-up samples at the profiles' corners."""
    tolerance: float | None = None
    backend: BackendChoice = "auto"
    device: int = 0
    save_onnx: PathLike | None = None
    plugins: str | Sequence[str] = "auto"
    """`auto`, `none`, `all`, or some of `FUSIONS`, in a sequence or with commas."""
    append_nms: bool = False
    nms_head: Head = "auto"
    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_detections: int = 100
    builder_timeout: float = 3600
    """Seconds that TensorRT may take over one plan. 0 sets no limit."""
    no_check: bool = False
    """Skip comparing the graph, and with a GPU the engine, with the model on a few samples."""
    check_seconds: float = 120
    """The limit for each of checking the graph, mending it and running the engine."""
    nms_classes: int | None = None
    """How many of the head's columns after the box are class scores. By default all."""

    def __post_init__(self) -> None:
        for name, kind in (
            ("precision", Precision),
            ("backend", BackendChoice),
            ("nms_head", Head),
        ):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(
                    f"there is no {name} '{value}'", hint=suggest(value, get_args(kind))
                )
        if sum((self.ranges is not None, self.data is not None, bool(self.given_shapes()))) > 1:
            raise InputError(
                "the shapes are given in more than one way",
                hint="use one of --ranges, --data and --min-shapes/--opt-shapes/--max-shapes",
            )

        ImageOptions.__post_init__(self)
        if not (0 <= self.builder_timeout <= _LONGEST and 0 < self.check_seconds <= _LONGEST):
            raise InputError(
                "--builder-timeout or --check-seconds is out of range",
                hint=f"give seconds, up to {_LONGEST:,}",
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
        if not (
            0 <= self.iou_threshold <= 1
            and 0 <= self.score_threshold <= 1
            and self.max_detections > 0
            and (self.nms_classes is None or self.nms_classes > 0)
        ):
            raise InputError(
                "a setting of --append-nms is out of range",
                hint="the thresholds are from 0 to 1, and the counts are 1 or more",
            )

    @property
    def is_checked(self) -> bool:
        return not self.no_check and (self.data is not None or self.verify_data is not None)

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
        """`instead` or else `data`, with the options for pictures."""
        data = self.data if instead is None else instead
        return None if data is None else with_image_options(data, self)

    def families(self) -> frozenset[str] | None:
        """The operators of ours that are asked for. None is `auto`."""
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
        """For each profile given by hand."""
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
        """The options that shape the engine, less paths and most defaults, as JSON holds them."""
        values = dataclasses.asdict(self.settings()) | {"precision": self.precision}
        del values["timing_cache"]
        families = self.families()
        values["plugins"] = None if families is None else sorted(families)
        values["plugin_libraries"] = tuple(map(os.path.basename, self.plugin_libraries))
        values["append_nms"] = self.appended_nms()
        values["shapes"] = self.given_shapes() or None
        values["headroom"], values["batch"] = self.headroom_share() or None, self.batch_range()
        values["targets"], values["keep_fp32"] = (
            tuple(sorted(x)) for x in (self.targets, self.keep_fp32)
        )
        plain = [field.name for field in dataclasses.fields(ImageOptions)]
        for name in ("profiles", "tune", "verify", "tolerance", "no_check", *plain):
            if records.encode(value := getattr(self, name)) != records.encode(
                getattr(BuildOptions, name)
            ):
                values[name] = value
        recorded: dict[str, Any] = records.encode(
            {n: v for n, v in values.items() if v not in (None, ())}
        )
        return recorded

    @classmethod
    def of(cls, manifest: Manifest, plugin_libraries: Sequence[PathLike] = ()) -> BuildOptions:
        """The options that, with its `Recipe`, make that engine again."""
        names = [field.name for field in dataclasses.fields(BuilderSettings)] + [
            "precision",
            "plugins",
        ]
        given = {name: manifest.options[name] for name in names if name in manifest.options}
        given["plugin_libraries"] = tuple(map(str, plugin_libraries))
        if appended := manifest.options.get("append_nms"):
            given |= dict(zip(_NMS_SETTINGS, appended, strict=False), append_nms=True)
        return cls(backend="rtx" if manifest.backend.is_rtx else "tensorrt", **given)
