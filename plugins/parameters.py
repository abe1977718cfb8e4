"""A launch description's arguments, as the bytes that the CUDA driver takes."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from trtbuild.errors import InputError
from trtbuild.gpu.driver import check, cu
from trtbuild.plugins.arguments import Argument, TensorMap

_UNITS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32}


def packed(given: Argument) -> Any:
    """Return a ctypes object for an argument whose numbers are worked out."""
    match given:
        case "int32", number if not -(2**31) <= number < 2**31:
            raise InputError(f"a size of {number:,} is too large for a kernel", hint="use less")
        case "int32", number:
            return ctypes.c_int(number)
        case "float32", number:
            return ctypes.c_float(number)
        case "pointer", address:
            return ctypes.c_void_p(address)
        case "bytes", (data, alignment):
            unit = _UNITS.get(alignment, ctypes.c_uint64)
            return (unit * (len(data) // ctypes.sizeof(unit))).from_buffer_copy(data)
        case "struct", members:
            values = [*map(packed, members)]
            return _struct_type(*map(type, values))(*values)
    return _encoded(given.value)


@functools.cache
def _struct_type(*kinds: Any) -> Any:
    fields = [(f"member{number}", kind) for number, kind in enumerate(kinds)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


def _encoded(given: TensorMap) -> Any:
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
