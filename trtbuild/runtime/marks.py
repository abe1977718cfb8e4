"""Where each segment's work begins and ends, for Nsight and for our own profiles."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from trtbuild.artifact.segments import KernelSegment, Segment

Mark = AbstractContextManager[object]

WATCHER = ContextVar[Callable[[Segment], Mark] | None]("watcher", default=None)
"""While one is set, segments run one by one inside what it returns, and not as a graph."""
_HAS_TOOL = "NVTX_INJECTION64_PATH" in os.environ  # As Nsight's tools set it.
_NOTHING = nullcontext()


def title(segment: Segment) -> str:
    made = segment.outputs[0].name if segment.outputs else ""
    if isinstance(segment, KernelSegment):
        return f"{segment.operator.removeprefix('Trtbuild')} {segment.node or made}"
    return f"{'TensorRT' if segment.kind == 'tensorrt' else 'Host'} {made}".rstrip()


def nvtx_range(name: str) -> Mark:
    if not _HAS_TOOL:
        return _NOTHING
    import nvtx

    mark: Mark = nvtx.annotate(name, domain="trtbuild")
    return mark


def around(segment: Segment) -> Mark:
    if watcher := WATCHER.get():
        return watcher(segment)
    return nvtx_range(title(segment)) if _HAS_TOOL else _NOTHING
