"""How pictures become a model's input."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild import flags
from trtbuild.errors import InputError
from trtbuild.files import PathLike

_RESIZE = re.compile(r"([1-9]\d{0,4})[x×]([1-9]\d{0,4})|(max:)?([1-9]\d{0,4})", re.IGNORECASE)
_option = flags.section("Pictures (a float input gets pixels from 0 to 1)")
_channels = functools.partial(_option, read=flags.numbers, metavar="R,G,B")


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """How pictures become an input. Float pixels go from 0 to 1 before `mean` and `std`."""

    resize: str | None = _option(
        None, "HxW, N for the shorter side, or max:N to shrink the longer.", metavar="SIZE",
        read=flags.one(int, str),
    )  # fmt: skip
    pad_to_multiple: int = _option(1, "With zeros.", int, limits=(1, math.inf))
    mean: Sequence[float] = _channels((0.0,), "Subtract this.", typed="0")
    std: Sequence[float] = _channels((1.0,), "Then divide by this.", typed="1")
    bgr: bool = _option(False, "Put blue first.", bool)
    images_per_sample: int | None = _option(
        None, "By default the model's fixed batch size, or else 1.", int, limits=(1, math.inf)
    )

    def __post_init__(self) -> None:
        if self.resize is not None and not _RESIZE.fullmatch(str(self.resize)):
            raise InputError(f"--resize cannot take '{self.resize}'", hint="give HxW, N or max:N")
        flags.check(self)
        if not all(self.std) or not all(map(math.isfinite, (*self.mean, *self.std))):
            raise InputError(
                "--mean or --std cannot be used", hint="give finite numbers, and no std of 0"
            )

    def as_pixels(self) -> ImageOptions:
        """Return the options less those that `--preprocess` moves into an engine."""
        return ImageOptions(
            resize=self.resize,
            pad_to_multiple=self.pad_to_multiple,
            images_per_sample=self.images_per_sample,
        )

    def resized(self, height: int, width: int) -> tuple[int, int]:
        match = _RESIZE.fullmatch(str(self.resize))
        if not match:
            return height, width
        if match[1]:
            return int(match[1]), int(match[2])
        side = int(match[4])
        scale = min(side / max(height, width), 1) if match[3] else side / min(height, width)
        return max(round(height * scale), 1), max(round(width * scale), 1)


@dataclass(frozen=True)
class Images:
    """A path to use as data, with the options for the pictures that it holds."""

    path: PathLike
    options: ImageOptions
