"""Build a compiled graph as a plan or a bundle, or say which nodes stand in the way."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.backend.builder import Builder
from trtbuild.backend.segments import Built, Faults, build_bundle, explained
from trtbuild.compiler.analysis import support
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.passes.faults.table import faulty_nodes
from trtbuild.compiler.unit import Unit
from trtbuild.errors import MachineError
from trtbuild.model.edit import Editor
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import all_nodes, describe, op, parsed_name
from trtbuild.options.build import BuildOptions
from trtbuild.progress import Progress
from trtbuild.shapes.ranges import Ranges

log = logging.getLogger(__name__)


_LISTED = 30


def lower(
    unit: Unit,
    graph: ir.Model,
    profiles: Sequence[Ranges],
    collected: Ranges,
    builder: Builder,
    progress: Progress,
    hint: str,
) -> Built:
    """Build `graph`, a copy of the unit's model. `hint` says what to do if no plan can hold it."""
    float64 = support.float64_nodes(graph.graph)
    known = faulty_nodes(graph, builder.backend)
    if unit.is_bundle:
        _give_outputs_makers(graph)
        known |= dict.fromkeys(float64, "TensorRT has no float64")
        faults = _faults(graph, unit.profile, builder, [*filter(is_ours, graph.graph)], known)
        _refuse(graph, {k: v for k, v in faults.items() if k is None}, builder, "export it again")
        while True:  # A node that parses, but that the builder then blames, goes to the host too.
            try:
                return build_bundle(graph, profiles, collected, faults, builder, progress)
            except MachineError as error:
                blamed = re.search(r"(\S+?)(?:_\d+)? has no runners", str(error))
                names = {parsed_name(n): n for n in graph.graph if n not in faults}
                if not (
                    node := blamed and (names.get(blamed[0].split()[0]) or names.get(blamed[1]))
                ):
                    raise
                faults = {**faults, node: "this TensorRT parses it, but has no kernel for it"}
    _load_ours(graph, unit.options, builder, hint)
    _refuse(graph, _faults(graph, unit.profile, builder, [], known), builder, hint)
    if float64:
        log.warning(
            "TensorRT has no float64, so %d nodes compute in float32, such as %s; "
            "a bundle runs them on the host",
            len(float64),
            describe(float64[0]),
        )
    built = Built()
    plan, built.dtypes = builder.build(graph, profiles)
    built.add(plan, "tensorrt")
    return built


def _give_outputs_makers(model: ir.Model) -> None:
    """Give each constant output an Identity, as some segment must make it."""
    editor = Editor(model.graph)
    for index, value in enumerate(model.graph.outputs):
        if value.is_initializer():
            node = editor.node("Identity", [value], "output")
            node.outputs[0].type, name = value.type, value.name
            value.name, node.outputs[0].name = editor.name(f"{name}/constant"), name
            model.graph.append(node)
            model.graph.outputs[index] = node.outputs[0]


def _load_ours(model: ir.Model, options: BuildOptions, builder: Builder, hint: str) -> None:
    if not (ours := [describe(node) for node in model.graph if is_ours(node)]):
        return
    if options.families() == frozenset():
        raise MachineError("--plugins none cannot build trtbuild's operators", *ours, hint=hint)
    if not builder.backend.has_plugins:
        raise MachineError(f"{builder.backend} cannot put plugins in a plan", *ours, hint=hint)
    builder.load_plugins(ours=True)


def _faults(
    model: ir.Model,
    profile: Ranges,
    builder: Builder,
    ours: list[ir.Node],
    known: dict[ir.Node, str],
) -> Faults:
    skip, counts = [*ours, *known], dict[ir.Node, int]()
    if skip or {"TopK", "NonZero", "If"}.intersection(map(op, all_nodes(model.graph))):
        sizes = shapes_of(model)
        sizes.declare_ranks()
        bounds = sizes.bounds(profile)
        for x in filter(
            None, (sizes.operands(n) for n in all_nodes(model.graph) if op(n) == "TopK")
        ):
            if k := x.numbers(1, "k"):
                counts[x.node] = min(bounds(k[0])[1], bounds(x.dims[0][x.axis(-1)])[1])
    faults = support.unsupported_nodes(model, builder, skip, counts)
    faults.update(known.items())
    return faults


def _refuse(model: ir.Model, faults: Faults, builder: Builder, hint: str) -> None:
    if faults:
        order = [node for node in (None, *model.graph) if node in faults]
        lines = [f"{describe(n) if n else 'the graph'}: {explained(n, faults[n])}" for n in order]
        if len(lines) > _LISTED:
            rest = sorted({op(node) for node in order[_LISTED:]})
            lines[_LISTED:] = [f"and {len(lines) - _LISTED} more: {', '.join(rest)}"]
        raise MachineError(
            f"{builder.backend} cannot build {len(faults)} of the model's nodes", *lines, hint=hint
        )
