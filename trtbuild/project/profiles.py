"""A profile as the cells of a table, for the terminal and the page."""

from __future__ import annotations

import re
from collections import Counter

from trtbuild.runtime.bench import Timing
from trtbuild.runtime.profiling import Profile, Row

HEADINGS = "µs", "share", "precision", "kernel", "ONNX nodes"
_ALLOWED, _RESOLUTION = 0.1, 3
"""A share of the measured time, and the microseconds by which events and the trace may differ."""
_NOISE = re.compile(r"_0x[0-9a-f]{8,}.*|^cudnn_generated_(fort_native_)?|^__myl_")


def cells(profile: Profile, row: Row) -> tuple[str, str, str, str]:
    """Return all but the nodes."""
    name = _NOISE.sub("", row.name) + f" ({row.launches:,} times)" * (
        row.launches > 1 and row.kind != "gaps"
    )
    share = row.microseconds / (profile.total or 1)
    return f"{row.microseconds:,.1f}", f"{share:.1%}", row.precision or "-", name


def totals(timing: Timing) -> list[str]:
    assert timing.profile is not None
    profile, kinds = timing.profile, Counter[str]()
    names = {"kernel": "kernels", "memset": "kernels", "copy": "copies", "host": "on the host"}
    for row in profile.rows:
        kinds[names.get(row.kind, row.kind)] += row.microseconds  # type: ignore[assignment]
    parts = ", ".join(f"{spent:,.1f} {name}" for name, spent in kinds.most_common())
    lines = [
        f"The rows add up to {profile.total:,.1f} µs: {parts}",
        f"Measured with no tracing, the same work takes {profile.measured:,.1f} µs on the GPU; "
        f"from NumPy to NumPy a call takes {timing.host.p50:,.1f}",
    ]
    if abs(profile.total - profile.measured) > _ALLOWED * profile.measured + _RESOLUTION:
        lines.append(
            "These differ, so do not trust the gaps: another process may be using the GPU, "
            "or the engine makes the host wait, which tracing slows"
        )
    return lines
