"""One self-contained HTML page about an engine or a range file."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from trtbuild import serial
from trtbuild.api.inputs import files_read
from trtbuild.artifact.evidence import checks
from trtbuild.artifact.manifest import PLACES, Manifest
from trtbuild.artifact.quantisation import HEADINGS
from trtbuild.artifact.segments import ControlSegment, HostSegment, KernelSegment
from trtbuild.errors import printable
from trtbuild.files import write_bytes
from trtbuild.ownership import REPORT, check_outputs
from trtbuild.precisions import PRECISIONS
from trtbuild.project.histogram import histogram
from trtbuild.shapes.distributions import by_axis, distributions
from trtbuild.shapes.ranges import CORNERS, Point, Ranges, format_shape
from trtbuild.shapes.statistics import Collection

if TYPE_CHECKING:
    from trtbuild.runtime.bench import Timing

Section = tuple[str, str]


def write_page(
    path: Path,
    source: Path,
    record: object,
    verification: Path | None = None,
    benchmark: Path | None = None,
) -> None:
    check_outputs([(path, REPORT)], files_read(source, verification, benchmark))
    if isinstance(record, Manifest):
        lead, sections = " · ".join(record.headline), list(_engine(record))
    elif isinstance(record, Collection):
        counts = record.statistics.counts() if record.statistics else {}
        inputs = {name: record.ranges[name] for name in record.inputs if name in record.ranges}
        lead = f"{len(record.ranges):,} tensors · {sum(counts.values()):,} samples"
        sections = [("Shapes", _shapes(distributions(counts), [inputs]))] if inputs else []
        sections.append(
            ("Every tensor", _folded("Their ranges", _ranges([record.ranges]), not inputs))
        )
    elif isinstance(record, dict):
        lead, rows = (
            "An ONNX model",
            [(side, s) for side in ("inputs", "outputs") for s in record[side]],
        )
        sections = [("Inputs and outputs", _table((), rows))]
        sections.append(("Operators", _table(("Operator", "Nodes"), record["operators"].items())))
    sections += [_verification(verification)] if verification else []
    sections += _benchmark(benchmark) if benchmark else []
    style = resources.files(__package__).joinpath("page.css").read_text()
    body = "\n".join(
        f"<section><h2>{title}</h2>\n{content}</section>" for title, content in sections
    )
    text = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(source.name)}</title>\n<style>\n{style}</style>\n"
        f"<h1>{_text(source.name)}</h1>\n<p>{_text(lead)}</p>\n{body}\n</html>\n"
    )
    write_bytes(path, text.encode())


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _table(head: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["".join(f"<th>{name}</th>" for name in head)] if head else []
    lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    return "<table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _folded(summary: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{_text(summary)}</summary>{content}</details>"


def _by_reason(groups: Mapping[str, Sequence[str]]) -> str:
    return "".join(
        _folded(f"{len(nodes):,}: {reason}", _table((), ([node] for node in nodes)))
        for reason, nodes in groups.items()
    )


def _ranges(profiles: Sequence[Ranges]) -> str:
    rows = [
        (number, name, *(format_shape((r.values or r).at(corner)) for corner in CORNERS))
        for number, profile in enumerate(profiles)
        for name, r in profile.items()
    ]
    return _table(("Profile", "Tensor", *CORNERS), rows)


def _shapes(spread: Mapping[str, Mapping[int, int]], profiles: Sequence[Ranges]) -> str:
    axes = [*map(by_axis, profiles)]
    figures: dict[str, list[str]] = {}
    for label in axes[0]:
        triples = [own[label] for own in axes]
        if label in spread or len({size for triple in triples for size in triple}) > 1:
            figures.setdefault(histogram(spread.get(label, {}), triples), []).append(label)
    drawn = "".join(
        f"<figure><figcaption>{_text(', '.join(labels))}</figcaption>{svg}</figure>"
        for svg, labels in figures.items()
    )
    key = "<p>Bars count samples. Each line is a profile, from min to max, with a dot at opt.</p>"
    return (f'<div class="figures">{drawn}</div>{key}' if drawn else "") + _folded(
        "Profiles", _ranges(profiles), not drawn
    )


def _engine(manifest: Manifest) -> Iterator[Section]:
    yield "Shapes", _shapes(manifest.spread, manifest.profiles)
    boxes, on_host = [], []
    for number, segment in enumerate(manifest.segments):
        name = "TensorRT"
        if isinstance(segment, KernelSegment):
            name = segment.operator
        elif isinstance(segment, HostSegment):
            name = "Host"
            on_host += [(number, *reason) for reason in segment.reasons.items()]
        elif isinstance(segment, ControlSegment):
            name = f"{segment.kind.title()} of {' or '.join(str(b.length) for b in segment.bodies)}"
        tip = f"{number}: {segment.size:,} bytes{'; the host waits' * bool(segment.waits)}"
        boxes.append(
            f'<li class="{segment.kind}" title="{tip}">{_text(name.removeprefix("Trtbuild"))}</li>'
        )
    reasons = _table(("Segment", "On the host", "Why"), on_host) if on_host else ""
    yield "Segments", f'<ol class="segments">{"".join(boxes)}</ol>{reasons}'

    used = ", ".join(f"{count} {family}" for family, count in manifest.fusions.items() if count)
    fused = [f"<p>Operators of trtbuild: {_text(used or 'none')}.</p>"]
    for family, coverage in (manifest.coverage or {}).items():
        changes = (
            ""
            if coverage.layout_changes is None
            else f", with {coverage.layout_changes} layout changes"
        )
        title = _text(PLACES.get(family, family))
        fused.append(
            f"<p>{title}: {coverage.fused} of {coverage.found} fused{changes}.</p>"
            + _by_reason(coverage.by_reason())
        )
    if manifest.tuning:
        rows = [(family, t.ours, t.tensorrt, t.gpu) for family, t in manifest.tuning.items()]
        fused.append(_table(("Timed", "With ours, µs", "With TensorRT's, µs", "GPU"), rows))
    yield "Fusions", "".join(fused)
    if PRECISIONS[manifest.precision].is_reduced:
        kept, share = _by_reason(manifest.kept_in_fp32) or "<p>None.</p>", manifest.fp32_share
        lead = "" if share is None else f"<p>They do {share:.1%} of the multiply-adds.</p>"
        yield "Nodes kept in FP32", lead + kept
    if quantised := manifest.quantisation:
        lead = "".join(f"<p>{_text(line)}.</p>" for line in quantised.headline())
        yield "Quantisation", lead + _table(HEADINGS, (layer.cells for layer in quantised.layers))
    if manifest.avoided:
        yield (
            "Rewritten around TensorRT's faults",
            _table(("Fault", "Nodes"), manifest.avoided.items()),
        )
    yield "Checks", "".join(f"<p>{_text(line)}.</p>" for line in checks(manifest))
    ends = [("input", spec) for spec in manifest.inputs] + [("output", s) for s in manifest.outputs]
    yield "Inputs and outputs", _table((), ends)
    if done := manifest.verified:
        row = (
            done.gpu,
            done.cases,
            f"{done.worst_error:.2e}",
            done.tolerance,
            "; ".join(done.remedies) or "none",
        )
        yield (
            "Verified when built",
            _table(("GPU", "Cases", "Worst error", "Tolerance", "Remedies"), [row]),
        )


def _verification(path: Path) -> Section:
    from trtbuild.api.verify import Verification
    from trtbuild.verification.agreement import tabulated

    result = serial.read(Verification, path, hint="write it with `trtbuild verify --json`")
    rows = [
        (case.source, name, f"{found.error:.2e}", found.fault or "matches")
        for case in result.cases
        for name, found in case.outputs.items()
    ]
    passed = sum(case.passed for case in result.cases)
    verdict = f"{passed} of {len(result.cases)} cases within {result.tolerance:g}."
    if result.mismatch:
        verdict += f" The first tensor to depart is {result.mismatch.tensor}."
    cases = _folded("Cases", _table(("Case", "Output", "Error", "Result"), rows), not result)
    if agreed := tabulated(result.agreement or {}):
        cases = _table([*map(str.capitalize, agreed[0])], agreed[1:]) + cases
    return "Verification", f'<p class="{"good" if result else "bad"}">{_text(verdict)}</p>{cases}'


def _benchmark(path: Path) -> Iterator[Section]:
    from trtbuild.api.bench import read_benchmark

    result = read_benchmark(path)
    rows = [
        (Point(t.shapes), t.device.p50, t.device.p99, t.host.p50, t.first_call_ms)
        for t in result.timings
    ]
    head = "Shapes", "p50, µs", "p99, µs", "With copies, µs", "First call, ms"
    rates = [
        (Point(t.shapes), each.streams, f"{each.device:,.0f}", f"{each.with_copies:,.0f}")
        for t in result.timings
        for each in t.throughput or ()
    ]
    streams = _table(("Shapes", "Streams", "Calls a second", "With copies"), rates) if rates else ""
    yield "Benchmark", f"<p>On {_text(result.gpu)}.</p>{_table(head, rows)}{streams}"
    profiled = [t for t in result.timings if t.profile]
    if parts := [_folded(str(Point(t.shapes)), _profile(t), t is profiled[0]) for t in profiled]:
        yield "Profile", "".join(parts)


def _profile(timing: Timing) -> str:
    from trtbuild.project import profiles

    assert timing.profile is not None
    longest = max((row.microseconds for row in timing.profile.rows), default=0) or 1
    lines = [
        "".join(
            f"<th>{name[0].upper() if name.isascii() else name[0]}{name[1:]}</th>"
            for name in profiles.HEADINGS
        )
    ]
    for row in timing.profile.rows:
        time, share, *rest = map(_text, profiles.cells(timing.profile, row))
        nodes = _text(", ".join(row.nodes))
        if row.nodes[3:]:
            nodes = _folded(f"{row.nodes[0]} and {len(row.nodes) - 1:,} more", nodes)
        bar = f'<meter value="{row.microseconds / longest:.3f}"></meter> {share}'
        lines.append("".join(f"<td>{cell}</td>" for cell in (time, bar, *rest, nodes)))
    lead = "".join(f"<p>{_text(line)}.</p>" for line in profiles.totals(timing))
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'{lead}<table class="profile">{body}</table>'
