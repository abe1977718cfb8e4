"""Order nodes into few stages, each of one kind, by a beam search."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

Label = TypeVar("Label", bound=Hashable)
Suits = Callable[[int], bool]
"""Whether a stage may take the node with that number."""

_BEAM = 8


@dataclass(frozen=True)
class _State:
    done: bytearray
    count: int
    ready: frozenset[int]
    """The nodes that wait for nothing. They tell one state from another."""
    last: int = -1
    """The number of the stage that led to it."""


def schedule(
    before: Sequence[Iterable[int]],
    eager: tuple[Label, Suits],
    choices: Sequence[tuple[Label, Suits]],
) -> list[tuple[Label, list[int]]]:
    """Return stages that each take all that suits them and is ready, given what nodes need.

    An `eager` stage goes first wherever it can, and the orders of the others are searched.
    """
    needs, users = [list(set(own)) for own in before], [list[int]() for _ in before]
    for node, own in enumerate(needs):
        for other in own:
            users[other].append(node)
    tried: list[tuple[int, Label, list[int]]] = []

    def after(state: _State, label: Label, suits: Suits) -> _State:
        if not (taken := [node for node in state.ready if suits(node)]):
            return state
        done, ready = bytearray(state.done), set(state.ready).difference(taken)
        for node in taken:  # It grows meanwhile.
            done[node] = True
            for user in users[node]:
                if all(done[other] for other in needs[user]):
                    (taken.append if suits(user) else ready.add)(user)
        tried.append((state.last, label, sorted(taken)))
        return _State(done, state.count + len(taken), frozenset(ready), len(tried) - 1)

    first = frozenset(node for node, own in enumerate(needs) if not own)
    beam: list[_State] = [_State(bytearray(len(needs)), 0, first)]
    while True:
        grown: dict[frozenset[int], _State] = {}
        for state in (after(state, *eager) for state in beam):
            if not state.ready:
                return _stages(tried, state.last)
            for next_state in (after(state, *choice) for choice in choices):
                if next_state is not state:
                    grown.setdefault(next_state.ready, next_state)
        beam = sorted(grown.values(), key=lambda state: -state.count)[:_BEAM]


def _stages(tried: list[tuple[int, Label, list[int]]], last: int) -> list[tuple[Label, list[int]]]:
    stages = []
    while last >= 0:
        last, label, nodes = tried[last]
        stages.append((label, nodes))
    return stages[::-1]
