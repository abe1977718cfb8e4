"""Samples for a session whose inputs differ from its model's, and the same for the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trtbuild.artifact.edges import Edges, Preprocess
from trtbuild.calibration.data import Data, items_of
from trtbuild.calibration.image_options import ImageOptions, Images
from trtbuild.calibration.sources import Samples
from trtbuild.errors import InputError
from trtbuild.runtime.session import Session
from trtbuild.shapes.feeds import Array, Feed


def samples_for(session: Session, data: Data) -> Samples:
    """Return the samples. For a reference's sake, `--io-precision` has not rounded them."""
    edges = session.edges or Edges()
    inputs = [
        replace(spec, dtype="float32") if edges.io_precision and spec.dtype == "float16" else spec
        for spec in session.inputs
    ]
    if how := edges.preprocess:
        items = items_of(data)
        plain = (
            Images(x.path, _left_to_the_engine(x.options, how)) if isinstance(x, Images) else x
            for x in items
        )
        data = list(plain) if isinstance(items, Sequence) else plain
    return Samples(data, inputs, session.shape_inputs)


def _left_to_the_engine(options: ImageOptions, how: Preprocess) -> ImageOptions:
    """Return them less those that the engine applies, which may be repeated but not changed."""
    for name in ("mean", "std", "bgr"):
        given, own = getattr(options, name), getattr(how, name)
        if not any(np.array_equal(given, each) for each in (own, getattr(ImageOptions, name))):
            raise InputError(
                f"the engine has another --{name} built in: {own}",
                hint=f"leave --{name} out, or build the engine again",
            )
    return options.as_pixels()


def normalised(feed: Mapping[str, Array], how: Preprocess) -> Feed:
    """Return a feed for the model, made in NumPy so that it checks the engine's nodes."""
    pixels = feed[how.input]
    pixels = pixels[..., how.channels(pixels.shape[-1])]
    mean, std = (np.array(numbers, np.float32) for numbers in (how.mean, how.std))
    floats = (pixels / np.float32(255) - mean) / std
    return {**feed, how.input: floats.transpose(how.permutation)}
