"""Descriptions of tensors of 16-bit elements for Hopper's copy engine. Axes go innermost first."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

from trtbuild.gpu.driver import check, cu
from trtbuild.plugins.spec import Tensor


def tiled(pointer: int, sizes: Sequence[int], strides: Sequence[int], tile: Sequence[int]) -> Any:
    """`strides` are in elements, and leave out the first axis. A tile's rows are swizzled."""
    return _encode(
        cu.cuTensorMapEncodeTiled,
        pointer,
        sizes,
        strides,
        tile[0],
        [*map(cu.cuuint32_t, tile)],
        [cu.cuuint32_t(1)] * len(sizes),
    )


def windows(
    x: Tensor, corners: Sequence[Sequence[int]], strides: Sequence[int], tile: Sequence[int]
) -> Any:
    """For [N, H, W, C]: a tile is some channels at one tap of consecutive windows.

    `corners` and `strides` have the height first.
    """
    sizes = x.shape[::-1]
    return _encode(
        cu.cuTensorMapEncodeIm2col,
        x.pointer,
        sizes,
        [math.prod(sizes[:axis]) for axis in (1, 2, 3)],
        tile[0],
        *(list(corner[::-1]) for corner in corners),
        *tile,
        [*map(cu.cuuint32_t, (1, *strides[::-1], 1))],
    )


def _encode(
    function: Any, pointer: int, sizes: Sequence[int], strides: Sequence[int], row: int, *rest: Any
) -> Any:
    made = function(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        pointer,
        [*map(cu.cuuint64_t, sizes)],
        [cu.cuuint64_t(2 * stride) for stride in strides],
        *rest,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * row}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.create_string_buffer(ctypes.string_at(check(made).getPtr(), 128), 128)
