"""Whether an engine can take a call's shapes, decided from its manifest alone."""

from __future__ import annotations

from trtbuild.engine.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import Point, excesses
from trtbuild.shapes.signature import check_shared


class OutOfRangeError(InputError):
    """A call's shapes are outside the engine's profiles."""


def shape_inputs(manifest: Manifest) -> list[str]:
    return [name for name, bounds in manifest.profiles[0].items() if bounds.values]


def admit(manifest: Manifest, point: Point, source: str = "the call") -> int:
    """The index of the profile that serves `point`."""
    for spec in manifest.inputs:
        spec.check(point.shapes[spec.name], source)
    check_shared(manifest.inputs, point.shapes, source)
    beyond = [excesses(profile, point) for profile in manifest.profiles]
    if all(beyond):
        raise OutOfRangeError(
            f"{source} is outside the engine's profile: {point}",
            *[str(excess) for excess in min(beyond, key=len)],
            hint="add such samples with `trtbuild collect --append`, and build again",
        )
    return beyond.index([])
