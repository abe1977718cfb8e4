"""An engine's segments, loaded and grouped into stages that never wait for the host."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from trtbuild.artifact.segments import (
    ControlSegment,
    HostSegment,
    KernelSegment,
    PlanSegment,
    Segment,
    nested,
)
from trtbuild.runtime.captured import GraphStage
from trtbuild.runtime.control import ControlStage
from trtbuild.runtime.plan import Plan
from trtbuild.runtime.shared import Shared
from trtbuild.runtime.steps import Stage, Step
from trtbuild.runtime.tensors import Tensors


def load_stages(
    segments: Sequence[Segment],
    files: Iterator[bytes],
    load_plan: Callable[[PlanSegment, bytes], Plan],
    tensors: Tensors,
    graphs: int,
    shared: Shared | None = None,
) -> list[Stage]:
    shared = shared or Shared(segments)
    stages: list[Stage] = []
    steps: dict[Step, Segment] = {}

    def end_stage() -> None:
        if steps:
            stages.append(GraphStage(steps.copy(), tensors, graphs))
            steps.clear()

    def add(step: Step) -> None:
        if any(name in before.outputs for before in steps for name in step.host_inputs):
            end_stage()
        steps[step] = segment
        if step.waits:
            end_stage()

    for segment, inner in nested(segments):
        data = next(files)
        if isinstance(segment, HostSegment):
            from trtbuild.runtime.host import HostStage  # ONNX Runtime is slow to import.

            end_stage()
            stages.append(HostStage(segment, data, tensors))
        elif isinstance(segment, ControlSegment):
            end_stage()
            bodies = [load_stages(own, files, load_plan, tensors, graphs, shared) for own in inner]
            stages.append(ControlStage(segment, data, [*itertools.chain(*inner)], bodies, tensors))
        elif isinstance(segment, KernelSegment) and _is_view(segment):
            from trtbuild.runtime.view import ViewStep

            add(ViewStep(segment))
        elif isinstance(segment, KernelSegment):
            from trtbuild.runtime.kernel import KernelStep

            add(KernelStep(segment, data, shared))
        elif isinstance(segment, PlanSegment):
            add(load_plan(segment, data))
    end_stage()
    return stages


def _is_view(segment: KernelSegment) -> bool:
    """Return whether it is a view of a tensor, as opposed to one of a constant that it holds."""
    given = segment.inputs or ()
    return segment.operator == "TrtbuildView" and segment.operands[0].name in given
