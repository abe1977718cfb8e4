"""Encode TMA descriptors, which only the CUDA driver can do."""

from __future__ import annotations

import ctypes
from typing import Any

from trtbuild.gpu.driver import check, cu
from trtbuild.plugins.arguments import TensorMap


def encoded(given: TensorMap) -> Any:
    encode, box = cu.cuTensorMapEncodeTiled, [[*map(cu.cuuint32_t, given.tile)]]
    if given.corners:
        encode, box = cu.cuTensorMapEncodeIm2col, [*map(list, given.corners), *given.tile]  # type: ignore[list-item]
    made = encode(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(given.sizes),
        given.address,
        [*map(cu.cuuint64_t, given.sizes)],
        [cu.cuuint64_t(2 * stride) for stride in given.strides],
        *box,
        [*map(cu.cuuint32_t, given.steps)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * given.tile[0]}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.create_string_buffer(ctypes.string_at(check(made).getPtr(), 128), 128)
