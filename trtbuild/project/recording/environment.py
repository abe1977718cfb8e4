"""The environment in which a program's Pythons load the tap, and the command that it may ask."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from trtbuild.calibration import tap
from trtbuild.errors import InputError, TrtbuildError

_STARTUP = str(Path(tap.__file__).with_name("startup"))


def own_python(function: str) -> list[str]:
    """Return a command that calls `module:function` of this trtbuild, in any environment."""
    start = (
        "import json, pkgutil, sys; sys.path[:] = json.loads(sys.argv[1]); "
        "pkgutil.resolve_name(sys.argv[2])(*sys.argv[3:])"
    )
    path = json.dumps([*map(os.path.abspath, sys.path)])
    return [sys.executable, "-I", "-c", start, path, function]


def tapped(folder: Path, samples: int, size: int) -> dict[str, str]:
    if os.pathsep in _STARTUP:
        raise InputError(
            f"PYTHONPATH cannot hold {_STARTUP}", hint=f"install trtbuild under no '{os.pathsep}'"
        )
    ask = own_python(f"{__name__}:print_shape_inputs")
    told = {"folder": str(folder.absolute()), "samples": samples, "size": size, "ask": ask}
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    return os.environ | {tap.VARIABLE: json.dumps(told), "PYTHONPATH": path}


def shape_inputs(model: str) -> list[str]:
    from trtbuild.model.dependence import analyse
    from trtbuild.model.load import load_model

    return list(analyse(load_model(model).ir.graph).shape_inputs)


def print_shape_inputs(model: str) -> None:
    try:
        print(json.dumps(shape_inputs(model)))
    except TrtbuildError as error:
        sys.exit(error.message)
