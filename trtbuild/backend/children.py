"""The command that runs one of our modules in a child process."""

from __future__ import annotations

import sys

# A file in the working folder must not stand in for a module. Python 3.10 has no -P to see to that.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def python_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", _RUN, module, *arguments]
