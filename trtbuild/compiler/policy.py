"""The one policy that chooses, for each region, between an operator of ours and TensorRT."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtbuild.plugins import FUSIONS


@dataclass(frozen=True)
class Region:
    """A part of a graph that a fusion has found."""

    node: ir.Node
    """The node that reports know it by."""
    replace: Callable[[], object]
    """Proves the rewrite and makes it, or else raises `NoMatchError` and changes no result."""
    needed: bool = False
    """Whether the back end cannot build it."""
    faster: bool = True
    """Whether ours is estimated to repay cutting a bundle's plan."""
    family: str = ""
    """By default, the fusion's."""
    parts: Sequence[ir.Node] = ()
    """Other nodes that may end up on the host if it is left."""


@dataclass(frozen=True)
class Policy:
    asked: frozenset[str] | None
    """The families in `--plugins`. None is `auto`."""
    is_bundle: bool
    measured: Mapping[str, bool] = field(default_factory=dict)
    """Whether ours was faster, or is to be timed, by a region's name or kind, or else by family."""
    dropped: Collection[str] = ()
    """Families that were found to change the answers."""
    estimates: bool = False
    """Whether it is a bundle for a GPU on which our dense kernels' times are known."""

    def choose(
        self, family: str, name: str = "", needed: bool = False, faster: bool = False
    ) -> tuple[bool, str]:
        """Return whether to use our operator, and why.

        A plan with a plugin needs Python to load, so `auto` gives it only what is needed.
        """
        measured = self.measured.get(name, self.measured.get(family))
        if family in self.dropped:
            return False, "ours changed the model's answers"
        if self.asked is not None and family in self.asked:
            return True, "asked for"
        if self.asked is None and needed:
            return True, "TensorRT cannot build it"
        if self.asked is None and measured is not None:
            return measured, f"ours was measured {'faster' if measured else 'slower'}"
        if self.asked is None and faster and self.is_bundle:
            return True, "estimated faster"
        return False, f"--plugins {family} or --tune chooses ours"

    def prefers(self, family: str) -> bool:
        """Return whether it may choose one of our dense kernels, which TensorRT has too."""
        others = set(FUSIONS) - {family}
        names = ("", *(name for name in self.measured if name.partition(": ")[0] not in others))
        return any(self.choose(family, name, faster=self.estimates)[0] for name in names)
