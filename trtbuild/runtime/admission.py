"""Whether an engine can take a call's shapes, decided from its manifest alone."""

from __future__ import annotations

from trtbuild.artifact.manifest import Manifest
from trtbuild.errors import InputError
from trtbuild.shapes.ranges import Point, excesses, nearest_excesses
from trtbuild.shapes.signature import check_shared


class OutOfRangeError(InputError):
    """A call's shapes are outside the engine's profiles."""

    point: Point | None = None
    """The call's shapes, unless it is a tensor inside a bundle that is out of range."""
    factor: float | None = None
    """For a tensor inside a bundle, how many times its max it is."""


def shape_inputs(manifest: Manifest) -> list[str]:
    return [name for name, bounds in manifest.profiles[0].items() if bounds.values]


def admit(manifest: Manifest, point: Point, source: str = "the call") -> int:
    """Return the index of the tightest profile that holds `point`."""
    for spec in manifest.inputs:
        spec.check(point.shapes[spec.name], source)
    check_shared(manifest.inputs, point.shapes, source)
    holding = [n for n, profile in enumerate(manifest.profiles) if not excesses(profile, point)]
    if not holding:
        error = OutOfRangeError(
            f"{source} is outside the engine's profile: {point}",
            *map(str, nearest_excesses(manifest.profiles, point)),
            hint="`trtbuild collect --append` such samples and build again, or use --rebuild",
        )
        error.point = point
        raise error
    return min(holding, key=lambda n: Point.at(manifest.profiles[n], "max").volume)
