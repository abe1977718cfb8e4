"""The range file, parsed and written by protobuf from shape_range.proto."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtbuild.errors import InputError
from trtbuild.files import read_text
from trtbuild.shapes.ranges import CORNERS, Range, Ranges


@functools.cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    # A compiled descriptor loads under every protobuf version; generated code does not.
    compiled = Path(__file__).with_name("shape_range.desc").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return message_factory.GetMessages(list(files))["trtbuild.ShapeRangeInfos"]


def parse_ranges(text: str, source: str = "the range file") -> Ranges:
    """Return every record, valid or not. Of two with one name the first wins, as in Paddle."""
    from google.protobuf import text_format

    hint = "mend that line, or write the file again with `trtbuild collect`"
    message = _message_class()()
    try:
        text_format.Parse(text, message)
    except (text_format.ParseError, ValueError) as error:
        raise InputError(f"{source} is not a range file", str(error)[:300], hint=hint) from error
    ranges: Ranges = {}
    for number, record in enumerate(message.shape_range_info, 1):
        if not record.HasField("name"):
            raise InputError(f"record {number} of {source} has no name", hint=hint)
        low, opt, high = (tuple(getattr(record, f"{corner}_value")) for corner in CORNERS)
        values = Range(low, opt, high) if low or opt or high else None
        low, opt, high = (tuple(getattr(record, f"{corner}_shape")) for corner in CORNERS)
        ranges.setdefault(record.name, Range(low, opt, high, values))
    return ranges


def read_ranges(path: Path) -> Ranges:
    return parse_ranges(read_text(path), str(path))


def format_ranges(ranges: Mapping[str, Range]) -> str:
    from google.protobuf import text_format

    message = _message_class()()
    for name, bounds in sorted(ranges.items()):
        record = message.shape_range_info.add(name=name)
        try:
            for corner in CORNERS:
                getattr(record, f"{corner}_shape").extend(bounds.at(corner))
                if bounds.values:
                    getattr(record, f"{corner}_value").extend(bounds.values.at(corner))
        except ValueError as error:
            raise InputError(
                f"the range of {name} does not fit the range file's 32-bit fields",
                str(error),
                hint="keep sizes, and the contents of shape tensors, below 2**31",
            ) from error
    return text_format.MessageToString(message, as_utf8=True)
