"""Everything that can be asked of a build."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from trtbuild.engine.manifest import Precision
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

    def __post_init__(self) -> None:
        for name, kind in (("precision", Precision), ("backend", BackendChoice)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(
                    f"there is no {name} '{value}'", hint=suggest(value, get_args(kind))
                )
        if sum((self.ranges is not None, self.data is not None, bool(self.given_shapes()))) > 1:
            raise InputError(
                "the shapes are given in more than one way",
                hint="use one of --ranges, --data and --min-shapes/--opt-shapes/--max-shapes",
            )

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
        return BuilderSettings(**values)

    def recorded(self) -> dict[str, Any]:
        """The options that shape the engine, less paths and shapes, for the manifest."""
        values = dataclasses.asdict(self.settings()) | {"precision": self.precision}
        del values["timing_cache"]
        return {name: value for name, value in values.items() if value not in (None, ())}
