"""Weights of a few bits, with a scale for each block. They become floats in the engine."""

from __future__ import annotations

import numpy as np

from trtbuild.compiler.analysis.matching import NoMatchError, expect
from trtbuild.compiler.passes.legalise.contrib.parts import expect_known, microsoft, plus
from trtbuild.compiler.passes.legalise.quantised.arithmetic import Arithmetic
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter
from trtbuild.shapes.feeds import Array

_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip
"""What bitsandbytes' codes stand for."""


def _weight(place: Place, index: int) -> Array:
    if (array := place.constant(index)) is None or not array.size:
        raise NoMatchError(f"its input {index} is not a weight")
    return array


def _unpacked(array: Array, bits: int) -> Array:
    """Return the numbers in each row of bytes, of which the first is in the lowest bits."""
    expect(8 % bits == 0, f"its weights have {bits} bits")
    parts: Array = array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return parts.reshape(*array.shape[:-1], -1)


def _real(levels: Array, zeros: Array, scales: Array, blocks: Array, axis: int) -> Array:
    steps = levels.astype(np.float32) - zeros.astype(np.float32).take(blocks, axis)
    return (steps * scales.astype(np.float32).take(blocks, axis)).astype(scales.dtype)


@microsoft("MatMulNBits")
def matmul_n_bits(place: Place, emit: Emitter) -> Results:
    expect_known(place, 6, "K N bits block_size accuracy_level")
    depth, width, bits = place.attribute("K"), place.attribute("N"), place.attribute("bits", 4)
    levels = _unpacked(_weight(place, 1).reshape(width, -1), bits)[:, :depth]
    scales = _weight(place, 2).reshape(width, -1)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if place.input(3):
        zeros = _weight(place, 3).reshape(width, -1)
        zeros = _unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros
    blocks = np.arange(depth) // place.attribute("block_size")
    blocks = _weight(place, 4)[:depth] if place.input(4) else blocks
    if place.attribute("accuracy_level") == 4:
        Arithmetic(place, emit).note(
            "its input is not rounded to 8 bits, which moves it by up to 1/254 of a block's largest"
        )
    weights = np.ascontiguousarray(_real(levels, zeros, scales, blocks, 1).T)
    return [plus(emit, emit("MatMul", place.x, weights), place.input(5))]


@microsoft("GatherBlockQuantized")
def gather_block_quantized(place: Place, emit: Emitter) -> Results:
    expect_known(place, 4, "bits block_size gather_axis quantize_axis")
    levels, scales, bits = _weight(place, 0), _weight(place, 2), place.attribute("bits", 4)
    axis, is_packed = place.attribute("quantize_axis", 1), levels.dtype == np.uint8
    zeros = np.full(scales.shape, 2 ** (bits - 1) * is_packed)
    if place.input(3):
        zeros = _unpacked(_weight(place, 3), bits) if is_packed else _weight(place, 3)
    levels = _unpacked(levels, bits) if is_packed else levels
    length = levels.shape[axis]
    blocks = np.arange(length) // (place.attribute("block_size", 128) or length)
    table = _real(levels, zeros, scales, blocks, axis)
    return [emit("Gather", table, place.input(1), axis=place.attribute("gather_axis", 0))]


@microsoft("MatMulBnb4")
def matmul_bnb4(place: Place, emit: Emitter) -> Results:
    expect(place.attribute("transB", 1), "its weights are not transposed")
    depth, width = place.attribute("K"), place.attribute("N")
    codes = _unpacked(_weight(place, 1).reshape(-1, 1), 4)[:, ::-1].ravel()[: depth * width]
    numbers = np.array(_NF4 if place.attribute("quant_type") else _FP4, np.float32)[codes]
    scales = _weight(place, 2).repeat(place.attribute("block_size"))[: depth * width]
    weights = (numbers * scales).astype(scales.dtype).reshape(width, depth)
    return [emit("MatMul", place.x, np.ascontiguousarray(weights.T))]
