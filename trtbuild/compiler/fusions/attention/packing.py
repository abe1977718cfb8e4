"""Let q, k and v be runs of one tensor's heads: one that the model splits, or a merged product."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, inputs_of
from trtbuild.compiler.analysis.projections import Projection, projection
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.attention.operands import Source
from trtbuild.compiler.fusions.attention.rotation import picked_by
from trtbuild.model.emit import Emitter
from trtbuild.model.structure import is_named, stand_for


def unsplit(source: Source, sizes: ShapeAnalysis) -> Source:
    """Return it as a run of heads, if it is cut from a tensor with more of them."""
    node, own = source.value.producer(), sizes.dims.get(source.value, ())
    at, size = source.layout.index("h"), source.dims[-1]
    with contextlib.suppress(NoMatchError):
        (axis, kept), *others = picked_by(source.value, sizes).items()
        assert node is not None
        whole = inputs_of(node)[0]
        is_run = kept and kept[0] >= 0 and kept == list(range(kept[0], kept[-1] + 1))
        if others or not is_run or source.third is not None or len(own) != len(sizes.dims[whole]):
            return source
        if axis == len(own) - 1 and _are_columns(source, len(kept)) and isinstance(size, int):
            each = size
        elif axis == at and own == source.dims and source.layout.endswith("d"):
            each = 1
        else:
            return source
        total = sizes.dims[whole][axis]
        if isinstance(total, int) and kept[0] % each == total % each == 0:
            dims = (*source.dims[:at], total // each, *source.dims[at + 1 :])
            run, skipped = (kept[0] // each, len(kept) // each), [source.value, *source.skipped]
            return replace(source, value=whole, dims=dims, run=run, skipped=skipped)
    return source


def _are_columns(source: Source, count: int) -> bool:
    """Return whether its heads are the `count` columns of its tensor's last axis."""
    return source.layout.endswith("hd") and source.dims[-2] * source.dims[-1] == count


def merge(
    sources: Sequence[Source], emit: Emitter, spared: Collection[str]
) -> tuple[list[Source], dict[ir.Value, ir.Value]]:
    """Emit one product for those that are projections of one input.

    Returns:
        The sources, and for each projection's result the slice that can take its place.
    """
    groups: dict[object, dict[int, Projection]] = {}
    for n, x in enumerate(sources):
        found = projection(x.value)
        is_plain = x.third is None and not x.run and isinstance(x.dims[-1], int)
        if found and is_plain and _are_columns(x, found.weights.shape[1]):
            is_repeated = any(x.value is other.value for other in sources[:n])
            if not is_repeated and not is_named(found.values, spared):
                groups.setdefault((found.input, x.layout, x.dims[:-2], x.dims[-1]), {})[n] = found
    group = max(groups.values(), key=len, default={})
    if len(group) < 2:
        return list(sources), {}
    parts, made, slices, first = list(group.values()), list(sources), {}, 0
    emit = emit.standing_for(value for part in parts for value in part.values)
    merged = emit("MatMul", parts[0].input, np.concatenate([p.weights for p in parts], -1))
    if (bias := np.concatenate([part.bias for part in parts])).any():
        merged = emit("Add", merged, bias)
    for n, part in group.items():
        x = sources[n]
        size, columns = int(x.dims[-1]), part.weights.shape[1]  # type: ignore[arg-type]
        slices[x.value] = emit.slice(merged, -1, first, first + columns)
        stand_for(slices[x.value], [x.value])
        dims = (*x.dims[:-2], len(bias) // size, size)
        run, skipped = (first // size, columns // size), [*part.values, *x.skipped]
        made[n] = replace(x, value=merged, dims=dims, run=run, skipped=skipped)
        first += columns
    return made, slices
