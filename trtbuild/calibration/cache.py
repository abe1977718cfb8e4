"""The calibration cache that TensorRT's INT8 calibrators wrote, up to TensorRT 10."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path

from trtbuild.errors import InputError
from trtbuild.files import read_text

_HEADER = re.compile(r"TRT-\d+-\w+")
_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})")


def read_cache(path: Path) -> dict[str, float]:
    """Return the magnitude at which each tensor is clipped. A scale of 0 is none."""
    numbered = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line]
    if not lines or not _HEADER.fullmatch(lines[0][1]):
        raise InputError(
            f"{path} is not a calibration cache of TensorRT's",
            "one starts with a line such as TRT-100300-EntropyCalibration2",
            "ONNX Runtime's table is another format, which holds ranges and not scales",
            hint="give that cache, or a range file from `trtbuild collect --calibrate`",
        )
    limits: dict[str, float] = {}
    for number, line in lines[1:]:
        match = _ENTRY.fullmatch(line)
        (scale,) = struct.unpack(">f", int(match[2], 16).to_bytes(4, "big")) if match else (-1,)
        if not match or not (scale == 0 or 2**-100 < scale < math.inf):
            raise InputError(
                f"{path}:{number}: cannot read '{line[:80]}'",
                "a line is a tensor's name, a colon, and its scale as a float32 in hexadecimal",
                hint="mend that line, or calibrate again",
            )
        if limits.setdefault(match[1], scale * 127) != scale * 127:
            raise InputError(f"{path}:{number}: {match[1]} has two scales", hint="delete one")
    return {name: limit for name, limit in limits.items() if limit}
