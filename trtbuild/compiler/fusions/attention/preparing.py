"""Find the norms and rotary embeddings on q and k, and give them to one kernel."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, inputs_of
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.fusions.attention.offsets import Shared
from trtbuild.compiler.fusions.attention.operands import ORDERS, Source, traced_back
from trtbuild.compiler.fusions.attention.rotation import Rotation, rotation_of
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import constant, is_named, op
from trtbuild.plugins.attention.rotary import Rotary
from trtbuild.plugins.norm.norm import Norm
from trtbuild.shapes.feeds import Array

_MAKE_TABLES = VIEWS | {"Gather", "Slice", "Range", "Add", "Cast", "Expand"}


@dataclass(frozen=True)
class Preparation:
    """A norm and then a rotation, of which one may be missing."""

    given: Sequence[Source]
    """What q and k are made from."""
    rotation: Rotation | None = None
    norm: Norm | None = None
    weights: Array | None = None

    def emit(
        self, shared: Shared, inputs: Sequence[ir.Value], layout: str, heads: tuple[int, ...]
    ) -> Sequence[ir.Value]:
        operator, rest = Rotary(layout, heads), list[object]()
        if turn := self.rotation:
            operator = replace(operator, width=turn.width, interleaved=turn.interleaved)
            rest += (_table(shared, turn, table) for table in (turn.cos, turn.sin))
        if self.norm:
            kind = "layer" if self.norm.centred else "rms"
            operator = replace(operator, norm=kind, epsilon=self.norm.epsilon)
            rest.append(self.weights)
        return shared.emit.operator(operator, *inputs, *rest)


def _table(shared: Shared, rotation: Rotation, table: ir.Value) -> ir.Value:
    def make() -> ir.Value:
        if rotation.positions:
            return shared.emit.standing_for([table])("Gather", table, rotation.positions)
        own = shared.reshaper.dims[table]
        return shared.reshaper.reshape(shared.emit, table, own, rotation.dims)

    parts = (_recipe(value, shared.reshaper.sizes) for value in (table, rotation.positions))
    return shared.once((*parts, rotation.dims), make)


def _recipe(value: ir.Value | None, sizes: ShapeAnalysis, depth: int = 8) -> object:
    """Return what is equal for tensors that are made alike, even from other tensors' shapes."""
    if value is None:
        return None
    if (array := sizes.contents.get(value)) is not None:
        return value.dtype, array.shape, *array.ravel().tolist()
    if not depth or not (node := value.producer()) or op(node) not in _MAKE_TABLES:
        return value
    attributes = repr([(name, each.value) for name, each in node.attributes.items()])
    return op(node), attributes, *(_recipe(given, sizes, depth - 1) for given in node.inputs)


def _kind(rotation: Rotation, sizes: ShapeAnalysis) -> object:
    tables = (_recipe(value, sizes) for value in (rotation.cos, rotation.sin, rotation.positions))
    return *tables, rotation.dims, rotation.width, rotation.interleaved


def preparation_of(
    pair: Sequence[Source], sizes: ShapeAnalysis, spared: Collection[str]
) -> Preparation | None:
    """Return the last steps that made both q and k, if `Rotary` can take them."""
    size, found = pair[0].dims[-1], Preparation(pair)
    if not isinstance(size, int) or size % 8 or any(x.layout not in ORDERS for x in pair):
        return None
    q, k = (rotation_of(x.value, x.layout, x.dims, sizes) for x in pair)
    is_alike = q and k and _kind(q[1], sizes) == _kind(k[1], sizes)
    if q and k and is_alike and not is_named([x.value for x in pair], spared):
        # A scale may pass through a rotation. That of k stays, as k may be read elsewhere.
        given = [traced_back(pair[n], x, sizes, n, not n) for n, (x, _) in enumerate((q, k))]
        found = Preparation(given, k[1])
    norms = [_norm(x, sizes) for x in found.given]
    is_alike = len({norm and (norm[0].centred, norm[0].epsilon) for norm in norms}) == 1
    if norms[0] and norms[1] and is_alike and not is_named([x.value for x in found.given], spared):
        both = norms[0], norms[1]
        given = [traced_back(found.given[n], both[n][1], sizes, n, False) for n in range(2)]
        found = Preparation(given, found.rotation, both[0][0], np.stack([x[2] for x in both]))
    return found if found.rotation or found.norm else None


def _norm(source: Source, sizes: ShapeAnalysis) -> tuple[Norm, ir.Value, Array] | None:
    """Return the norm over each head that makes it, with its input and its scale and bias."""
    node, size = source.value.producer(), source.dims[-1]
    norm = operator_of(node)
    if not node or not isinstance(norm, Norm) or not isinstance(size, int):
        return None
    x, vectors = inputs_of(node)[0], ("has_scale", "has_bias", "constant_weights")
    is_bare = norm == Norm(norm.epsilon, norm.centred, **{n: getattr(norm, n) for n in vectors})
    is_whole = source.third is None and source.layout.endswith("d")
    if not (is_bare and is_whole) or sizes.dims.get(x, ())[-1:] != (size,):
        return None
    weights = np.array([[1] * size, [0] * size], np.float32)
    for row, value in zip(weights, norm.optional(node.inputs)[1:3], strict=True):
        if value is not None and (array := constant(value)) is None:
            return None
        row[:] = row if value is None else array
    return norm, x, weights
