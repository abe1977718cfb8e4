"""The errors that trtbuild raises on purpose, each with its exit status."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class TrtbuildError(Exception):
    """What happened (`message`), why (`details`) and what to do (`hint`)."""

    exit_status = 3

    def __init__(self, message: str, *details: str, hint: str | None = None) -> None:
        super().__init__(message, *details)
        self.message = message
        self.details = details
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.message]
        lines += [f"  {line}" for detail in self.details for line in detail.splitlines()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(map(printable, lines))


class CheckError(TrtbuildError):
    """A check ran and failed."""

    exit_status = 1


class InputError(TrtbuildError):
    """A file, array or option that the user gave is wrong."""

    exit_status = 2


class MachineError(TrtbuildError):
    """This machine, or its TensorRT, cannot do what was asked."""

    exit_status = 3


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """Return a hint for a misspelt `name`, if a known one is near it."""
    folded = {choice.casefold(): choice for choice in known}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f"did you mean '{folded[nearest[0]]}'?" if nearest else None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint for a misspelt `name`: the nearest known one, or else all of them."""
    choices = list(known)
    return did_you_mean(name, choices) or f"choose from: {', '.join(choices)}"


def printable(text: str) -> str:
    """Return text with its control codes spelt out, so that a name from a file stays text."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
