"""How long steps tell their caller where they are."""

from __future__ import annotations

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Called with the phase's name, the steps done, and the steps in all (None if unknown)."""


def silent(phase: str, done: int, total: int | None) -> None:
    """Show no progress, which is the default."""
