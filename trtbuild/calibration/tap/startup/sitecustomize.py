"""Tap ONNX Runtime as soon as a program imports it. `trtbuild record` puts this on PYTHONPATH."""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False  # Every Python that the program starts runs this, and `typing` is slow.
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_trtbuild_tap"


class _Finder:
    """A finder that lets the others find ONNX Runtime, and taps it once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "onnxruntime":
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            _load_package()
            importlib.import_module(f"{_PACKAGE}.hooks").install(module)
        except Exception as error:
            print(f"trtbuild: warning: this process is not recorded: {error}", file=sys.stderr)


def _load_package() -> None:
    from importlib import util

    spec = util.spec_from_file_location(_PACKAGE, os.path.join(_HERE, os.pardir, "__init__.py"))
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault(_PACKAGE, util.module_from_spec(spec)))


def _run_the_hidden_one() -> None:
    """Run the `sitecustomize` that the program would have had without this one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_hidden_one()
