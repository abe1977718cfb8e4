"""Find each node that one of those kernels replaces."""

from __future__ import annotations

from collections.abc import Iterator

from trtbuild.compiler.policy import Region
from trtbuild.compiler.unit import Unit, fusion


@fusion("")
def fuse_lacking(unit: Unit) -> Iterator[Region]:
    yield from ()
