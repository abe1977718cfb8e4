"""One axis's sizes as SVG, with the profiles drawn over them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtbuild.shapes.distributions import binned

_WIDTH, _LEFT, _RIGHT, _FLOOR, _TOP, _LANE = 460, 44, 14, 110, 10, 13


def histogram(sizes: Mapping[int, int], profiles: Sequence[tuple[int, int, int]]) -> str:
    """Draw the sizes as SVG, with each profile as a line from min to max, dotted at opt."""
    bins = binned(sizes, 48) if sizes else []
    half = (bins[1][0] - bins[0][0]) / 2 if bins[1:] else 0.5
    marks = sorted(
        {*(n for triple in profiles for n in triple), *(f(sizes) for f in (min, max) if sizes)}
    )
    low, high = marks[0] - half, max(marks[-1], bins[-1][1] if bins else 0) + half

    def x(size: float) -> str:
        return f"{_LEFT + (size - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def width(start: float, end: float) -> str:
        return f"{max(float(x(end)) - float(x(start)), 1):.1f}"

    parts, tallest = [], max((count for *_, count in bins), default=0)
    for n, (least, opt, most) in enumerate(profiles):
        y = _FLOOR + 26 + n * _LANE
        parts.append(
            f'<g class="c{n % 4}"><title>profile {n}: min {least}, opt {opt}, max {most}</title>'
            f'<rect class="span" x="{x(least)}" y="{_TOP}" '
            f'width="{width(least, most)}" height="{_FLOOR - _TOP}"/>'
            f'<path class="reach" d="M{x(least)} {y}H{x(most)}"/>'
            f'<circle class="reach" cx="{x(opt)}" cy="{y}" r="3"/></g>'
            f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">#{n}</text>'
        )
    for first, last, count in (entry for entry in bins if entry[2]):
        height, middle = max(count / tallest * (_FLOOR - _TOP), 1.5), (first + last) / 2
        span = f"{first:,}" + (f" to {last:,}" if last > first else "")
        parts.append(
            f'<rect class="bar" x="{x(middle - 0.85 * half)}" y="{_FLOOR - height:.1f}" '
            f'width="{width(0, 1.7 * half)}" height="{height:.1f}">'
            f"<title>{span}: {count:,}</title></rect>"
        )
    parts.append(f'<path class="axis" d="M{_LEFT} {_FLOOR}H{_WIDTH - _RIGHT}"/>')
    parts += [f'<text x="{_LEFT - 6}" y="{_TOP + 8}" text-anchor="end">{tallest:,}</text>'] * bool(
        bins
    )
    placed: list[float] = []
    for mark in (marks[-1], *marks[:-1]):
        if all(abs(float(x(mark)) - other) > 30 for other in placed):
            placed.append(float(x(mark)))
            parts.append(
                f'<text x="{x(mark)}" y="{_FLOOR + 14}" text-anchor="middle">{mark:,}</text>'
            )
    height = _FLOOR + 22 + len(profiles) * _LANE
    return f'<svg role="img" viewBox="0 0 {_WIDTH} {height}">{"".join(parts)}</svg>'
