"""The reductions that are too small to repay a plan, such as a pooling head or a last Softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from trtbuild.compiler.analysis.matching import expect
from trtbuild.compiler.fusions.elementwise.indices import Index, moved
from trtbuild.compiler.fusions.elementwise.site import Site, known
from trtbuild.model.structure import input_at, op
from trtbuild.plugins.elementwise.operations import FLOATS, INDEX
from trtbuild.shapes.symbolic import Size, product

_LONGEST, _MANY, _MOST_SCANNED = 1 << 14, 1024, 1 << 25
"""One block takes each loop. So it is short, or there are many, and a scan is quadratic."""
_MOST_MULTIPLIED = _MOST_NORMALISED = 1 << 21
"""Beyond that many multiply-adds, or elements of a Softmax, a plan repays its cut."""


def _expect_short(site: Site, turns: Size) -> None:
    (length,), total = (
        site.knowledge.usual([turns]),
        math.prod(site.knowledge.usual(site.x.dims[0])),
    )
    expect(length <= _LONGEST or total >= _MANY * length, "it is a few long reductions")


def _along(site: Site, axes: Sequence[int]) -> tuple[int, Index, Size]:
    """Return the element at each turn of a loop over those axes, the turn, and their number."""
    dims, axes = site.x.dims[0], sorted({*axes})
    _expect_short(site, turns := product(dims[axis] for axis in axes))
    turn = site.steps.looping(turns)
    looped = dict(zip(axes, site.steps.unravel(turn, [dims[axis] for axis in axes]), strict=True))
    has_ones = len(site.point) == len(dims)
    kept = (index for axis, index in enumerate(site.point) if not (has_ones and axis in axes))
    point = tuple(looped[axis] if axis in looped else next(kept) for axis in range(len(dims)))
    return site.at(0, point), turn, turns


def _reduce(site: Site) -> int:
    x, do, kind, rank = site.x, site.do, op(site.x.node), len(site.x.dims[0])
    axes = range(2, rank) if kind.startswith("Global") else known(x.axes(1, ()))
    expect(axes or not x.attribute("noop_with_empty_axes"), "it reduces nothing")
    element, _, turns = _along(site, axes or range(rank))
    match kind:
        case "ReduceMean" | "GlobalAveragePool":
            expect(site.dtype in FLOATS, "it averages integers")
            count = site.steps.cast(site.steps.size(turns), INDEX, "float32")
            return do("Div", do("ReduceSum", element), do("Max", count, 1.0))
        case "ReduceL1":
            return do("ReduceSum", do("Abs", element))
        case "ReduceSumSquare" | "ReduceL2":
            total = do("ReduceSum", do("Mul", element, element))
            return do("Sqrt", total) if kind == "ReduceL2" else total
    return do("ReduceMax" if kind == "GlobalMaxPool" else kind, element)


def _position(site: Site) -> int:
    """Return ArgMax's or ArgMin's. If there is a NaN, that is where it is, as in NumPy."""
    steps, dtype = site.steps, site.type_at(0)
    element, turn, turns = _along(site, [site.x.axis()])
    element = steps.rounded(element, dtype)
    best = site.do(op(site.x.node).replace("Arg", "Reduce"), element, dtype=dtype)
    is_nan = steps("Not", "bool", steps("Equal", dtype, element, element))
    is_best = steps("Or", "bool", steps("Equal", dtype, element, best), is_nan)
    fold, other = (
        ("ReduceMax", 0) if site.x.attribute("select_last_index") else ("ReduceMin", turns)
    )
    place = steps("Where", INDEX, is_best, steps.index(turn), steps.size(other))
    return steps.cast(steps(fold, INDEX, place), INDEX, site.dtype)


def _cumulative_sum(site: Site) -> int:
    steps, (axis,) = site.steps, known(site.x.axes(1))
    own, turns = site.point[axis], site.dims[axis]
    work = math.prod(site.knowledge.usual([*site.dims, turns]))
    expect(work <= _MOST_SCANNED, "it is a long scan")
    turn = steps.looping(turns)
    ahead = own + turn * -1 if site.x.attribute("reverse") else turn + own * -1
    is_summed = steps.below(ahead, 0 if site.x.attribute("exclusive") else 1)
    element = site.at(0, moved(site.point, axis, turn))
    return site.do("ReduceSum", site.do("Where", is_summed, element, 0.0))


def _softmax(site: Site) -> int:
    is_old = site.knowledge.opset < 13
    axis = site.x.axis(1 if is_old else -1)
    expect(not is_old or product(site.dims[axis + 1 :]) == 1, "it flattens its last axes")
    expect(math.prod(site.knowledge.usual(site.dims)) <= _MOST_NORMALISED, "TensorRT's is faster")
    _expect_short(site, site.dims[axis])
    site.steps.loop_along(site.point[axis])
    do, x = site.do, site.at(0, site.point)
    centred = do("Sub", x, do("ReduceMax", x))
    total = do("ReduceSum", power := do("Exp", centred))
    if op(site.x.node) == "Softmax":
        return do("Div", power, total)
    return do("Sub", centred, do("Log", total))


def _product(site: Site) -> int:
    """Return a tiny MatMul's or Gemm's, such as a head of two classes or an outer product."""
    x, do = site.x, site.do
    expect(min(map(len, x.dims[:2])) > 1, "an operand is a vector")
    *batch, row, column = site.point
    a_order, b_order = (-1 if x.attribute(name) else 1 for name in ("transA", "transB"))
    turns = x.dims[0][-2:][::a_order][1]
    site.same(turns, x.dims[1][-2:][::b_order][0])
    work = math.prod(site.knowledge.usual([*site.dims, turns]))
    expect(work <= _MOST_MULTIPLIED, "it is a large product")
    _expect_short(site, turns)
    turn = Index() if turns == 1 else site.steps.looping(turns)
    factors = (
        site.at(n, (*site.broadcast(batch, x.dims[n][:-2], site.dims[:-2]), *pair))
        for n, pair in enumerate([(row, turn)[::a_order], (turn, column)[::b_order]])
    )
    result = do("Mul", *factors)
    result = result if turns == 1 else do("ReduceSum", result)
    if op(x.node) == "MatMul":
        return result
    expect(site.dtype in FLOATS, "it scales integers")
    result = do("Mul", result, float(x.attribute("alpha", 1)))
    if not input_at(x.node, 2):
        return result
    return do("Add", result, do("Mul", site.operand(2), float(x.attribute("beta", 1))))


_REDUCING = (
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare "
    "GlobalAveragePool GlobalMaxPool"
)
RULES: dict[str, Callable[[Site], int]] = {
    **dict.fromkeys(_REDUCING.split(), _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _position),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("MatMul", "Gemm"), _product),
    "CumSum": _cumulative_sum,
}
