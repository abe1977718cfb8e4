"""The form that each legalising rewrite has, and the loop that applies a table of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, explain
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.compiler.unit import Unit
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, op


@dataclass(frozen=True)
class Place(Site):
    """A node, with the profile and back end for which it is rewritten."""

    unit: Unit = field(kw_only=True)


@dataclass(frozen=True)
class Rewrite:
    operators: str
    """As `op` spells them, with spaces between."""
    make: Callable[[Place, Emitter], Sequence[ir.Value | None]]
    """Returns the same results from other nodes, or raises `NoMatchError` with the reason."""
    applies: Callable[[Place], object] = lambda place: True
    opset: int = 0
    """The model is first converted to at least this."""


def apply_rewrites(unit: Unit, rewrites: Sequence[Rewrite]) -> None:
    """Rewrite in rounds, subgraphs too, as one rewrite may tell the ranks that another needs."""
    while due := _due(unit, rewrites):
        needed = max(rewrite.opset for _, rewrite in due)
        if needed > unit.model.opset_imports.get("", needed):
            unit.model = raise_opset(unit.model, needed)
            continue
        editor = Editor(unit.model.graph)
        if not sum(_apply(place, rewrite, editor) for place, rewrite in due):
            return
        prune(unit.model)
        infer_types(unit.model)


def _due(unit: Unit, rewrites: Sequence[Rewrite]) -> list[tuple[Place, Rewrite]]:
    """Return each node that a rewrite applies to, with the first that does."""
    table: dict[str, list[Rewrite]] = {}
    for rewrite in rewrites:
        for kind in rewrite.operators.split():
            table.setdefault(kind, []).append(rewrite)
    model, due = unit.model, []
    sizes = functools.cache(lambda: shapes_of(model))
    for node in [node for node in all_nodes(model.graph) if op(node) in table]:
        place = Place(node, model.opset_imports.get("", 0), sizes, unit=unit)
        try:
            due += [(place, rewrite) for rewrite in table[op(node)] if rewrite.applies(place)][:1]
        except NoMatchError as why:
            explain(node, f"it is not rewritten, as {why}")
    if due:
        sizes()  # Before the first edit.
    return due


def _apply(place: Place, rewrite: Rewrite, editor: Editor) -> bool:
    node, counts = place.node, place.unit.report.legalised
    try:
        results = rewrite.make(place, Emitter(editor, node))
    except NoMatchError as why:
        explain(node, f"it is not rewritten, as {why}")
        return False
    sizes = place.sizes()
    for old, new in zip(node.outputs, results, strict=False):
        if new is None or new is old or not old.name:
            continue
        if old in sizes.dims:  # The rest of this round goes by the same analysis.
            sizes.dims.setdefault(new, sizes.dims[old])
        if (maker := new.producer()) and not new.uses() and not new.is_graph_output():
            new.type, old.type = (old.type or new.type,) * 2
            editor.take_over(old, new)
            maker.meta.update(node.meta)
        else:
            editor.replace(old, new)
    counts[op(node)] = counts.get(op(node), 0) + 1
    return True
