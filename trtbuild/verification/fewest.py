"""Search for few nodes whose staying in FP32 mends a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from trtbuild.compiler.precision.structure import is_float
from trtbuild.model.structure import HEAVY, label, op

Groups = list[list[str]]


def _thinned(groups: Groups, passes: Callable[[list[str]], bool]) -> Iterator[Groups]:
    """Leave out runs of groups, halving their length, and yield each choice that still passes."""
    size = len(groups)
    while size > 1:
        size, start = (size + 1) // 2, 0
        while start < len(groups):
            rest = groups[:start] + groups[start + size :]
            if rest and passes([name for group in rest for name in group]):
                yield (groups := rest)
            else:
                start += size


def ever_fewer(
    nodes: Sequence[ir.Node], passes: Callable[[list[str]], bool]
) -> Iterator[list[str]]:
    """Yield smaller and smaller sets that pass, from all of them to one from which none can go.

    A fault is mostly one kind of node's, in every layer, so whole kinds go first: the costly ones.
    """
    nodes = [node for node in nodes if any(map(is_float, (*node.inputs, *node.outputs)))]
    if not passes(kept := [*map(label, nodes)]):
        return
    yield kept
    light = [node for node in nodes if op(node) not in HEAVY and not node.domain]
    if 0 < len(light) < len(nodes) and passes([*map(label, light)]):
        nodes = light
        yield (kept := [*map(label, light)])
    kinds: dict[str, list[str]] = {}
    for node in sorted(nodes, key=lambda node: op(node) not in HEAVY):
        kinds.setdefault(op(node), []).append(label(node))
    for groups in _thinned(list(kinds.values()), passes):
        chosen = {name for group in groups for name in group}
        yield (kept := [name for name in kept if name in chosen])
    for groups in _thinned([[name] for name in kept], passes):
        yield [name for (name,) in groups]
