"""The files from which an operator's kernels are compiled."""

from __future__ import annotations

import os
import re
from pathlib import Path

_INCLUDED = re.compile(rb'(?m)^#include "([\w./]+)"')


def cuda_sources(root: Path, folder: str) -> list[Path]:
    """Return an operator's CUDA files, the headers that all share, and what those include."""
    paths = sorted([*root.glob("*.cuh"), *(root / folder).glob("*.cu*")])
    for path in paths:  # It grows by the headers of other folders.
        for name in map(bytes.decode, _INCLUDED.findall(path.read_bytes())):
            near = (Path(os.path.normpath(top / name)) for top in (path.parent, root))
            paths += [
                found for found in dict.fromkeys(near) if found not in paths and found.is_file()
            ]
    return paths
