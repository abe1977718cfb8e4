"""Tests and remedies for the faults in elementwise nodes, reductions and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.passes.faults.site import Site
from trtbuild.model.emit import Emitter

Results = Sequence[ir.Value]


def _widened(site: Site, emit: Emitter) -> ir.Value:
    return emit.cast(site.x, ir.DataType.FLOAT) if site.dtype.bitwidth < 32 else site.x


def _shifted(site: Site, emit: Emitter, axes: Any) -> tuple[ir.Value, ir.Value]:
    """Return x less its finite peak, and that peak."""
    x, most = _widened(site, emit), np.finfo(np.float32).max
    low, high = np.array([-most, most], "f8" if site.dtype == ir.DataType.DOUBLE else "f4")
    peak = emit("Min", emit("Max", site.reduce(emit, "ReduceMax", x, axes, 1), low), high)
    return emit("Sub", x, peak), peak


def log_softmax(site: Site, emit: Emitter) -> Results:
    axes = [site.attribute("axis", -1)]
    if site.opset < 13:  # It then took in every axis from that one on.
        rank = len(site.dims())
        axes = list(range(site.attribute("axis", 1) % rank, rank))
    x, _ = _shifted(site, emit, axes)
    total = site.reduce(emit, "ReduceSum", emit("Exp", x), axes, 1)
    return [emit.cast(emit("Sub", x, emit("Log", total)), site.dtype)]


def reduces_nothing(site: Site) -> bool:
    return bool(site.attribute("noop_with_empty_axes")) and site.axes() is None


def sums_exponentials(site: Site) -> bool:
    return site.dtype.is_floating_point() and not reduces_nothing(site)


def log_sum_exp(site: Site, emit: Emitter) -> Results:
    axes, keep = site.axes(), site.attribute("keepdims", 1)
    x, peak = _shifted(site, emit, axes)
    total = site.reduce(emit, "ReduceSum", emit("Exp", x), axes, keep)
    peak = peak if keep else site.reduce(emit, "ReduceMax", peak, axes, 0)
    return [emit.cast(emit("Add", emit("Log", total), peak), site.dtype)]


def each_element_alone(site: Site, emit: Emitter) -> Results:
    if site.node.op_type == "ReduceSumSquare":
        return [emit("Mul", site.x, site.x)]
    kinds = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}
    return [emit(kinds.get(site.node.op_type, "Identity"), site.x)]


def averages_int64(site: Site) -> bool:
    return site.dtype == ir.DataType.INT64 and not reduces_nothing(site)


def integer_mean(site: Site, emit: Emitter) -> Results:
    axes, keep = site.axes(), site.attribute("keepdims", 1)
    ones = emit("Expand", 1, emit("Shape", site.x))
    return [emit("Div", *(site.reduce(emit, "ReduceSum", v, axes, keep) for v in (site.x, ones)))]


def has_crossed_bounds(site: Site) -> bool:
    low, high = site.constant(1), site.constant(2)
    return low is not None and high is not None and bool(low > high)


def upper_bound_alone(site: Site, emit: Emitter) -> Results:
    return site.again(emit, site.x, site.input(2), site.input(2))


def is_on_bytes(site: Site) -> bool:
    return site.dtype in (ir.DataType.INT8, ir.DataType.UINT8)


def is_upper(site: Site) -> bool:
    return bool(site.attribute("upper", 1)) and site.dtype != ir.DataType.STRING


def upper_triangle(site: Site, emit: Emitter) -> Results:
    rows = emit.reshape(emit.positions(site.x, -2), -1, 1)
    first = rows if site.input(1) is None else emit("Add", rows, site.input(1))
    is_kept = emit("GreaterOrEqual", emit.positions(site.x, -1), first)
    if site.dtype == ir.DataType.BOOL:
        return [emit("And", is_kept, site.x)]
    return [emit("Where", is_kept, site.x, np.zeros((), site.dtype.numpy()))]


def may_hide_a_row(site: Site) -> bool:
    """Return whether the mask may hide every key from some query."""
    mask, known = site.input(3), site.constant(3)
    if mask is None or known is None or site.attribute("is_causal"):
        return mask is not None
    return not (known if known.dtype == bool else known != -np.inf).any(-1).all()


def zero_hidden_rows(site: Site, emit: Emitter) -> Results:
    y, *others = site.again(emit, *site.node.inputs)
    zero, mask = np.zeros((), site.dtype.numpy()), site.input(3)
    assert mask is not None
    if mask.dtype != ir.DataType.BOOL:
        mask = emit("Greater", emit.cast(mask, ir.DataType.FLOAT), np.float32(-np.inf))
    if site.attribute("is_causal"):
        rows = emit.reshape(emit.positions(site.x, -2), -1, 1)
        rows = emit("Add", rows, emit.length(past, -2)) if (past := site.input(4)) else rows
        keys = emit.positions(mask, -1)
        mask = emit("And", mask, emit("LessOrEqual", keys, rows))
    seen = site.reduce(emit, "ReduceMax", emit.cast(mask, ir.DataType.INT32), [-1], 1)
    is_live = emit("Greater", seen, np.int32(0))
    if len(site.dims()) == 4:
        return [emit("Where", is_live, y, zero), *others]
    is_live = emit("Transpose", emit("Expand", is_live, [1, 1, 1, 1]), perm=[0, 2, 1, 3])
    heads = emit("Where", is_live, emit.reshape(y, 0, 0, site.attribute("q_num_heads"), -1), zero)
    return [emit.reshape(heads, 0, 0, -1), *others]
