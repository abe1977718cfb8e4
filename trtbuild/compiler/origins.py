"""Which of the model's own nodes each compiled node does, for profiles to name.

No pass says so. It is inferred from the graph before and after each, and decides no answer.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from trtbuild.model.operators import is_ours
from trtbuild.model.structure import HEAVY, all_nodes, ancestors, label, op, parsed_name

Origins = dict[str, list[str]]
"""By `parsed_name`. A node that is only itself is left out."""
_MOVING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast", "Identity", "Split"}


class _Near(str):
    """The name by which a helper goes, until it is merged with a node that has its own."""


class Lineage:
    """A graph before a pass, from which to tell what the pass put in each node's place."""

    def __init__(self, model: ir.Model) -> None:
        self._names = {node: parsed_name(node) for node in all_nodes(model.graph)}
        self._inputs = {node: node.inputs for node in self._names}
        self._uses = {value: [*value.uses()] for node in self._names for value in node.outputs}
        self._outputs = {value: index for index, value in enumerate(model.graph.outputs)}

    def trace(self, model: ir.Model, earlier: Origins) -> Origins:
        """Return the origins after the pass, whose dead nodes must not have been pruned yet."""
        needed = ancestors(model.graph.outputs, lambda node: True)
        live = [*all_nodes(node for node in model.graph if not needed.isdisjoint(node.outputs))]
        held, heirs = {node: list[str]() for node in live}, self._heirs(model.graph, live)
        for node in sorted(filter(heirs.get, self._names), key=lambda node: op(node) not in HEAVY):
            held[heirs[node]] += earlier.get(self._names[node], [self._names[node]])
        anchors = {label(node): name for node, name in self._names.items()}
        for node, own in held.items():
            name, anchor = parsed_name(node), anchors.get(_anchor(node))
            if name in earlier and node not in self._names and not own:  # From a compiled body.
                own += earlier[name]
            elif anchor and not own:
                own += map(_Near, earlier.get(anchor, [anchor])[:1])
            elif not own:  # A cast, say, goes by the node whose result it takes.
                own += map(_Near, next((held[m][:1] for m in _makers(node) if m in held), []))
        found = {
            parsed_name(node): [*dict.fromkeys(n for n in own if not isinstance(n, _Near))]
            or own[:1]
            for node, own in held.items()
        }
        return {name: own for name, own in found.items() if own != [name]}

    def _heirs(self, graph: ir.Graph, live: list[ir.Node]) -> dict[ir.Node, ir.Node]:
        """Return the live node that does each old one's work, by the first rule that finds one."""
        by_name = {parsed_name(node): node for node in live}
        heirs = {node: node for node in live if node in self._names}
        heirs = {n: by_name[name] for n, name in self._names.items() if name in by_name} | heirs
        new = set(live).difference(heirs.values())
        anchored = {
            _anchor(node): node for node in sorted(filter(new.__contains__, live), key=_rank)
        }
        alive, dead = set(live), self._dead(heirs)
        order = {node: place for place, node in enumerate(dead)}
        for node in dead:
            makers = (value.producer() for value in self._read_by(node))
            upstream = [maker for maker in makers if maker and maker in order and maker in heirs]
            heir = anchored.get(label(node))
            if op(node) in HEAVY and not (heir and _is_heavy(heir)):
                heir = self._next_product(node, heirs, new) or heir
            if (stand_in := self._stand_in(node, graph)) in alive and not heir:
                heir = stand_in
            while heir and _rank(heir) == 0 < _rank(node):
                if (maker := next(_makers(heir), None)) not in new:
                    break
                heir = maker
            if heir := heir or (heirs[max(upstream, key=order.__getitem__)] if upstream else None):
                heirs[node] = heir
        for node in reversed(dead):
            readers = (reader for value in node.outputs for reader, _ in self._uses.get(value, ()))
            if node not in heirs and (heir := next(filter(None, map(heirs.get, readers)), None)):
                heirs[node] = heir
        return heirs

    def _dead(self, kept: dict[ir.Node, ir.Node]) -> list[ir.Node]:
        """Return the nodes that are gone, less those that only work out constants and shapes."""
        idle = set[ir.Node]()
        for node in self._names:
            given = filter(None, self._inputs[node])
            is_fixed = all(x.const_value is not None or x.producer() in idle for x in given)
            if is_fixed or op(node) in ("Shape", "Size"):
                idle.add(node)
        return [node for node in self._names if node not in kept and node not in idle]

    def _read_by(self, node: ir.Node) -> list[ir.Value]:
        """Return its inputs but weights: those now, or before if the pass has cut it loose."""
        given = [*filter(None, node.inputs)] or filter(None, self._inputs[node])
        return [value for value in given if value.const_value is None]

    def _next_product(
        self, node: ir.Node, heirs: dict[ir.Node, ir.Node], new: set[ir.Node]
    ) -> ir.Node | None:
        """Return the first new product after what a dead one's first operand came from."""
        pending, seen = self._read_by(node)[:1], set[ir.Node]()
        while pending and (maker := pending[0].producer()) and maker in self._names:
            if maker in heirs and (heirs[maker] is maker or op(maker) in HEAVY):
                pending = [*heirs[maker].outputs] if heirs[maker] is not maker else pending
                break
            pending = self._read_by(maker)[:1]
        for value in pending:
            for reader in (each for each in value.consumers() if each in new and each not in seen):
                if _is_heavy(reader):
                    return reader
                seen.add(reader)
                pending += reader.outputs
        return None

    def _stand_in(self, node: ir.Node, graph: ir.Graph) -> ir.Node | None:
        """Return the maker of what its readers now take in the place of its results."""
        uses = (use for value in node.outputs for use in self._uses.get(value, ()))
        now = [reader.inputs[index] for reader, index in uses if index < len(reader.inputs)]
        places = (self._outputs[value] for value in node.outputs if value in self._outputs)
        now += [graph.outputs[place] for place in places if place < len(graph.outputs)]
        return next((x.producer() for x in now if x and x.producer() is not node), None)


def _makers(node: ir.Node) -> Iterator[ir.Node]:
    return filter(None, (value.producer() for value in node.inputs if value is not None))


def _anchor(node: ir.Node) -> str:
    """Return the name of the node at which an `Emitter` would have made one of this name."""
    return label(node).rpartition("/")[0]


def _rank(node: ir.Node) -> int:
    """Return 0 if it only moves data, 2 if it is a product or a kernel of ours, or else 1."""
    if op(node) in _MOVING or node.op_type == "TrtbuildView":
        return 0
    return 2 if op(node) in HEAVY or is_ours(node) else 1


def _is_heavy(node: ir.Node) -> bool:
    return _rank(node) == 2
