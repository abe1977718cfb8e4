"""Samples from the user's own Python function, as in Polygraphy."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

from trtbuild import interrupts
from trtbuild.errors import InputError, suggest

_END = object()


class Loader:
    """A Python loader, `path:function`, whose function takes nothing and yields samples."""

    def __init__(self, path: Path, function: str) -> None:
        if not path.is_file():
            raise InputError(f"no such loader: {path}", hint="give file.py or file.py:function")
        self._path = path
        self._function = function

    def __str__(self) -> str:
        return f"{self._path}:{self._function}"

    def __iter__(self) -> Iterator[object]:
        spec = importlib.util.spec_from_file_location(f"_loader_{self._path.stem}", self._path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._users_code():
            spec.loader.exec_module(module)
        functions = [name for name, item in vars(module).items() if callable(item)]
        if self._function not in functions:
            raise InputError(
                f"{self._path} has no function '{self._function}'",
                hint=suggest(self._function, functions) if functions else "define it there",
            )
        with self._users_code():
            result = getattr(module, self._function)()
            samples = iter([result] if isinstance(result, Mapping) else result)
        while True:
            with self._users_code():
                sample = next(samples, _END)
            if sample is _END:
                return
            yield sample

    @contextlib.contextmanager
    def _users_code(self) -> Iterator[None]:
        """Let it import its neighbours, keep its prints off stdout, and locate its errors."""
        folder = str(self._path.resolve().parent)
        sys.path.insert(0, folder)
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            interrupts.check()
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f.lineno for f in frames if Path(f.filename).name == self._path.name]
            raise InputError(
                f"the loader {self} failed" + (f" at line {lines[-1]}" if lines else ""),
                f"{type(error).__name__}: {error}",
                hint="it should take no arguments, and yield dicts of arrays keyed by input name",
            ) from error
        finally:
            sys.path.remove(folder)
        interrupts.check()
