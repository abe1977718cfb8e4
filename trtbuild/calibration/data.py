"""What users give as data, and the files in it. It reads no sample, and imports no NumPy."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

from trtbuild.calibration import finding
from trtbuild.calibration.image_options import ImageOptions, Images
from trtbuild.files import PathLike

if TYPE_CHECKING:
    from trtbuild.shapes.feeds import Array

Item = Union[PathLike, Images, Mapping[str, Any], "Array"]
Data = Item | Iterable[Item]
"""A path or a sample, or any iterable of them."""

LOADER = re.compile(r"(.+\.py)(?::(\w+))?")


def items_of(data: Data) -> Iterable[Item]:
    is_one = isinstance(data, str | os.PathLike | Images | Mapping) or hasattr(
        data, "__array_interface__"
    )
    return [data] if is_one else data  # type: ignore[return-value, list-item]


def with_image_options(data: Data, options: ImageOptions) -> Data:
    items = items_of(data)
    wrapped = (Images(x, options) if isinstance(x, str | os.PathLike) else x for x in items)
    return list(wrapped) if isinstance(items, Sequence) else wrapped


def paths_of(data: Data) -> list[str]:
    """Return the paths and globs in it. An iterator is not spent on this."""
    items = listed if isinstance(listed := items_of(data), list | tuple | set) else ()
    given = (item.path if isinstance(item, Images) else item for item in items)
    return [os.fspath(path) for path in given if isinstance(path, str | os.PathLike)]


def data_files(text: str) -> list[str]:
    """Return the files that a path or glob stands for. They are all of one kind."""
    match = LOADER.fullmatch(text)
    return [match[1]] if match else finding.find(text).files


def array_files(paths: Iterable[str]) -> list[str]:
    return [file for file in finding.walk(paths).files if finding.kind_of(file) == finding.ARRAYS]
