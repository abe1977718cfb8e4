"""Results in the words and the JSON of trtexec, which people's scripts read."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from trtbuild import serial
from trtbuild.runtime.layers import LayerInfo
from trtbuild.runtime.profiling import Profile
from trtbuild.runtime.session import Session
from trtbuild.runtime.streams import Load, Run
from trtbuild.shapes.feeds import Feed, is_float
from trtbuild.shapes.ranges import format_shape

_FIGURES = "timeMs", "averageMs", "medianMs", "percentage"
_AVERAGES_SHOWN = 200
"""At each end of a long trace."""


def _listed(entries: Sequence[object]) -> str:
    return "[\n" + ",\n".join(json.dumps(serial.plain(entry)) for entry in entries) + "\n]\n"


def percentile(ordered: Sequence[float], share: float) -> float:
    """Return the largest once the slowest are left out, whose number is rounded down."""
    return ordered[max(len(ordered) - 1 - int(len(ordered) * (100 - share) / 100), 0)]


def timing_lines(run: Run, load: Load, averaged: int, shares: Sequence[float]) -> Iterator[str]:
    queries = run.queries
    measures = {
        "Latency": [q.latency for q in queries],
        "Enqueue Time": [q.enqueue.length for q in queries],
        "H2D Latency": [q.upload.length for q in queries],
        "GPU Compute Time": [q.compute.length for q in queries],
        "D2H Latency": [q.download.length for q in queries],
    }
    yield f"Warmup completed {run.warm_ups} queries over {load.warm_up * 1e3:g} ms"
    yield f"Timing trace has {len(queries)} queries over {run.seconds:g} s"
    yield from ("", "=== Trace details ===", f"Trace averages of {averaged} runs:")
    starts = range(0, len(queries) - averaged + 1, averaged)
    for number, start in enumerate(starts):
        if not _AVERAGES_SHOWN <= number < len(starts) - _AVERAGES_SHOWN:
            gpu, host, enqueue = (
                statistics.fmean(measures[name][start : start + averaged])
                for name in ("GPU Compute Time", "Latency", "Enqueue Time")
            )
            yield (
                f"Average on {averaged} runs - GPU latency: {gpu:g} ms - "
                f"Host latency: {host:g} ms (enqueue {enqueue:g} ms)"
            )
        elif number == _AVERAGES_SHOWN:
            yield f"... Omitting {len(starts) - 2 * _AVERAGES_SHOWN} lines"
    yield from ("", "=== Performance summary ===", f"Throughput: {run.rate:g} qps")
    for name, unordered in measures.items():
        times = sorted(unordered)
        figures = {"min": times[0], "max": times[-1], "mean": statistics.fmean(times)}
        figures["median"] = statistics.median(times)
        figures |= {f"percentile({share:g}%)": percentile(times, share) for share in shares}
        yield f"{name}: " + ", ".join(f"{key} = {ms:g} ms" for key, ms in figures.items())
    yield f"Total Host Walltime: {run.seconds:g} s"
    yield f"Total GPU Compute Time: {sum(measures['GPU Compute Time']) / 1e3:g} s"


def times_json(run: Run) -> str:
    entries = []
    for query in run.queries:
        spans = dict(zip(("Enq", "H2d", "Compute", "D2h"), query, strict=True))
        entry: dict[str, float] = {}
        for name, span in spans.items():
            entry |= {f"start{name}Ms": span.start, f"end{name}Ms": span.end}
        entry |= {f"{name.lower()}Ms": spans[name].length for name in ("H2d", "Compute", "D2h")}
        entries.append(
            {k: round(ms, 6) for k, ms in (entry | {"latencyMs": query.latency}).items()}
        )
    return _listed(entries)


def _by_layer(profile: Profile) -> list[dict[str, Any]]:
    """Return the rows, with those of one layer as one."""
    layers: dict[object, dict[str, Any]] = {}
    for number, row in enumerate(profile.rows):
        key = (row.segment, row.layer) if row.layer else number
        empty = dict.fromkeys(_FIGURES, 0.0)
        own = layers.setdefault(key, {"name": row.layer or row.name, **empty})
        own["timeMs"] += row.mean * profile.calls / 1e3
        own["averageMs"] += row.mean / 1e3
        own["medianMs"] += row.microseconds / 1e3
        own["percentage"] += 100 * row.mean / (sum(each.mean for each in profile.rows) or 1)
    return [*layers.values()]


def profile_json(profile: Profile) -> str:
    return _listed([{"count": profile.calls}, *_by_layer(profile)])


def profile_lines(profile: Profile) -> Iterator[str]:
    layers = _by_layer(profile)
    total = {key: sum(own[key] for own in layers) for key in _FIGURES}
    yield from ("", f"=== Profile ({profile.calls} iterations ) ===")
    yield "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer"
    form = "{timeMs:11.2f}{averageMs:13.4f}{medianMs:13.4f}{percentage:10.1f}   {name}"
    yield from (form.format_map(own) for own in (*layers, {**total, "name": "Total"}))


def layer_lines(layers: Sequence[LayerInfo]) -> Iterator[str]:
    yield from ("Layer Information:", "Layers:")
    for layer in layers:
        fields = layer.details | ({"Metadata": ", ".join(layer.nodes)} if layer.nodes else {})
        yield ", ".join(f"{key}: {_flat(value)}" for key, value in fields.items())


def _flat(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key}: {_flat(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(_flat, value))}]" if isinstance(value, list) else str(value)


def layers_json(layers: Sequence[LayerInfo], session: Session) -> str:
    names = [spec.name for spec in (*session.inputs, *session.outputs)]
    return serial.dumps({"Layers": [layer.details for layer in layers], "Bindings": names})


def outputs_json(results: Feed) -> str:
    return _listed(
        [
            {
                "name": name,
                "dimensions": format_shape(x.shape),
                "values": (x.astype(float) if is_float(x.dtype) else x).ravel().tolist(),
            }
            for name, x in results.items()
        ]
    )
