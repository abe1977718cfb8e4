"""Fold BatchNorm, and other scales and shifts by channel, into the convolution before them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from trtbuild.compiler.analysis.matching import inputs_of, only_user
from trtbuild.compiler.unit import Unit, compiler_pass
from trtbuild.model.edit import Editor
from trtbuild.model.structure import collected_as, constant, input_at, op
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.statistics import fits_fp16


def _is_wanted(unit: Unit) -> bool:
    """Return whether weights will be rounded, which should happen once, or go to our kernel."""
    is_ours = unit.options.is_exact and unit.policy.prefers("conv")
    return unit.has("Conv") and (unit.precision.is_reduced or is_ours)


@compiler_pass(when=_is_wanted, rewrite="folding")
def fold_affine(unit: Unit) -> None:
    """Fold them, and name each result after the last tensor that it now stands for."""
    editor, spared = Editor(unit.model.graph), unit.spared
    is_ours = unit.policy.prefers("conv")
    ranks, kinds = ((3, 4), ("Conv", "ConvTranspose")) if is_ours else ((4,), ("Conv",))
    for node in unit.nodes(*kinds):
        weights, bias = constant(node.inputs[1]), constant(input_at(node, 2))
        if weights is None or weights.ndim not in ranks or (bias is None and input_at(node, 2)):
            continue
        axis = int(op(node) == "ConvTranspose")
        if axis and node.attributes.get_int("group", 1) > 1:
            continue
        weights = weights.swapaxes(0, axis)
        end, scale = node.outputs[0], np.ones(len(weights))
        shift = np.zeros(len(weights)) if bias is None else bias.astype(np.float64)
        while (user := only_user(end)) and (found := affine(user, end, len(weights), weights.ndim)):
            if user.name in spared or end.name in spared:
                break
            more = scale * found[0], shift * found[0] + found[1]
            rows = np.abs(weights).reshape(len(weights), -1).max(1)
            most = max(np.abs(more[0]).max() * rows.max(), np.abs(more[1]).max())
            if not most <= ir.DataType.from_numpy(weights.dtype).max:  # They must stay finite.
                break
            if _leaves_fp16(unit, rows, more[0], node.outputs[0], user.outputs[0]):
                break
            end, (scale, shift) = user.outputs[0], more
        if end is not node.outputs[0]:
            node.resize_inputs(3)
            for index, array in ((1, (weights.T * scale).T.swapaxes(0, axis)), (2, shift)):
                node.replace_input_with(
                    index, editor.constant(np.ascontiguousarray(array, weights.dtype), "folded")
                )
            name = end.name
            editor.replace(end, node.outputs[0])
            end.name, node.outputs[0].name = editor.name(f"{name}/folded"), name


def _leaves_fp16(unit: Unit, rows: Array, scale: Array, old: ir.Value, new: ir.Value) -> bool:
    """Return whether folding would keep the convolution in FP32, as a tiny layer scale would.

    `rows` has each filter's largest weight.
    """
    if np.dtype(unit.precision.dtype) != np.float16:
        return False

    def fits(factor: Array | float, result: ir.Value) -> bool:
        sizes = ((unit.magnitudes or {}).get(name, 0.0) for name in collected_as(result))
        return all(map(fits_fp16, [float(np.abs(rows * factor).max()), *sizes]))

    return fits(1.0, old) and not fits(scale, new)


def affine(node: ir.Node, x: ir.Value, channels: int, rank: int = 4) -> tuple[Array, Array] | None:
    """Return the scale and the shift, by channel, that the node applies to `x`."""
    found = [constant(value) for value in inputs_of(node) if value is not x]
    arrays = [array.astype(np.float64) for array in found if array is not None]
    if op(node) == "BatchNormalization" and len(arrays) == 4 and len(node.outputs) == 1:
        gamma, beta, mean, variance = arrays
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        is_plain = scale.shape == (channels,) and not node.attributes.get_int("training_mode", 0)
        return (scale, beta - mean * scale) if is_plain else None
    if op(node) in ("Add", "Mul") and len(arrays) == 1:
        shape = (1,) * (rank - arrays[0].ndim) + arrays[0].shape
        if shape in ((1,) * rank, (1, channels) + (1,) * (rank - 2)):
            return (
                (np.ones(1), arrays[0].ravel())
                if op(node) == "Add"
                else (arrays[0].ravel(), np.zeros(1))
            )
    return None
