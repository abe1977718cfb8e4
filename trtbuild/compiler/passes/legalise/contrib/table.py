"""The table of these rewrites, and the pass that applies it."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Rewrite, apply_rewrites
from trtbuild.compiler.unit import Unit, compiler_pass

REWRITES: tuple[Rewrite, ...] = ()


@compiler_pass()
def legalise_contrib(unit: Unit) -> None:
    apply_rewrites(unit, REWRITES)
