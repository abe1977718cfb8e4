"""The table of the rewrites for types that TensorRT lacks, and the pass that applies it."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Rewrite, apply_rewrites
from trtbuild.compiler.passes.legalise.types import (
    bitwise,
    booleans,
    casts,
    control_flow,
    fills,
    integer_products,
    integer_relu,
    pictures,
    shifts,
    small_integers,
    uint64,
)
from trtbuild.compiler.unit import Unit, compiler_pass

REWRITES: tuple[Rewrite, ...] = (
    *uint64.REWRITES,
    small_integers.REWRITE,
    *casts.REWRITES,
    fills.REWRITE,
    control_flow.REWRITE,
    pictures.REWRITE,
    *bitwise.REWRITES,
    shifts.REWRITE,
    booleans.REWRITE,
    integer_products.REWRITE,
    integer_relu.REWRITE,
)
"""A node gets the first that applies to it."""


@compiler_pass()
def legalise_types(unit: Unit) -> None:
    apply_rewrites(unit, REWRITES)
