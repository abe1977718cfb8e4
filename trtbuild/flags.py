"""Define an option once, as a dataclass field: its flag, TOML key, default, help and limits."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

from trtbuild.errors import InputError, suggest

Reader = Callable[[Any], Any]
"""Takes a value from the command line or from TOML, and raises ValueError for a wrong one."""

_WORDS = {str: "a string", bool: "true or false", int: "a whole number", float: "a number"}


def one(*kinds: type) -> Reader:
    """Return a reader of one value of those types."""

    def read(value: Any) -> Any:
        if type(value) not in kinds:
            raise ValueError(f"it should be {' or '.join(_WORDS.get(k, 'a table') for k in kinds)}")
        if isinstance(value, str) and "\0" in value:
            raise ValueError("it holds a null character")
        return value

    return read


def several(*kinds: type) -> Reader:
    """Return a reader of a list, or of one value as a list of one."""
    return lambda x: tuple(map(one(*kinds), x if isinstance(x, list | tuple) else [x]))


def words(value: Any) -> tuple[str, ...]:
    return tuple(word.strip().lower() for text in several(str)(value) for word in text.split(","))


def numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(float, words(value) if isinstance(value, str) else several(float, int)(value)))


@dataclass(frozen=True)
class Flag:
    section: str
    help: str
    kind: type
    """The type of one value on the command line."""
    read: Reader
    name: str = ""
    """The flag and TOML key. By default it is the field's name, with dashes."""
    metavar: str | None = None
    typed: str | None = None
    """The default as it would be typed, if that differs."""
    repeats: bool = False
    choices: Sequence[str] = ()
    limits: tuple[float, float] | None = None
    path: Literal["input", "output", "shared", None] = None
    """A path in TOML is relative to that file, and an output's is named after its matrix."""
    recorded: Literal["if changed", "always", None] = "if changed"
    """Its place in the manifest and the fingerprint."""
    only: tuple[str, str] | None = None
    """The one back end that has it, and the advice for the other."""


def section(title: str) -> Callable[..., Any]:
    """Return a maker of fields under that heading, from a default, help and `Flag`'s fields."""

    def option(default: Any, help: str, kind: type = str, **details: Any) -> Any:
        kinds = (float, int) if kind is float else (kind,)
        details.setdefault("read", (several if details.get("repeats") else one)(*kinds))
        return field(default=default, metadata={Flag: Flag(title, help, kind, **details)})

    return option


def _of(options: Any) -> dict[str, Flag]:
    """Return the flags of a dataclass, by the names of their fields."""
    found = {f.name: f.metadata[Flag] for f in dataclasses.fields(options) if Flag in f.metadata}
    return {n: replace(flag, name=flag.name or n.replace("_", "-")) for n, flag in found.items()}


of: Callable[[type], dict[str, Flag]] = functools.cache(_of)


def check(options: object) -> None:
    """Refuse a value that is outside its flag's choices or limits."""
    for name, flag in of(type(options)).items():
        if (value := getattr(options, name)) is None is getattr(type(options), name):
            continue
        if flag.choices and value not in flag.choices:
            hint = suggest(str(value), flag.choices)
            raise InputError(f"there is no {flag.name} '{value}'", hint=hint)
        low, high = flag.limits or (0, 0)
        if (
            flag.limits
            and value is not None
            and not (isinstance(value, Real) and low <= float(value) <= high)
        ):
            hint = f"give a number from {low:,}" + f" to {high:,}" * (high < math.inf)
            raise InputError(f"--{flag.name} is out of range", hint=hint)
