"""What a session's kernels have in common: weights on the device, and programs to compile."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.artifact.segments import KernelSegment, Segment
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.gpu.driver import Buffer, check, cu
from trtbuild.shapes.feeds import Array

if TYPE_CHECKING:
    from trtbuild.plugins.compiler import Program

_ALIGNMENT = 512
_LOCAL_HEADER = struct.Struct("<26x2H")
"""A zip member's, which ends with the lengths of the two fields between it and the contents."""


class Shared:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.size = sum(segment.size for segment in segments)
        """As `Manifest.weight_bytes`."""
        kernels = {each.digest: each for each in segments if isinstance(each, KernelSegment)}
        self._room = sum(each.size + _ALIGNMENT * len(each.operands) for each in kernels.values())
        self._buffer: Buffer | None = None
        self._used = 0
        self.wanted: dict[Program, None] = {}
        self.choices: dict[object, Any] = {}
        self._files: dict[str, dict[str, DeviceArray]] = {}

    def weights(self, segment: KernelSegment, data: bytes) -> dict[int, DeviceArray]:
        """Return a segment's constants by position, uploading only those that are new."""
        if segment.digest not in self._files:
            arrays = {n: self._upload(array) for n, array in arrays_in(data).items()}
            self._files[segment.digest] = arrays
        found = dict(self._files[segment.digest])
        for position, (digest, there) in (segment.shared or {}).items():
            if there not in self._files.get(digest, ()):
                raise ValueError(f"no earlier segment holds a constant of {segment.operator}")
            found[position] = self._files[digest][there]
        if not set(found) <= set(map(str, range(len(segment.operands)))):
            raise ValueError(f"{segment.operator} has a constant that is none of its inputs")
        return {int(position): array for position, array in found.items()}

    def _upload(self, array: Array) -> DeviceArray:
        """Copy it into the one buffer for all, since each allocation can take milliseconds."""
        buffer = self._buffer = self._buffer or Buffer(self._room)
        array, pointer = np.asarray(array, order="C"), buffer.pointer + self._used
        self._used += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        if self._used > buffer.size:
            raise ValueError("a kernel's constants are larger than the manifest says")
        if array.nbytes:
            check(cu.cuMemcpyHtoD(pointer, array.ctypes.data, array.nbytes))
            check(cu.cuStreamSynchronize(0))
        return DeviceArray(pointer, array.shape, array.dtype, None, buffer)

    def close(self) -> None:
        self._buffer = None
        self._files.clear()


def arrays_in(data: bytes) -> dict[str, Array]:
    """Return views of an uncompressed .npz, which `numpy.load` would copy and check again."""
    file, arrays = io.BytesIO(data), {}
    try:
        for member in zipfile.ZipFile(file).infolist():
            skipped = _LOCAL_HEADER.unpack_from(data, member.header_offset)
            file.seek(member.header_offset + _LOCAL_HEADER.size + sum(skipped))
            np.lib.format.read_magic(file)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
            if dtype.hasobject:
                raise ValueError("a constant holds Python objects")
            array = np.ndarray(shape, dtype, data, file.tell(), order="F" if is_fortran else "C")
            arrays[member.filename.removesuffix(".npy")] = array
    except (zipfile.BadZipFile, struct.error, TypeError) as error:
        raise ValueError(f"a kernel's constants are not whole: {error}") from error
    return arrays
