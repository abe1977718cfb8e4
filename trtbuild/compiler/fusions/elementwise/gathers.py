"""The Gathers, whose indices may come from the data, and are then checked on the device."""

from __future__ import annotations

from collections.abc import Callable

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.fusions.elementwise.indices import Index, Point, moved
from trtbuild.compiler.fusions.elementwise.site import Site
from trtbuild.plugins.elementwise.operations import INDEX
from trtbuild.shapes.intervals import minimum
from trtbuild.shapes.symbolic import Size


def _picked(site: Site, point: Point, size: Size) -> Index:
    """Return the index that the second operand holds at a point, for an axis of that size."""
    steps, dtype = site.steps, site.type_at(1)
    given, numbers = site.at(1, point), site.x.numbers(1)
    if numbers and len(numbers) == 1:  # One number, such as -1 or the length less one.
        for index in Index((), numbers[0]), Index((), numbers[0] + size):
            if steps.is_below(index, size) and steps.is_below(index, 0) is False:
                return index
    length, zero = steps.size(size, dtype), steps.constant(0, dtype)
    wrapped = steps("Add", dtype, given, length)
    at = steps("Where", dtype, steps("Less", dtype, given, zero), wrapped, given)
    holds = steps.both(steps("LessOrEqual", dtype, zero, at), steps("Less", dtype, at, length))
    if site.guard != steps.always:
        holds = steps("Or", "bool", holds, steps("Not", "bool", site.guard))
    steps("Check", "bool", holds)
    return steps.ranged(steps.cast(at, dtype, INDEX), size)


def _gather(site: Site) -> int:
    axis, point = site.x.axis(), site.point
    end = axis + len(site.x.dims[1])
    index = _picked(site, point[axis:end], site.x.dims[0][axis])
    return site.at(0, (*point[:axis], index, *point[end:]))


def _gather_elements(site: Site) -> int:
    axis, data = site.x.axis(), site.x.dims[0]
    others = (pair for n, pair in enumerate(zip(site.dims, data, strict=True)) if n != axis)
    for own, whole in (pair for pair in others if not site.steps.bounds.at_most(*pair)):
        site.same(minimum(own, whole), own)
    return site.at(0, moved(site.point, axis, _picked(site, site.point, data[axis])))


def _gather_nd(site: Site) -> int:
    batch, (data, (*outer, depth)) = site.x.attribute("batch_dims", 0), site.x.dims
    expect(isinstance(depth, int) and depth <= len(data) - batch, "its depth is not fixed")
    for axis in range(batch):
        site.same(data[axis], outer[axis])
    row, sizes = site.point[: len(outer)], data[batch:][:depth]  # type: ignore[index]
    picked = [_picked(site, (*row, Index((), n)), size) for n, size in enumerate(sizes)]
    return site.at(0, (*site.point[:batch], *picked, *site.point[len(outer) :]))


RULES: dict[str, Callable[[Site], int]] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
}
