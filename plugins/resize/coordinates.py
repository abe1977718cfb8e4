"""Where in its input each result of a Resize lies, rounded as ONNX Runtime rounds it."""

from __future__ import annotations

import numpy as np

from trtbuild.shapes.feeds import Array

CROP = "tf_crop_and_resize"
COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", CROP,
)  # fmt: skip
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
"""The last is that of opsets 10 and earlier: up when it shrinks, and otherwise down."""


def coordinates(kind: str, given: int, made: int, scale: np.float32, roi: Array) -> Array:
    at, last = np.arange(made, dtype=np.float32), given - 1
    places: Array = (at + 0.5) / scale - 0.5
    if scale == 1:
        places = at
    elif kind == "asymmetric":
        places = at / scale
    elif kind == "tf_half_pixel_for_nn":
        places = (at + 0.5) / scale
    elif kind == "half_pixel_symmetric":
        offset = np.float32(given / 2) * (1 - made / (scale * given))
        places = (offset + (at.astype(float) + 0.5) / scale - 0.5).astype(np.float32)
    elif kind == CROP and made == 1:
        places = at + 0.5 * (roi[0] + roi[1]) * last
    elif kind == CROP:
        places = roi[0] * last + at * (roi[1] - roi[0]) * last / (made - 1)
    elif kind != "half_pixel" and made == 1:
        places = at
    elif kind == "align_corners":
        places = at * last / (made - 1)
    return places


def nearest(rounding: str, places: Array, scale: np.float32) -> Array:
    low = np.floor(places)
    rest = places - low
    is_tie = np.abs(rest - 0.5) <= np.float32(1e-6)
    goes_up = {
        "round_prefer_floor": (rest > 0.5) & ~is_tie,
        "round_prefer_ceil": (rest > 0.5) | is_tie,
        "floor": False,
        "ceil": rest > 0,
        "simple": (rest > 0) & (scale < 1),
    }
    pixels: Array = (low + goes_up[rounding]).astype(int)
    return pixels
