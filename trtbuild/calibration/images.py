"""Samples from pictures, laid out as the model takes them."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from trtbuild import limits
from trtbuild.calibration.finding import picture_formats
from trtbuild.calibration.image_options import ImageOptions
from trtbuild.errors import InputError
from trtbuild.quiet import no_warnings
from trtbuild.shapes.feeds import Array, is_float
from trtbuild.shapes.signature import TensorSpec

log = logging.getLogger(__name__)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Pictures:
    def __init__(self, inputs: Sequence[TensorSpec], options: ImageOptions) -> None:
        self._spec, self._options = inputs[0], options
        self._layout = _layout(inputs)
        dims = dict(zip(self._layout, inputs[0].shape or (), strict=True))
        self._fixed = {axis: dim for axis, dim in dims.items() if isinstance(dim, int)}
        self._fixed |= {} if "n" in dims else {"n": 1}
        self.batch = options.images_per_sample or self._fixed.get("n", 1)
        if self.batch != self._fixed.get("n", self.batch):
            raise InputError(f"the model takes {self._spec}", hint="leave --images-per-sample out")
        check_channels(self._spec, self._layout, options)

    def batch_of(self, own: Sequence[str]) -> Array:
        """Return pictures as a batch, padded with zeros at the bottom and the right."""
        if len(own) < self.batch and "n" in self._fixed:
            log.warning("the last batch is filled up with repeats, as the model fixes its size")
            own = [own[index % len(own)] for index in range(self.batch)]
        pictures, step = [*map(self._read, own)], self._options.pad_to_multiple
        size = [-(-max(p.shape[axis] for p in pictures) // step) * step for axis in (0, 1)]
        shape = (len(own), *size, self._fixed["c"])
        limits.check_sample(int(np.prod(shape, dtype=object)) * 4, own[0])
        batch = np.zeros(shape, pictures[0].dtype)
        for target, picture in zip(batch, pictures, strict=True):
            target[: picture.shape[0], : picture.shape[1]] = picture
        batch = batch.transpose(0, 3, 1, 2) if self._layout.endswith("w") else batch
        return batch if "n" in self._layout else batch[0]

    def _read(self, path: str) -> Array:
        options, picture = self._options, open_picture(path, _MODES[self._fixed["c"]])
        height, width = options.resized(picture.height, picture.width)
        if options.resize is None:  # A side that the model fixes decides, and the other follows.
            scale = self._fixed.get("h", 0) / height or self._fixed.get("w", 0) / width or 1
            height = self._fixed.get("h", max(round(height * scale), 1))
            width = self._fixed.get("w", max(round(width * scale), 1))
        _check_size(width, height, f"{path}, once resized,")
        resized = picture.resize((width, height), Image.Resampling.BILINEAR)
        pixels: Array = np.asarray(resized).reshape(height, width, -1)
        if options.bgr and pixels.shape[2] > 1:
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
        if self._spec.dtype != "unknown" and not is_float(np.dtype(self._spec.dtype)):
            if any(options.mean) or set(options.std) != {1}:
                raise InputError(f"the model takes {self._spec}", hint="leave --mean and --std out")
            return pixels
        mean, std = (np.array(numbers, np.float32) for numbers in (options.mean, options.std))
        return (pixels / np.float32(255) - mean) / std


def check_channels(spec: TensorSpec, layout: str, options: ImageOptions) -> None:
    if not {len(options.mean), len(options.std)} <= {1, (spec.shape or ())[layout.index("c")]}:
        raise InputError(
            f"--mean or --std does not suit {spec}", hint="give one number, or one for each channel"
        )


def layout_of(spec: TensorSpec) -> str | None:
    """Return the order of an input's axes, if it can take pictures."""
    shape = spec.shape or ()
    for channels in (3, 1, 4):
        for layout in ("nchw", "nhwc", "chw", "hwc"):
            if len(layout) == len(shape) and shape[layout.index("c")] == channels:
                return layout
    return None


def _layout(inputs: Sequence[TensorSpec]) -> str:
    if len(inputs) == 1 and (layout := layout_of(inputs[0])):
        return layout
    raise InputError(
        "cannot tell how pictures go into the model",
        *(f"it takes {spec}" for spec in inputs),
        hint="pictures need one input, NCHW or NHWC, with 1, 3 or 4 channels; else write a loader",
    )


def _check_size(width: int, height: int, what: str) -> None:
    if width * height > limits.PIXELS:
        raise InputError(
            f"{what} has {height:,}x{width:,} pixels, and the limit is {limits.PIXELS:,}",
            hint="use a smaller picture",
        )


def open_picture(path: str, mode: str) -> Image.Image:
    """Open a picture as a viewer shows it: upright, with white behind what is transparent."""
    try:
        with (
            no_warnings(),
            Image.open(path, formats=sorted(set(picture_formats().values()))) as opened,
        ):
            _check_size(*opened.size, path)
            picture = ImageOps.exif_transpose(opened)
            if getattr(opened, "is_animated", False) and opened.format != "MPO":
                log.warning("only the first frame of %s is read", path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} is not a readable picture", str(error), hint="remove it, or save it again"
        ) from error
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these.
        pixels = np.asarray(picture)
        if picture.mode == "F" or pixels.min() < 0 or pixels.max() >> 16:
            raise InputError(
                f"{path} holds floats or 32-bit integers, which do not say what white is",
                hint="scale it as the model needs, and save it with numpy.save",
            )
        picture = Image.fromarray((pixels >> 8).astype(np.uint8))
    if picture.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert(mode)
