"""Everything that can be asked of a build."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from trtbuild.engine.manifest import FUSIONS, Precision
from trtbuild.engine.settings import BuilderSettings
from trtbuild.errors import InputError, suggest
from trtbuild.files import PathLike
from trtbuild.shapes.ranges import CORNERS, Corner, Shape
from trtbuild.shapes.syntax import parse_shapes

if TYPE_CHECKING:
    from trtbuild.calibration.sources import Data

Shapes = str | Mapping[str, Sequence[int]]
"""`"ids:1x8,mask:1x8"`, or `{"ids": (1, 8), "mask": (1, 8)}`."""

BackendChoice = Literal["auto", "tensorrt", "rtx"]
Head = Literal["auto", "yolov5", "yolov8"]

_NMS_SETTINGS = ("nms_head", "score_threshold", "iou_threshold", "max_detections")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(BuilderSettings):
    """`trtbuild build`'s long options. Shapes come from `ranges`, `data` or the three `_shapes`."""

    ranges: PathLike | None = None
    data: Data | None = None
    min_shapes: Shapes | None = None
    opt_shapes: Shapes | None = None
    max_shapes: Shapes | None = None
    precision: Precision = "fp32"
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

        self.families()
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
        ):
            raise InputError(
                "a setting of --append-nms is out of range",
                hint="the thresholds are from 0 to 1, and --max-detections is 1 or more",
            )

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
        return [getattr(self, name) for name in _NMS_SETTINGS] if self.append_nms else None

    def given_shapes(self) -> dict[Corner, dict[str, Shape]]:
        given: dict[Corner, dict[str, Shape]] = {}
        for corner in CORNERS:
            shapes = getattr(self, f"{corner}_shapes")
            if isinstance(shapes, str):
                given[corner] = parse_shapes(shapes, f"--{corner}-shapes")
            elif shapes is not None:
                given[corner] = {name: tuple(map(int, shape)) for name, shape in shapes.items()}
        return given

    def settings(self) -> BuilderSettings:
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(BuilderSettings)}
        values["timing_cache"] = self.timing_cache and str(self.timing_cache)
        values["plugin_libraries"] = tuple(map(os.path.abspath, self.plugin_libraries))
        return BuilderSettings(**values)

    def recorded(self) -> dict[str, Any]:
        """The options that shape the engine, less paths and shapes, for the manifest."""
        values = dataclasses.asdict(self.settings()) | {"precision": self.precision}
        del values["timing_cache"]
        families = self.families()
        values["plugins"] = None if families is None else sorted(families)
        values["plugin_libraries"] = tuple(map(os.path.basename, self.plugin_libraries))
        values["append_nms"] = self.appended_nms()
        return {name: value for name, value in values.items() if value not in (None, ())}
