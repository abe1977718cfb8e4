"""Plain-text summaries of ranges and engines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from trtbuild.artifact.evidence import checks
from trtbuild.artifact.manifest import PLACES
from trtbuild.artifact.quantisation import HEADINGS, Quantisation
from trtbuild.artifact.segments import ControlSegment, HostSegment, KernelSegment, Segment
from trtbuild.errors import printable
from trtbuild.shapes.distributions import alike, binned, distributions
from trtbuild.shapes.ranges import CORNERS, Range, format_shape

if TYPE_CHECKING:
    from trtbuild.artifact.manifest import Coverage, Manifest
    from trtbuild.shapes.statistics import Collection

_REASONS = 6
_LISTED = 8
_BARS = 32


def table(rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Return aligned columns. Cells are never wrapped, cut, or read as markup or codes."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        for row in cells
    )
    return "\n".join(indent + line.rstrip() for line in lines)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def range_table(ranges: Mapping[str, Range], heading: str = "input") -> str:
    rows: list[Sequence[object]] = [(heading, *CORNERS)]
    for name, bounds in ranges.items():
        rows.append((name, *(format_shape(bounds.at(corner)) for corner in CORNERS)))
        if values := bounds.values:
            rows.append(("  its values", *(list(values.at(corner)) for corner in CORNERS)))
    return table(rows, "  ")


def sparklines(spread: Mapping[str, Mapping[int, int]]) -> list[str]:
    rows = []
    for labels, sizes in alike(spread):
        counts = [n for _, _, n in binned(sizes, _BARS)]
        bars = "".join(" ▁▂▃▄▅▆▇█"[-(-8 * n // max(counts))] for n in counts)
        rows.append((min(sizes), bars, max(sizes), ", ".join(labels)))
    return ["Sizes collected", table(rows, "  ")] if rows else []


def collection_summary(collection: Collection, *, everything: bool = False) -> str:
    ranges, statistics = collection.ranges, collection.statistics
    if statistics is None or not statistics.histogram:
        return f"{count(len(ranges), 'tensor')}; no statistics\n{range_table(ranges, 'tensor')}"
    inputs = {name: ranges[name] for name in statistics.histogram[0].shapes if name in ranges}
    lines = [
        f"{count(len(ranges), 'tensor')}, from {count(statistics.samples, 'sample')} "
        f"of {count(len(statistics.histogram), 'distinct shape')}; "
        f"magnitudes from {statistics.measured_samples:,} of them"
        + "; calibrated"
        * bool(collection.calibration),
        range_table(ranges, "tensor") if everything else range_table(inputs),
        *sparklines(distributions(statistics.counts())),
    ]
    return "\n".join(lines)


def manifest_summary(manifest: Manifest, *, everything: bool = False) -> str:
    lines = [", ".join(manifest.headline)]
    tensors = [("input", spec) for spec in manifest.inputs]
    lines.append(table(tensors + [("output", spec) for spec in manifest.outputs], "  "))
    for number, profile in enumerate(manifest.profiles):
        lines += [f"Profile {number}", range_table(profile)]
    lines += sparklines(manifest.spread)
    if used := [f"{number} {family}" for family, number in manifest.fusions.items() if number]:
        lines.append(f"Operators of trtbuild: {', '.join(used)}")
    if manifest.has_plugins:
        lines.append(
            "  To load the plan without trtbuild.load, first call trtbuild.plugins.register()."
        )
    elif manifest.native_library and manifest.options.get("embed_plugins"):
        lines.append(f"  The plan holds {manifest.native_library}, so allow host code to load it.")
    elif manifest.native_library:
        lines.append(f"  Load {manifest.native_library} before the plan.")
    for family, coverage in (manifest.coverage or {}).items():
        lines += _coverage(family, coverage, everything)
    for family, tuning in (manifest.tuning or {}).items():
        lines.append(
            f"Timed on {tuning.gpu}: {tuning.ours:,.0f} µs with our {family}, "
            f"{tuning.tensorrt:,.0f} µs with TensorRT's"
        )
    if manifest.avoided:
        rows = [(count(number, "node"), fault) for fault, number in manifest.avoided.items()]
        lines += ["Rewritten around TensorRT's faults", table(rows, "  ")]
    if manifest.legalised:
        kinds = ", ".join(f"{number} {kind}" for kind, number in manifest.legalised.items())
        lines.append(printable(f"Rewritten into what TensorRT has: {kinds}"))
    lines += [printable(f"  {note}") for note in manifest.inexact or ()]
    lines += _quantisation(manifest.quantisation) if manifest.quantisation else []
    lines += map(printable, checks(manifest))
    if manifest.backend.is_rtx and manifest.options.get("tf32") is False:
        lines.append("To run it without trtbuild.load, set NVIDIA_TF32_OVERRIDE=0.")
    if manifest.counts:
        rows = [
            (name, f"its first {total} rows are real") for name, total in manifest.counts.items()
        ]
        lines += ["Padded outputs, which trtbuild.load trims", table(rows, "  ")]
    if manifest.segments[0].inputs is not None:
        lines += _segments(manifest, everything)
    if cost := manifest.host_cost:
        lines.append(
            f"On the host, at opt: {cost.share:.1%} of the multiply-adds, "
            f"{cost.copied:,} bytes copied and {count(cost.waits, 'wait')} for the GPU a call"
        )
    if manifest.learnt:
        lines += ["Sizes that the data decides", range_table(manifest.learnt, "tensor")]
    if manifest.kept_in_fp32:
        rows = []
        for reason, nodes in manifest.kept_in_fp32.items():
            rows.append((count(len(nodes), "node"), reason))
            rows += [("", f"  {node}") for node in nodes if everything]
        lines += ["Kept in FP32", table(rows, "  ")]
    if manifest.fp32_share is not None:
        lines.append(f"Multiply-adds in FP32: {manifest.fp32_share:.1%}")
        if manifest.fp32_cause and manifest.fp32_share >= 0.0005:
            lines.append(printable(f"  first cause: {manifest.fp32_cause}"))
    return "\n".join(lines)


def _quantisation(done: Quantisation) -> list[str]:
    rows = [HEADINGS, *(layer.cells for layer in done.layers)]
    return [table(rows), *done.headline()]


def _coverage(family: str, coverage: Coverage, everything: bool) -> list[str]:
    heading = f"{PLACES.get(family, family)}: {coverage.fused} of {coverage.found} fused"
    if coverage.layout_changes is not None:
        heading += f", with {count(coverage.layout_changes, 'layout change')}"
    if verdicts := coverage.by_tensorrt:
        heading += f"; TensorRT fused {sum(verdicts.values())} of the other {len(verdicts)}"
    rows = []
    for reason, nodes in coverage.by_reason().items():
        is_listed = everything or len(nodes) == 1
        rows += [(name, reason) for name in (nodes if is_listed else [count(len(nodes), "node")])]
    return [heading, *table(rows, "  ").splitlines()]


def _segments(manifest: Manifest, everything: bool) -> list[str]:
    kinds = Counter(segment.kind for segment in manifest.segments)
    rows: list[Sequence[object]] = []
    runs = {} if everything else dict(_long_runs(manifest.segments))
    hidden = {first + step for first, run in runs.items() for step in range(len(run))}
    for number, segment in enumerate(manifest.segments):
        if run := runs.get(number):
            names = Counter(each.operator.removeprefix("Trtbuild") for each in run)
            listed = ", ".join(f"{times} {name}" for name, times in names.most_common())
            rows.append((f"{number}-{number + len(run) - 1}", "kernel", listed))
        if number in hidden:
            continue
        waits = "; the host waits for its sizes" if segment.waits else ""
        reasons = (
            [*map(": ".join, segment.reasons.items())] if isinstance(segment, HostSegment) else []
        )
        if len(reasons) > _REASONS and not everything:
            reasons[_REASONS:] = [f"and {len(reasons) - _REASONS} more; `inspect --all` lists them"]
        what = segment.operator if isinstance(segment, KernelSegment) else mebibytes(segment.size)
        if isinstance(segment, ControlSegment):
            lengths = " or the ".join(f"{body.length}" for body in segment.bodies)
            what = f"{'repeats' if segment.kind == 'loop' else 'runs'} the next {lengths}"
            what += " after those" * (segment.kind == "branch")
        first, *rest = reasons or [what + waits]
        rows += [(number, segment.kind, first), *(("", "", reason) for reason in rest)]
    heading = ", ".join(f"{number} {kind}" for kind, number in kinds.items())
    return [f"Segments: {heading}", table(rows, "  "), *_stored(manifest)]


def _long_runs(segments: Sequence[Segment]) -> Iterator[tuple[int, list[KernelSegment]]]:
    """Yield the runs of kernels that are too long to list, each with its first one's number."""
    run: list[KernelSegment] = []
    for number, segment in enumerate([*segments, None]):
        if isinstance(segment, KernelSegment) and not segment.waits:
            run.append(segment)
            continue
        if len(run) > _LISTED:
            yield number - len(run), run
        run = []


def _stored(manifest: Manifest) -> list[str]:
    names = [entry.name for entry in manifest.compiled or ()]
    cubins = Counter(found[1] for name in names if (found := re.search(r"-(sm\d+)\.cubin", name)))
    parts = [f"{count(number, 'cubin')} for {target}" for target, number in cubins.items()]
    others = {"tile": len(manifest.tiles or ()), "runtime cache": len(names) - cubins.total()}
    parts += [count(number, what) for what, number in others.items() if number]
    return [f"Stored for start-up: {', '.join(parts)}"] if parts else []
