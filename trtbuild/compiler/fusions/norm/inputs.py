"""Let each norm take in its neighbours: the sums, lookups and Casts before it, and what follows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.activations import activation_of
from trtbuild.compiler.analysis.matching import inputs_of, is_private, users
from trtbuild.compiler.analysis.shape_rules import RESHAPES
from trtbuild.compiler.fusions.norm.measuring import measure_inputs
from trtbuild.compiler.fusions.norm.spellings import FLOAT_TYPES
from trtbuild.compiler.fusions.norm.sums import Lookup, Sums, Terms, before_casts
from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion
from trtbuild.model.dependence import made_from_data
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import op, stand_for
from trtbuild.plugins.norm.embedding import Embedding
from trtbuild.plugins.norm.group import GroupNorm
from trtbuild.plugins.norm.norm import Norm
from trtbuild.plugins.norm.rows import NONE, PLAIN_ACTIVATIONS, SAME, RowOperator

_NORMS = ("trtbuild.TrtbuildNorm", "trtbuild.TrtbuildGroupNorm")
_NARROWEST_TABLE = 32


def _applies(unit: Unit) -> bool:
    return unit.has(*_NORMS) or (unit.policy.prefers("norm") and unit.has("Gather"))


@fusion("norm", when=_applies)
def fuse_norm_inputs(unit: Unit) -> Iterator[Region]:
    """Extend our norms, and then yield each embedding that has no norm."""
    editor, sums = Editor(unit.model.graph), Sums(unit)
    for node in unit.nodes(*_NORMS):
        _extend(node, sums, editor)
    measure_inputs(editor, sums.dims)
    live, taken = made_from_data(unit.model.graph), set[Lookup]()
    for node in reversed(unit.nodes("Add", "Sum", "Mul", "Gather")):
        terms = sums.terms(total := node.outputs[0])
        if terms and taken.isdisjoint(terms.lookups) and any(x.ids in live for x in terms.lookups):
            taken.update(terms.lookups)
            if sums.width(total) >= _NARROWEST_TABLE:
                embed = functools.partial(_embed, node, terms, sums, editor)
                yield Region(node, embed, faster=estimate.repays(unit, [node]))
    measure_inputs(editor, sums.dims)


def _extend(node: ir.Node, sums: Sums, editor: Editor) -> None:
    norm, (x, *weights) = operator_of(node), inputs_of(node)
    assert isinstance(norm, Norm | GroupNorm)
    if len(node.outputs) > 1 or norm.to != SAME or getattr(norm, "has_residual", False):
        return
    x, y = before_casts(x), node.outputs[0]
    found = activation_of(y) if norm.activation == "identity" else None
    if found and found.name in PLAIN_ACTIVATIONS:
        norm, y = replace(norm, activation=found.name), found.result
    views, cast = _cast_after(y)
    norm = replace(norm, to=_type_name(cast or y))
    is_constant = all(value.is_initializer() for value in weights)
    maker, inputs, total = x.producer(), [x], None
    if isinstance(norm, Norm) and maker and is_constant and (terms := sums.terms(x)):
        total = None if _is_read_only_for(x, node) else x
        norm, inputs = _summing(replace(norm, sum_to=_type_name(total)), terms, x)
        node = maker
    new, *rest = Emitter(editor, node).operator(norm, *inputs, *weights)
    _supplant(y, new, sums, editor)
    if cast:
        for value in (new, *views):
            value.type = cast.type
        editor.replace(cast, (new, *views)[-1])
    if total:
        _supplant(total, rest[0], sums, editor)
    elif node is maker:
        for user in (user for user in x.consumers() if op(user) in ("Shape", "Size")):
            user.replace_input_with(0, new)


def _embed(node: ir.Node, terms: Terms, sums: Sums, editor: Editor) -> None:
    total = node.outputs[0]
    operator, inputs = _summing(Norm(to=NONE, sum_to=_type_name(total)), terms, total)
    _supplant(total, Emitter(editor, node).operator(operator, *inputs)[0], sums, editor)


def _summing(norm: Norm, terms: Terms, total: ir.Value) -> tuple[RowOperator, list[Any]]:
    """Return the operator that also adds up those terms, and its inputs before the scale."""
    tables = [] if terms.positions is None else [terms.positions.astype(_type_name(total))]
    own = [value for lookup in terms.lookups for value in (lookup.ids, lookup.table)]
    inputs = [*own, *terms.tensors, *tables]
    norm = replace(norm, has_residual=len(inputs) > (len(own) or 1), by_position=bool(tables))
    gains = tuple(lookup.gain for lookup in terms.lookups)
    return Embedding(**vars(norm), gains=gains) if gains else norm, inputs


def _is_read_only_for(value: ir.Value, norm: ir.Node) -> bool:
    """Return whether nothing but the norm reads it, or the Casts between the two."""
    while is_private(value) and users(value)[0] is not norm:
        value = users(value)[0].outputs[0]
    return is_private(value)


def _cast_after(value: ir.Value) -> tuple[list[ir.Value], ir.Value | None]:
    """Return the views through which a Cast to a float alone reads it, and that Cast's result."""
    views = []
    while is_private(value) and (user := users(value)[0]).graph is value.graph:
        value = user.outputs[0]
        if op(user) == "Cast" and value.dtype in FLOAT_TYPES:
            return views, value
        if op(user) not in RESHAPES:
            break
        views.append(value)
    return [], None


def _supplant(old: ir.Value, new: ir.Value, sums: Sums, editor: Editor) -> None:
    stand_for(new, [old])
    if old in sums.dims:
        sums.dims[new] = sums.dims[old]
    new.shape = old.shape
    editor.take_over(old, new)


def _type_name(value: ir.Value | None) -> str:
    return value.dtype.numpy().name if value and value.dtype else NONE
