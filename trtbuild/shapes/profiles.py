"""A profile for a model's inputs, from a range file or from shapes given by hand."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from trtbuild import limits
from trtbuild.errors import InputError, did_you_mean
from trtbuild.shapes.ranges import CORNERS, Corner, Point, Range, Ranges, Shape, format_shape
from trtbuild.shapes.signature import TensorSpec, check_names, check_shared

_MAX_SIZE = 2**31 - 1


class MissingShapesError(InputError):
    """Nothing gives the size of a dynamic axis, or the contents of a shape tensor."""


def profile_from_ranges(
    inputs: Sequence[TensorSpec],
    shape_inputs: Collection[str],
    ranges: Mapping[str, Range],
    source: str,
) -> Ranges:
    """Take the inputs' records. No other record is looked at, so no other need be valid."""
    given = {}
    for spec in inputs:
        record, static = ranges.get(spec.name), spec.static_shape()
        if record is None:
            continue
        # Paddle writes a scalar as [1], and may give a shape tensor's values alone.
        if static is not None and (not record.max or (record.max == (1,) and not static)):
            record = Range.exactly(static, record.values)
        given[spec.name] = record if spec.name in shape_inputs else replace(record, values=None)
    try:
        return _complete(inputs, shape_inputs, given, source)
    except MissingShapesError as error:
        absent = [spec.name for spec in inputs if spec.name not in ranges]
        nearest = did_you_mean(absent[0], ranges) if absent else None
        details = [f"for {absent[0]}, {nearest}"] if nearest else []
        raise InputError(
            f"{error.message} in {source}",
            *error.details,
            *details,
            hint="run `trtbuild collect` on this model",
        ) from error


def profile_from_shapes(
    inputs: Sequence[TensorSpec],
    shape_inputs: Collection[str],
    corners: Mapping[Corner, Mapping[str, Shape]],
    source: str = "the shapes given",
) -> Ranges:
    """Return a profile. As in trtexec, opt alone fixes a shape, or a shape tensor's contents."""
    for corner, shapes in corners.items():
        check_names(shapes, inputs, f"--{corner}-shapes")
    given = {}
    for spec in inputs:
        named = {c: shapes[spec.name] for c, shapes in corners.items() if spec.name in shapes}
        if not named:
            continue
        if set(named) not in ({"opt"}, set(CORNERS)):
            absent = " or ".join(f"--{corner}-shapes" for corner in CORNERS if corner not in named)
            raise InputError(
                f"{spec.name} is not in {absent}",
                hint="give min, opt and max, or opt alone for one fixed shape",
            )
        bounds = Range(named.get("min", named["opt"]), named["opt"], named.get("max", named["opt"]))
        if spec.name in shape_inputs:
            bounds = Range.exactly(spec.static_shape() or (), bounds)
        given[spec.name] = bounds
    return _complete(inputs, shape_inputs, given, source)


def _complete(
    inputs: Sequence[TensorSpec], shape_inputs: Collection[str], given: Ranges, source: str
) -> Ranges:
    """Check what is given, and carry its named dims over to the other inputs."""
    sizes: dict[str | int, tuple[int, int, int]] = {}
    for spec in inputs:
        if bounds := given.get(spec.name):
            _check(spec, bounds, source)
            triples = zip(bounds.min, bounds.opt, bounds.max, strict=True)
            sizes.update(zip(spec.shape or (), triples, strict=False))
    for corner in CORNERS:
        check_shared(inputs, Point.at(given, corner).shapes, f"{source}, at {corner}")

    profile, missing = {}, []
    for spec in inputs:
        bounds = given.get(spec.name)
        if spec.name in shape_inputs and not (bounds and bounds.values):
            missing.append(f"the contents of {spec}, which decide shapes")
        elif bounds:
            profile[spec.name] = bounds
        elif spec.shape is None or any(isinstance(d, str) and d not in sizes for d in spec.shape):
            missing.append(str(spec))
        else:
            axes = [(dim,) * 3 if isinstance(dim, int) else sizes[dim] for dim in spec.shape]
            low, opt, high = (tuple(axis[i] for axis in axes) for i in range(3))
            profile[spec.name] = Range(low, opt, high)
    if missing:
        raise MissingShapesError("some inputs have no range", *missing)
    return profile


def _check(spec: TensorSpec, bounds: Range, source: str) -> None:
    varies = bounds.min != bounds.max
    for corner in CORNERS:
        spec.check(bounds.at(corner), f"{source}, at {corner}" if varies else source)
        limits.check_shape(bounds.at(corner), f"{source}: {spec.name}")
    _check_order(spec.name, "axis", bounds, 0, source)
    if bounds.values:
        _check_order(spec.name, "element", bounds.values, -_MAX_SIZE, source)
        if len(bounds.values.opt) != math.prod(bounds.opt):
            raise InputError(
                f"{source}: {spec} is a shape tensor, and has {len(bounds.values.opt)} values",
                hint=f"give its contents, not its shape: {math.prod(bounds.opt)} values",
            )


def _check_order(name: str, part: str, bounds: Range, least: int, source: str) -> None:
    listing = ", ".join(f"{corner} {format_shape(bounds.at(corner))}" for corner in CORNERS)
    if not bounds.is_regular():
        raise InputError(
            f"{source}: min, opt and max of {name} differ in length",
            listing,
            hint="give all three the same number of entries",
        )
    for index, (low, opt, high) in enumerate(zip(bounds.min, bounds.opt, bounds.max, strict=True)):
        if not least <= low <= opt <= high <= _MAX_SIZE:
            raise InputError(
                f"{source}: {part} {index} of {name} has min {low}, opt {opt} and max {high}",
                listing,
                hint=f"each {part} needs {least} <= min <= opt <= max < 2**31",
            )
