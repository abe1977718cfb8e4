"""Keep the modules that held public names in release 0.1.0 importable under their old names."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_NOW = {
    "trtbuild.engine": "artifact",
    "trtbuild.engine.manifest": "artifact.manifest",
    "trtbuild.pipeline": "api",
    "trtbuild.pipeline.coverage": "api.covers",
    "trtbuild.pipeline.loading": "api.load",
    "trtbuild.pipeline.options": "options.build",
    **{
        f"trtbuild.pipeline.{name}": f"api.{name}"
        for name in ("bench", "build", "collect", "verify")
    },
}


class _Finder:
    def find_spec(self, name: str, *where: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _NOW else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python."""

    def exec_module(self, module: ModuleType) -> None:
        names = vars(importlib.import_module(f"trtbuild.{_NOW[module.__name__]}"))
        vars(module).update({name: value for name, value in names.items() if name[0] != "_"})


def install() -> None:
    sys.meta_path.append(_Finder())
