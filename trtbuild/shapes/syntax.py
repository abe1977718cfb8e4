"""Shapes as people type them: `1x3x48x320`, and trtexec's `ids:1x8,mask:1x8`."""

from __future__ import annotations

import re

from trtbuild.errors import InputError
from trtbuild.shapes.ranges import Shape

_TIMES = "xX*\N{MULTIPLICATION SIGN}"
_DIMS = rf"scalar|\[[^\[\]]*\]|\([^()]*\)|[-\d\s{_TIMES}]+"
_ENTRY = re.compile(rf"""\s*('[^']*'|"[^"]*"|[^,]+?)\s*:\s*({_DIMS})\s*(?:,|$)""")


def parse_shape(text: str) -> Shape:
    """Read `1x3x8`, `[1, 3, 8]`, `(1,3,8)` or `scalar`; raise ValueError for anything else."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        inner = text[1:-1].strip().removesuffix(",")
        parts = inner.split(",") if inner else []
    else:
        parts = [] if text == "scalar" else re.split(f"[{_TIMES}]", text)
    if not all(re.fullmatch(r"\s*-?[0-9]{1,18}\s*", part) for part in parts):
        raise ValueError(f"'{text[:60]}' is not a shape")
    return tuple(map(int, parts))


def parse_shapes(text: str, source: str) -> dict[str, Shape]:
    """Read `name:shape,name:shape`. A name may hold colons, and commas if it is quoted."""
    hint = "write name:shape for each input, as in ids:1x8,mask:1x8"
    shapes: dict[str, Shape] = {}
    position = 0
    while text[position:].strip() or not shapes:
        match = _ENTRY.match(text, position)
        if not match:
            raise InputError(f"{source}: cannot read '{text[position:][:60]}'", hint=hint)
        name = match[1][1:-1] if match[1][0] == match[1][-1] in "'\"" else match[1]
        if name in shapes:
            raise InputError(f"{source}: {name} is given twice", hint=hint)
        try:
            shapes[name] = parse_shape(match[2])
        except ValueError as error:
            raise InputError(f"{source}: {error}", hint=hint) from error
        position = match.end()
    return shapes


def share(given: float | str, flag: str) -> float:
    """Read `25%` or `0.25`. A bare 25 could be meant either way."""
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+) ?(%?)", str(given).strip())
    if not match or (not match[2] and float(match[1]) > 1):
        raise InputError(f"{flag} cannot take '{given}'", hint="give a share, such as 25% or 0.25")
    return float(match[1]) / (100 if match[2] else 1)


def parse_size(text: object) -> int:
    """Return bytes from `512M` or `2GiB`. A bare number is in MiB, as in trtexec."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?|(b))?", str(text).lower())
    if not match:
        raise ValueError(f"'{text}' is not a size such as 512MiB or 2GiB")
    return int(float(match[1]) * 1024 ** "bkmgt".index(match[2] or match[3] or "m"))
