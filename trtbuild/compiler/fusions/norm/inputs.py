"""Let each norm take in its neighbours: the sums, lookups and Casts before it, and what follows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from trtbuild.compiler import estimate
from trtbuild.compiler.analysis.matching import inputs_of, is_private, users
from trtbuild.compiler.fusions.norm.following import following
from trtbuild.compiler.fusions.norm.measuring import drop_unread
from trtbuild.compiler.fusions.norm.sums import Sums, Terms, before_casts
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
from trtbuild.plugins.norm.rows import NONE, SAME, RowOperator

_NORMS = ("trtbuild.TrtbuildNorm", "trtbuild.TrtbuildGroupNorm")
_NARROWEST_TABLE = 32


def _applies(unit: Unit) -> bool:
    return unit.has(*_NORMS) or (unit.policy.prefers("norm") and unit.has("Gather"))


@fusion("norm", when=_applies)
def fuse_norm_inputs(unit: Unit) -> Iterator[Region]:
    """Extend our norms, and then yield each embedding that has no norm."""
    editor, sums = Editor(unit.model.graph), Sums(unit)
    drop_unread(editor, sums.sizes)
    for node in filter(_is_bare, unit.nodes(*_NORMS)):
        _extend(_before_reshape(node, sums, editor), sums, editor)
    drop_unread(editor, sums.sizes)
    live, taken = made_from_data(unit.model.graph), set[tuple[ir.Value, ir.Value]]()
    for node in reversed(unit.nodes("Add", "Sum", "Mul", "Gather")):
        terms = sums.terms(total := node.outputs[0]) or Terms()
        pairs = [(lookup.ids, lookup.table) for lookup in terms.lookups]
        if taken.isdisjoint(pairs) and any(ids in live for ids, _ in pairs):
            taken.update(pairs)
            if sums.width(total) >= _NARROWEST_TABLE:
                embed = functools.partial(_embed, node, terms, sums, editor)
                yield Region(node, embed, faster=estimate.repays(unit, [node]))
    drop_unread(editor, sums.sizes)


def _is_bare(node: ir.Node) -> bool:
    """Return whether it is as `fuse_norms` makes them."""
    norm = operator_of(node)
    assert isinstance(norm, Norm | GroupNorm)
    is_plain = (norm.to, norm.activation, len(node.outputs)) == (SAME, "identity", 1)
    return (
        is_plain
        and all(value.is_initializer() for value in inputs_of(node)[1:])
        and not (isinstance(norm, Norm) and norm.has_residual)
    )


def _before_reshape(node: ir.Node, sums: Sums, editor: Editor) -> ir.Node:
    """Move a Norm before a Reshape that parts it from a sum, and return it."""
    norm, (x, *weights) = operator_of(node), inputs_of(node)
    view = x.producer()
    if not isinstance(norm, Norm) or view is None or op(view) != "Reshape":
        return node
    total, shape = inputs_of(view)
    if sums.width(total) != sums.width(x) or not sums.terms(total):
        return node
    emit = Emitter(editor, node, node.outputs)
    (y,) = emit.operator(norm, total, *weights)
    sums.dims[y] = sums.dims[total]
    settings = {name: attribute.value for name, attribute in view.attributes.items()}
    _supplant(node.outputs[0], emit("Reshape", y, shape, **settings), sums, editor)
    editor.graph.remove(node, safe=True)
    if not x.uses() and not x.is_graph_output():
        editor.graph.remove(view, safe=True)
    return y.producer() or node


def _extend(node: ir.Node, sums: Sums, editor: Editor) -> None:
    norm, (x, *weights), y = operator_of(node), inputs_of(node), node.outputs[0]
    assert isinstance(norm, Norm | GroupNorm)
    x, after = before_casts(x), following(y)
    norm = replace(norm, activation=after.activation, to=_type_name(after.result))
    maker, inputs, total = x.producer(), [x], None
    if isinstance(norm, Norm) and maker and (terms := sums.terms(x)):
        total = None if _is_read_only_for(x, node) else x
        norm, inputs = _summing(replace(norm, sum_to=_type_name(total)), terms, x)
        node = maker
    new, *rest = Emitter(editor, node).operator(norm, *inputs, *weights)
    _supplant(y, new, sums, editor)
    after.bypass(new, editor)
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
    by_position = any((table != table[0]).any() for table in tables)
    tables = tables if by_position else [table[0] for table in tables]
    own = [value for lookup in terms.lookups for value in (lookup.ids, lookup.table)]
    inputs = [*own, *terms.tensors, *tables]
    norm = replace(norm, has_residual=len(inputs) > (len(own) or 1), by_position=by_position)
    gains = tuple(lookup.gain for lookup in terms.lookups)
    return Embedding(**vars(norm), gains=gains) if gains else norm, inputs


def _is_read_only_for(value: ir.Value, norm: ir.Node) -> bool:
    """Return whether nothing but the norm reads it, or the Casts between the two."""
    while is_private(value) and users(value)[0] is not norm:
        value = users(value)[0].outputs[0]
    return is_private(value)


def _supplant(old: ir.Value, new: ir.Value, sums: Sums, editor: Editor) -> None:
    stand_for(new, [old])
    if old in sums.dims:
        sums.dims[new] = sums.dims[old]
    new.shape = old.shape
    editor.take_over(old, new)


def _type_name(value: ir.Value | None) -> str:
    return value.dtype.numpy().name if value and value.dtype else NONE
