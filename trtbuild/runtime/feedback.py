"""Calls that each take some of their inputs from the outputs of the one before."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtbuild.errors import InputError, suggest
from trtbuild.shapes.feeds import Feed
from trtbuild.shapes.signature import TensorSpec, check_names

Step = Callable[[Mapping[str, object], Mapping[str, str], dict[str, Any]], Feed]


class Feedback:
    """One sequence of calls, such as one text's generation. Its state stays on the device.

    Several may share a session. One is used by one thread at a time.
    """

    def __init__(
        self,
        step: Step,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        fed: Mapping[str, str],
    ) -> None:
        """Use `Session.feedback` to make one."""
        check_names(fed.values(), inputs, "feedback")
        made, taken = ({spec.name: spec for spec in side} for side in (outputs, inputs))
        for output, name in fed.items():
            if output not in made:
                raise InputError(
                    f"feedback: the model has no output '{output}'", hint=suggest(output, made)
                )
            if (
                made[output].dtype not in (taken[name].dtype, "unknown")
                or [*fed.values()].count(name) > 1
            ):
                raise InputError(
                    f"feedback: {made[output]} cannot be fed to {taken[name]}",
                    hint="feed each input from one output of its own type",
                )
        self._step, self._fed, self._state = step, dict(fed), dict[str, Any]()

    def run(self, inputs: Mapping[str, object]) -> Feed:
        """Run, and return the outputs that are not fed back.

        The first call gives every input. A later one may give a fed input too, to set it anew. A
        call that fails leaves the state as it was.
        """
        if not isinstance(inputs, Mapping):
            raise InputError("the call is not keyed by input name", hint="give a dict of arrays")
        return self._step(inputs, self._fed, self._state)

    def __call__(self, inputs: Mapping[str, object] | None = None, /, **named: object) -> Feed:
        return self.run(named if inputs is None else inputs)
