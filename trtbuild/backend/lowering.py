"""Build a compiled graph as a plan or a bundle, or say which nodes stand in the way."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import onnx_ir as ir

from trtbuild.backend import native
from trtbuild.backend.builder import Builder, BuilderError
from trtbuild.backend.bundler import Bundler
from trtbuild.backend.reduction import Reducer
from trtbuild.backend.refusals import refuse, refused
from trtbuild.backend.segments import Built
from trtbuild.compiler.analysis import support
from trtbuild.compiler.analysis.shapes import shapes_of
from trtbuild.compiler.partition.cut_ranges import CutRanges
from trtbuild.compiler.partition.learnt import Evidence
from trtbuild.compiler.partition.placement import Partition
from trtbuild.compiler.passes.faults.table import faulty_nodes
from trtbuild.compiler.passes.legalise.types.ends import bind_carriers
from trtbuild.compiler.unit import Unit
from trtbuild.errors import MachineError
from trtbuild.model.edit import Editor
from trtbuild.model.operators import is_ours
from trtbuild.model.structure import all_nodes, collected_as, describe
from trtbuild.progress import Progress
from trtbuild.shapes.ranges import Ranges

log = logging.getLogger(__name__)


def lower(
    unit: Unit,
    graph: ir.Model,
    profiles: Sequence[Ranges],
    evidence: Evidence,
    builder: Builder,
    progress: Progress,
    hint: str,
) -> Built:
    """Build `graph`, a copy of the unit's model. `hint` says what to do if no plan can hold it."""
    if unit.is_bundle:
        _give_outputs_makers(graph)
        made = {name for n in all_nodes(graph.graph) for v in n.outputs for name in collected_as(v)}
        if lost := sorted(set(unit.on_host) - made):
            log.warning(
                "--on-host does nothing for %s, which a rewrite has folded away or fused",
                ", ".join(lost),
            )
        return Bundler(builder, evidence, progress, unit.on_host).build(graph, profiles)
    known = faulty_nodes(graph, builder.backend)
    bind_carriers(graph.graph)
    _load_ours(graph, unit, evidence, builder, progress, hint)
    refuse(graph, refused(graph, unit.profile, builder, [], known), builder, hint)
    if float64 := support.float64_nodes(graph.graph):
        log.warning(
            "TensorRT has no float64, so %d nodes compute in float32, such as %s; "
            "a bundle runs them on the host",
            len(float64),
            describe(float64[0]),
        )
    built = Built()
    try:
        plan, built.dtypes = builder.build(graph, profiles)
    except BuilderError as error:
        sizes = shapes_of(graph)
        ranges = [CutRanges(graph, sizes, profile, evidence.collected) for profile in profiles]
        partition = Partition(graph, sizes, {}, may_be_whole=False)
        nodes = [node for stage in partition.stages for node in stage.nodes]
        if culprit := Reducer(builder, graph, sizes, partition, ranges).reduce(nodes, error):
            raise MachineError(error.message, *error.details, *culprit.report, hint=hint) from error
        raise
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


def _load_ours(
    model: ir.Model, unit: Unit, evidence: Evidence, builder: Builder, progress: Progress, hint: str
) -> None:
    options, builder.descriptions = unit.options, {}
    if not (ours := [describe(node) for node in all_nodes(model.graph) if is_ours(node)]):
        return
    if options.families() == frozenset():
        raise MachineError("--plugins none cannot build trtbuild's operators", *ours, hint=hint)
    if not builder.backend.has_plugins:
        raise MachineError(f"{builder.backend} cannot put plugins in a plan", *ours, hint=hint)
    if options.native_library():
        wanted = native.architectures(builder.backend, options)
        builder.descriptions = native.descriptions(
            model, unit.profile, evidence.collected, wanted, progress
        )
    else:
        builder.load_plugins(ours=True)
