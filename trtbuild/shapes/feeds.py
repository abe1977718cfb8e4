"""Arrays for a model's inputs: checking and converting real ones, and making others."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

from trtbuild import limits
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.signature import TensorSpec, check_names

Array = NDArray[Any]
Feed = dict[str, Array]


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def by_name(sample: object, inputs: Sequence[TensorSpec], source: str) -> dict[str, Any]:
    """Return a sample's arrays in the order of `inputs`. A bare array suits a single input."""
    names = [spec.name for spec in inputs]
    hint = f"give an array for each of: {', '.join(names)}"
    if not isinstance(sample, Mapping):
        if len(names) != 1:
            raise InputError(f"{source} is not keyed by input name", hint=hint)
        return {names[0]: sample}
    check_names(sample, inputs, source)
    if missing := [name for name in names if name not in sample]:
        raise InputError(f"{source} lacks {', '.join(missing)}", hint=hint)
    return {name: sample[name] for name in names}


def convert(value: Any, spec: TensorSpec, source: str) -> Array:
    """Return a contiguous array of the input's type. Only floats may be rounded."""
    hint = f"the model takes {spec}"
    try:
        speaks_only_dlpack = not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
        array = np.asarray(np.from_dlpack(value) if speaks_only_dlpack else value, order="C")
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{source}: {spec.name} is not an array", str(error), hint=hint) from error
    wanted = array.dtype if spec.dtype == "unknown" else np.dtype(spec.dtype)
    if array.dtype == wanted or (wanted.kind == "O" and array.dtype.kind in "US"):
        return array
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise InputError(f"{source}: {spec.name} holds {array.dtype}, not real numbers", hint=hint)
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
        if is_float(array.dtype) and is_float(wanted):
            changed = np.isfinite(array) & ~np.isfinite(converted)
        else:
            changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if changed.any():
        raise InputError(
            f"{source}: {spec.name} cannot be converted from {array.dtype} to {wanted}",
            f"{array[changed].flat[0]} would become {converted[changed].flat[0]}",
            hint=hint,
        )
    return converted


def conform(sample: object, inputs: Sequence[TensorSpec], source: str) -> Feed:
    """Check a sample's names, types and shapes against the model's."""
    arrays = by_name(sample, inputs, source)
    feed = {spec.name: convert(arrays[spec.name], spec, source) for spec in inputs}
    for spec in inputs:
        spec.check(feed[spec.name].shape, source)
    return feed


def point_of(feed: Mapping[str, Any], shape_inputs: Collection[str]) -> Point:
    return Point(
        {name: array.shape for name, array in feed.items()},
        {name: tuple(feed[name].ravel().tolist()) for name in shape_inputs},
    )


def synthesise(inputs: Sequence[TensorSpec], point: Point, like: Feed | None = None) -> Feed:
    """Return arrays with the shapes of `point`: `like`, cropped or repeated, or made up.

    Made-up floats are seeded noise. Made-up integers are 0, the one index that every table has.
    """
    random = np.random.default_rng(0)
    sizes = (math.prod(point.shapes[spec.name]) * np.dtype(spec.dtype).itemsize for spec in inputs)
    limits.check_sample(sum(sizes), f"a sample of {point}")
    feed = {}
    for spec in inputs:
        shape, dtype = point.shapes[spec.name], np.dtype(spec.dtype)
        real = like[spec.name] if like else None
        if spec.name in point.values:
            array = np.array(point.values[spec.name], dtype).reshape(shape)
        elif real is not None and real.size and real.ndim == len(shape):
            array = real
            for axis, size in enumerate(shape):
                array = array.take(np.arange(size), axis, mode="wrap")
        elif is_float(dtype):
            array = random.random(math.prod(shape), np.float32).astype(dtype).reshape(shape)
        else:
            array = np.full(shape, dtype.kind == "b", dtype)
        feed[spec.name] = array
    return feed
