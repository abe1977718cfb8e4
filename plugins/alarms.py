"""How a kernel reports bad data, with no wait: it sets a word of pinned host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from trtbuild.errors import InputError
from trtbuild.shapes.feeds import Array


class Alarms:
    """The alarms of one session, a word for each message."""

    def __init__(self) -> None:
        self._words: dict[str, tuple[Any, Array]] = {}

    def address(self, message: str) -> int:
        if message not in self._words:
            from trtbuild.gpu.driver import PinnedBuffer  # `collect` must not need CUDA.

            buffer = PinnedBuffer(4)
            self._words[message] = buffer, (word := buffer.view((1,), np.dtype(np.int32)))
            word[0] = 0
        return int(self._words[message][0].pointer)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take the alarms of the kernels that this thread enqueues, inside plans too."""
        token = LISTENING.set(self)
        try:
            yield
        except InputError:
            self.check()  # Bad data is then the likelier cause.
            raise
        finally:
            LISTENING.reset(token)

    def check(self) -> None:
        """Raise what the kernels that have run so far reported, once."""
        if raised := [message for message, (_, word) in self._words.items() if word[0]]:
            for _, word in self._words.values():
                word[0] = 0
            raise bad_data(*raised)


LISTENING: ContextVar[Alarms | None] = ContextVar("alarms", default=None)


class BadDataError(InputError):
    """An operator was given values, such as an index, for which it has no answer."""


def bad_data(*messages: str) -> InputError:
    return BadDataError(
        "the model does not run on these inputs", *messages, hint="check the inputs' values"
    )
