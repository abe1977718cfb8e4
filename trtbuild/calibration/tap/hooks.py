"""Wrap the methods of ONNX Runtime's classes through which a program feeds its models."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import subprocess
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from . import VARIABLE
from .session import Settings, Tap, Unread

_installed: set[type] = set()
_taps: weakref.WeakKeyDictionary[Any, Tap] = weakref.WeakKeyDictionary()
_bound: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


@functools.lru_cache(256)
def _warn(text: str) -> None:
    """Say each thing once, though the program may open a session for each request."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    with contextlib.suppress(OSError):
        os.write(2, f"trtbuild: warning: {line}\n".encode(errors="replace"))


def _ask(command: Sequence[str], model: str) -> Sequence[str]:
    """Ask trtbuild's own Python which of a model's inputs are shape tensors."""
    done = subprocess.run([*command, model], stdin=subprocess.DEVNULL, capture_output=True)
    if not done.stdout:
        raise ValueError(" ".join(done.stderr.decode(errors="replace").split())[-300:])
    names: list[str] = json.loads(done.stdout)
    return names


def _after(kind: type, method: str, hook: Callable[..., object]) -> None:
    """Call `hook` after each call that succeeds, with as many of its arguments as that takes."""
    if (original := getattr(kind, method, None)) is None:
        return
    count, signature = hook.__code__.co_argcount, inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        try:
            if len(arguments) < count:
                arguments = signature.bind(*arguments, **named).args
            hook(*arguments[:count])
        except Exception as error:
            _warn(f"a call to {method} is not recorded: {error}")
        return result

    setattr(kind, method, wrapper)


def _note(session: Any, feed: Any) -> None:
    if tap := _taps.get(session):
        tap.note(feed)


def _bind(binding: Any, name: str, value: Any) -> None:
    _bound.setdefault(binding, {})[name] = value


def _tap_async(kind: Any) -> None:
    original = kind.run_async

    @functools.wraps(original)
    def run_async(
        self: Any, output_names: Any, input_feed: Any, callback: Any, *more: Any, **named: Any
    ) -> Any:
        feed = dict(input_feed)

        def done(results: Any, user_data: Any, error: str) -> Any:
            if not error:
                _note(self, feed)
            return callback(results, user_data, error)

        return original(self, output_names, input_feed, done, *more, **named)

    kind.run_async = run_async


def install(ort: Any) -> None:
    if VARIABLE not in os.environ or ort.InferenceSession in _installed:
        return
    told = json.loads(os.environ[VARIABLE])
    ask = functools.partial(_ask, told["ask"])
    settings = Settings(told["folder"], told["samples"], told["size"], ask, _warn)

    def opened(session: Any, source: Any) -> None:
        _taps[session] = Tap(settings, source, session.get_inputs())

    def bind_address(binding: Any, name: str, device: Any, index: Any, of: Any, shape: Any) -> None:
        _bind(binding, name, Unread(tuple(shape)))

    session, binding = ort.InferenceSession, ort.IOBinding
    _installed.add(session)
    _after(session, "__init__", opened)
    for method in ("run", "run_with_ort_values"):
        _after(session, method, lambda self, outputs, feed: _note(self, feed))
    _after(session, "run_with_iobinding", lambda self, given: _note(self, _bound.get(given, {})))
    _after(binding, "bind_cpu_input", _bind)
    _after(binding, "bind_ortvalue_input", _bind)
    _after(binding, "bind_input", bind_address)
    _after(binding, "clear_binding_inputs", lambda self: _bound.pop(self, None))
    if hasattr(session, "run_async"):
        _tap_async(session)
