"""Descriptions of tensors of 16-bit elements for Hopper's copy engine. Axes go innermost first."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from trtbuild.gpu.driver import check, cu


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
