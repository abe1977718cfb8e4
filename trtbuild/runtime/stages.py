"""An engine's segments, loaded and grouped into stages that never wait for the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from trtbuild.artifact.manifest import Manifest
from trtbuild.artifact.segments import HostSegment, KernelSegment, PlanSegment
from trtbuild.runtime.captured import GraphStage
from trtbuild.runtime.memory import Memory
from trtbuild.runtime.plan import Plan
from trtbuild.runtime.steps import Call, Step


class Stage(Protocol):
    @property
    def graphs(self) -> int: ...

    def run(self, call: Call) -> None: ...

    def close(self) -> None: ...


def read_on_the_device(manifest: Manifest) -> set[str]:
    everything = [spec.name for spec in manifest.inputs]
    on_gpu = (segment for segment in manifest.segments if segment.kind != "host")
    return {name for s in on_gpu for name in (everything if s.inputs is None else s.inputs)}


def load_stages(
    manifest: Manifest,
    files: Sequence[bytes],
    load_plan: Callable[[PlanSegment, bytes], Plan],
    memory: Memory,
    graphs: int,
) -> list[Stage]:
    stages: list[Stage] = []
    steps: list[Step] = []

    def end_stage() -> None:
        if steps:
            stages.append(GraphStage(steps.copy(), memory, graphs))
            steps.clear()

    for segment, data in zip(manifest.segments, files, strict=True):
        if isinstance(segment, HostSegment):
            from trtbuild.runtime.host import HostStage  # ONNX Runtime is slow to import.

            end_stage()
            stages.append(HostStage(segment, data, memory, read_on_the_device(manifest)))
        elif isinstance(segment, KernelSegment):
            from trtbuild.runtime.kernel import KernelStep

            steps.append(KernelStep(segment, data))
        elif isinstance(segment, PlanSegment):
            steps.append(load_plan(segment, data))
        if steps and steps[-1].waits:
            end_stage()
    end_stage()
    return stages
