"""The table of the rewrites of ONNX's own operators, and the passes that apply it."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.rewrite import Rewrite, apply_rewrites
from trtbuild.compiler.passes.legalise.standard import (
    affine_grid,
    attention,
    batch_norm,
    cast_like,
    cumulative,
    dft,
    einsum,
    even_splits,
    experimental,
    folding,
    functions,
    group_norm,
    modulo,
    old_resize,
    one_hot,
    optionals,
    pooling,
    recurrent,
    resize_axes,
    sequence_loops,
    sequences,
    settled_operands,
    squeeze,
    stacked_steps,
    stft,
    tensor_scatter,
    unused_outputs,
    vectors,
    wildcards,
)
from trtbuild.compiler.unit import Unit, compiler_pass

REWRITES: tuple[Rewrite, ...] = (
    unused_outputs.REWRITE,
    settled_operands.REWRITE,
    squeeze.REWRITE,
    wildcards.REWRITE,
    folding.REWRITE,
    *functions.REWRITES,
    cast_like.REWRITE,
    even_splits.REWRITE,
    *sequences.REWRITES,
    stacked_steps.REWRITE,
    sequence_loops.REWRITE,
    optionals.REWRITE,
    stft.REWRITE,
    dft.REWRITE,
    *recurrent.REWRITES,
    pooling.REWRITE,
    *cumulative.REWRITES,
    *one_hot.REWRITES,
    *vectors.REWRITES,
    affine_grid.REWRITE,
    batch_norm.REWRITE,
    einsum.REWRITE,
    modulo.REWRITE,
    resize_axes.REWRITE,
    tensor_scatter.REWRITE,
)
"""A node gets the first that applies to it."""


@compiler_pass()
def legalise_old(unit: Unit) -> None:
    """Rewrite what ONNX's converter refuses or changes, before any pass raises the opset."""
    apply_rewrites(unit, (group_norm.REWRITE, *experimental.REWRITES))
    apply_rewrites(unit, (old_resize.rewrite_for(unit), one_hot.OLD_HARDMAX))


@compiler_pass()
def legalise_standard(unit: Unit) -> None:
    apply_rewrites(unit, REWRITES)


@compiler_pass()
def legalise_remaining(unit: Unit) -> None:
    """Rewrite what the fusions have left, and what settled branches have brought to light."""
    apply_rewrites(unit, (attention.REWRITE, *REWRITES, pooling.REMAINING))
