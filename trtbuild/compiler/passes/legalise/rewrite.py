"""The form that each legalising rewrite has, and the loop that applies a table of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import NoMatchError, explain
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.normalise import prune, raise_opset
from trtbuild.compiler.passes.faults.site import Site
from trtbuild.compiler.unit import Unit
from trtbuild.errors import InputError
from trtbuild.model.edit import Editor
from trtbuild.model.emit import Emitter
from trtbuild.model.inference import infer_types
from trtbuild.model.structure import all_nodes, constant, is_named, op, stand_for
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.symbolic import Size

_ROUNDS = 64

Results = Sequence[ir.Value | None]


@dataclass(frozen=True)
class Place(Site):
    """A node, with the profile and back end for which it is rewritten."""

    unit: Unit = field(kw_only=True)

    def span(self, size: Size) -> tuple[float, float]:
        """Return the least and the most that a size is within the profile."""
        return self.sizes().bounds(self.unit.profile)(size)

    def fixed(self, size: Size) -> int | None:
        low, high = self.span(size)
        return int(low) if low == high else None

    def settled(self, index: int) -> Array | None:
        """Return an input's contents, if they are the same throughout the profile."""
        if (value := self.input(index)) is None or (array := constant(value)) is not None:
            return None if value is None else array
        if value.dtype and self.sizes().static(value) == (0,):
            return np.zeros(0, value.dtype.numpy())
        array = self.sizes().contents.get(value)
        if array is None or array.dtype != object or value.dtype is None:
            return array
        spans = [*map(self.span, array.flat)]
        if any(low != high for low, high in spans):
            return None
        return np.array([low for low, _ in spans], value.dtype.numpy()).reshape(array.shape)

    def number(self, index: int, what: str) -> int:
        """Return a scalar input that the profile settles."""
        if (array := self.settled(index)) is None:
            raise NoMatchError(f"its {what} is not fixed")
        return int(array.item())

    def rank(self, value: ir.Value | None = None) -> int:
        """Return a tensor's rank, by default the first input's."""
        shape = (value or self.x).shape
        return len(self.dims(value) if shape is None else shape)

    def uses(self, index: int) -> bool:
        """Return whether anything reads that optional output."""
        outputs = self.node.outputs[index : index + 1]
        return any(value.uses() or value.is_graph_output() for value in outputs)

    def is_lacking(self) -> bool:
        return self.unit.lacks(self.node.op_type)


@dataclass(frozen=True)
class Rewrite:
    operators: str
    """As `op` spells them, with spaces between."""
    make: Callable[[Place, Emitter], Results]
    """Returns the same results from other nodes, or raises `NoMatchError` with the reason."""
    applies: Callable[[Place], object] = lambda place: True
    opset: int = 0
    """The model is first converted to at least this."""


def apply_rewrites(unit: Unit, rewrites: Sequence[Rewrite]) -> None:
    """Rewrite in rounds, subgraphs too, as one rewrite may tell the ranks that another needs."""
    for _ in range(_ROUNDS):
        if not (due := _due(unit, rewrites)):
            return
        needed = max(rewrite.opset for _, rewrite in due)
        if needed > unit.model.opset_imports.get("", needed):
            try:
                unit.model = raise_opset(unit.model, needed)
            except InputError as error:  # A bundle's host can still run those nodes.
                for place in (place for place, rewrite in due if rewrite.opset == needed):
                    explain(place.node, f"it is not rewritten, as {error.message}")
                rewrites = [rewrite for rewrite in rewrites if rewrite.opset < needed]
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
        if is_named(node.outputs, unit.on_host):
            continue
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
        results = rewrite.make(place, emit := Emitter(editor, node))
    except NoMatchError as why:
        explain(node, f"it is not rewritten, as {why}")
        return False
    sizes = place.sizes()
    for old, new in zip(node.outputs, results, strict=False):
        if new is None or new is old or not old.name:
            continue
        if old in sizes.dims:  # The rest of this round goes by the same analysis.
            sizes.dims.setdefault(new, sizes.dims[old])
        if old.is_graph_output() and (new.graph is not old.graph or new.uses()):
            new = emit("Identity", new)  # A subgraph's outputs are its own, and names stay.
        if (maker := new.producer()) and not new.uses() and not new.is_graph_output():
            new.type, old.type = (old.type or new.type,) * 2
            editor.take_over(old, new)
            maker.meta.update(node.meta)
        else:
            stand_for(new, [new, old])
            editor.replace(old, new)
    counts[op(node)] = counts.get(op(node), 0) + 1
    return True
