"""ONNX's operators that move elements, each as where an element of its result comes from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.analysis.shape_rules import RESHAPES, output_dims, slices
from trtbuild.compiler.fusions.elementwise.indices import Index, flat, moved
from trtbuild.compiler.fusions.elementwise.site import Site, known
from trtbuild.model.structure import input_at
from trtbuild.plugins.elementwise.operations import INDEX
from trtbuild.shapes.intervals import less, maximum, minimum, where
from trtbuild.shapes.symbolic import Size, product


def _reshape(site: Site) -> int:
    """Regroup each run of axes by itself, so that a division in one spoils no other's index."""
    new, old = site.dims, site.x.dims[0]
    site.same(product(new), product(old))
    ends = {product(old[:end]): end for end in range(len(old))}
    cuts = [(end, ends[size]) for end in range(len(new)) if (size := product(new[:end])) in ends]
    point = list[Index]()
    for (a, c), (b, d) in itertools.pairwise([(0, 0), *cuts, (len(new), len(old))]):
        point += site.steps.unravel(flat(site.point[a:b], new[a:b]), old[c:d])
    return site.at(0, tuple(point))


def _transpose(site: Site) -> int:
    order = [*site.x.attribute("perm", range(len(site.dims))[::-1])]
    expect(sorted(order) == [*range(len(site.dims))], "its perm is no permutation")
    return site.at(0, tuple(site.point[order.index(axis)] for axis in range(len(order))))


def _slice(site: Site) -> int:
    point = site.point
    for axis, start, _, step in known(slices(site.x)):
        expect(start is not None and isinstance(step, int), "data decides where it cuts")
        size = site.x.dims[0][axis]
        top = size if step > 0 else size - 1
        first = where(less(start, 0), maximum(start + size, 0), minimum(start, top))
        step = step if site.dims[axis] != 1 else 0  # It may then be any number.
        point = moved(point, axis, point[axis] * step + site.steps.bounds.simplified(first))
    return site.at(0, point)


def _split(site: Site) -> int:
    axis = site.x.axis()
    lengths = [known(dims[axis]) for dims in known(output_dims(site.x))]
    site.same(sum(lengths), site.x.dims[0][axis])
    return site.at(0, moved(site.point, axis, site.point[axis] + sum(lengths[: site.output])))


def _concat(site: Site) -> int:
    steps, axis = site.steps, site.x.axis()
    index, starts = site.point[axis], [0, *itertools.accumulate(d[axis] for d in site.x.dims)]
    never, result = steps.constant(False, "bool"), None
    for operand, dims in reversed([*enumerate(site.x.dims)]):
        for other in (other for other in range(len(dims)) if other != axis):
            site.same(dims[other], site.dims[other])
        before = steps.below(index, starts[operand])
        within = steps.always if result is None else steps.below(index, starts[operand + 1])
        if dims[axis] != 0 and before != steps.always and within != never:
            own = steps.both(
                within, steps.always if before == never else steps("Not", "bool", before)
            )
            inside = index + -starts[operand] if dims[axis] != 1 else Index()
            x = site.at(operand, moved(site.point, axis, inside), steps.both(site.guard, own))
            is_alone = result is None or within == steps.always
            result = x if is_alone else site.do("Where", within, x, result)  # type: ignore[arg-type]
    return steps.constant(0, site.dtype) if result is None else result


def _tile(site: Site) -> int:
    parts = zip(site.point, site.x.dims[0], known(site.x.numbers(1)), strict=True)
    return site.at(0, tuple(site.steps.divide(*part)[1] for part in parts))


def _pad(site: Site) -> int:
    x, steps, point = site.x, site.steps, site.point
    pads, mode = known(x.numbers(1, "pads")), x.attribute("mode", "constant")
    axes, inside = known(x.axes(3, range(len(point)))), steps.always
    for axis, low, high in zip(axes, pads, pads[len(axes) :], strict=False):
        index, size = point[axis] + -low, x.dims[0][axis]
        if mode == "constant":
            if steps.is_below(index, 0) is not False:
                inside = steps.both(inside, steps("Not", "bool", steps.below(point[axis], low)))
            inside = steps.both(inside, steps.below(point[axis], low + size))
        elif (low, high) != (0, 0):
            index = _folded_back(site, index, size, (low, high), mode)
        point = moved(point, axis, index)
    result = site.at(0, point, steps.both(site.guard, inside))
    if inside == steps.always:
        return result
    if input_at(x.node, 2):
        return site.do("Where", inside, result, site.at(2, (Index(),) * len(x.dims[2])))
    return site.do("Where", inside, result, float(x.attribute("value", 0)))


def _folded_back(site: Site, index: Index, size: Size, pads: Sequence[Size], mode: str) -> Index:
    steps = site.steps
    most = size - 1 if mode == "reflect" else 2**31
    is_near = all(steps.bounds.at_most(0, pad) and steps.bounds.at_most(pad, most) for pad in pads)
    expect(is_near and steps.bounds.at_most(1, size), "it may crop, or pad by more than it has")
    expect(mode in ("edge", "reflect"), f"its mode is {mode}")
    at, last = steps.index(index), steps.size(size - 1)
    if mode == "edge":
        at = steps("Min", INDEX, steps("Max", INDEX, at, steps.size(0)), last)
    else:
        at = steps("Abs", INDEX, steps("Sub", INDEX, last, steps("Abs", INDEX, at)))
        at = steps("Sub", INDEX, last, at)
    return steps.ranged(at, size)


def _depth_to_space(site: Site) -> int:
    block, (image, channel, y, x) = site.x.attribute("blocksize"), site.point
    _, _, height, width = site.x.dims[0]
    (y, row), (x, column) = site.steps.divide(y, block, height), site.steps.divide(x, block, width)
    if site.x.attribute("mode", "DCR") == "DCR":
        return site.at(0, (image, (row * block + column) * site.dims[1] + channel, y, x))
    return site.at(0, (image, (channel * block + row) * block + column, y, x))


def _space_to_depth(site: Site) -> int:
    block, (image, depth, y, x) = site.x.attribute("blocksize"), site.point
    site.same(product(site.dims), product(site.x.dims[0]))
    if site.x.attribute("mode", "DCR") == "DCR":
        row, column, channel = site.steps.unravel(depth, (block, block, site.x.dims[0][1]))
    else:
        channel, row, column = site.steps.unravel(depth, (site.x.dims[0][1], block, block))
    return site.at(0, (image, channel, y * block + row, x * block + column))


def _resize(site: Site) -> int:
    """Take only the Resize that repeats each pixel a whole number of times."""
    x = site.x
    rounding = x.attribute("coordinate_transformation_mode", "half_pixel")
    rounding += f" {x.attribute('nearest_mode', 'round_prefer_floor')}"
    repeats = rounding == "asymmetric floor" or rounding.startswith("half_pixel round")
    expect(x.attribute("mode", "nearest") == "nearest" and len(x.dims) > 2, "it interpolates")
    scales = known(x.numbers(2, default=[]))
    expect(repeats and all(isinstance(s, float) and s.is_integer() for s in scales), "it rounds")
    point = []
    for index, old, new in zip(site.point, x.dims[0], site.dims, strict=True):
        factor = new // old
        expect(isinstance(factor, int) and factor * old == new, "its scale is no whole number")
        point.append(site.steps.divide(index, factor, old)[0])
    return site.at(0, tuple(point))


def _trilu(site: Site) -> int:
    steps, (*_, row, column) = site.steps, site.point
    (diagonal,) = known(site.x.numbers(1, default=[0]))
    if site.x.attribute("upper", 1):
        kept = steps.below(row + column * -1, 1 - diagonal)
    else:
        kept = steps.below(column + row * -1, 1 + diagonal)
    return site.do("Where", kept, site.at(0, site.point), 0.0)


def _range(site: Site) -> int:
    start, step = (site.at(n, (Index(),) * len(site.x.dims[n])) for n in (0, 2))
    count = site.steps.cast(site.steps.index(site.point[0]), INDEX, site.dtype)
    return site.do("Add", start, site.do("Mul", count, step))


def _fill(site: Site) -> int:
    value = site.x.attribute("value")
    return site.steps.constant(0 if value is None else value.numpy().item(), site.dtype)


RULES: dict[str, Callable[[Site], int]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Transpose": _transpose,
    "Expand": lambda site: site.operand(0),
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Tile": _tile,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "Resize": _resize,
    "Trilu": _trilu,
    "Range": _range,
    "ConstantOfShape": _fill,
}
