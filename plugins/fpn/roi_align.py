from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import Address, array, struct
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.fpn import levels
from trtbuild.plugins.fpn.levels import FORMULAS, MOST_LEVELS, NO_LEVEL, Levels
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import FLOATS, Dims, DType, Operator, Tensor, Tensors, may_equal
from trtbuild.shapes.feeds import Array

_GROUPS = 8
_MOST_STAGED = 256


@dataclass(frozen=True)
class MultiLevelRoiAlign(Operator):
    """RoIAlign of rois [R,5], as (image, x1, y1, x2, y2), over a pyramid, to [R,C,h,w].

    A box with no level, or whose image is not in the batch, gives zeros.
    """

    scales: tuple[float, ...] = ()
    """Of each level, relative to the image."""
    output_height: int = 7
    output_width: int = 7
    sampling_ratio: int = 2
    """Samples along each side of a bin. 0 takes about one for each pixel."""
    aligned: bool = False
    maximum: bool = False
    channels_last: bool = False
    roi_scale_factor: float = -1.0
    """If positive, boxes grow by this factor once their level is chosen."""
    formula: str = "torchvision"
    """One of `levels.FORMULAS`, or `areas` to use the last two attributes."""
    min_level: int = 2
    refer_level: int = 4
    refer_scale: float = 224.0
    pixel_offset: bool = False
    areas: tuple[float, ...] = ()
    level_of_negative_area: int = NO_LEVEL

    family = "fpn"
    stands_in_for = "MMCVMultiLevelRoiAlign"
    row_inputs = (0,)

    @classmethod
    def from_foreign(cls, attributes: Mapping[str, Any]) -> Self:
        strides = np.ravel(attributes.get("featmap_strides", ())).tolist()
        return replace(
            super().from_foreign(attributes),
            scales=tuple(1 / stride for stride in strides if stride),
            maximum=not np.any(attributes.get("pool_mode", 0)),
            formula="mmdeploy",
            min_level=0,
            refer_level=0,
            refer_scale=float(np.max(attributes.get("finest_scale", 56))),
        )

    def for_inputs(self, count: int) -> Self:
        """Return it without the strides that have no feature map, which MMDeploy ignores."""
        return replace(self, scales=self.scales[: count - 1])

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return range(1, inputs)

    def _levels(self) -> Levels:
        if self.formula == "areas":
            return Levels(self.areas, self.level_of_negative_area, False, self.pixel_offset)
        reference = self.refer_level, self.refer_scale, self.pixel_offset
        return levels.by_formula(self.formula, self.min_level, len(self.scales), *reference)

    def _nchw(self, shape: Sequence[Any]) -> Sequence[Any]:
        return (shape[0], shape[3], *shape[1:3]) if self.channels_last else shape

    def _shift_and_least(self) -> tuple[float, float]:
        """Return what is taken off scaled coordinates, and the least size of a scaled box."""
        if not self.aligned:
            return 0.0, 1.0
        return 0.5, 0.0 if self.formula == "mmdeploy" else -math.inf

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        count = len(dtypes) - 1
        self.require(count == len(self.scales) <= MOST_LEVELS, f"1 to {MOST_LEVELS} scaled levels")
        alike = len(set(dtypes[1:])) == 1 and all(dtype.name in FLOATS for dtype in dtypes)
        self.require(alike, "float32 or float16 inputs, and one type for all levels")
        by_area = (
            self.formula == "areas" and len(self.areas) + 1 == count > self.level_of_negative_area
        )
        self.require(by_area or self.formula in FORMULAS, "a known formula, or the levels' areas")
        return [dtypes[1]]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        rois, *maps = shapes
        self.require(len(rois) == 2 and may_equal(rois[1], 5), "rois [R,5]")
        self.require(all(len(shape) == 4 for shape in maps), "features with four axes")
        first = self._nchw(maps[0])[:2]
        agree = all(all(map(may_equal, self._nchw(shape), first)) for shape in maps)
        self.require(agree, "the same batch and channels at each level")
        self.require(min(self.output_height, self.output_width) > 0, "a positive output size")
        return [(rois[0], first[1], self.output_height, self.output_width)]

    def reference(self, *inputs: Array) -> list[Array]:
        rois, *maps = inputs
        maps = [x if self.channels_last else x.transpose(0, 2, 3, 1) for x in maps]
        boxes, bins = rois[:, 1:].astype(np.float32), (self.output_height, self.output_width)
        chosen = self._levels().of(boxes)
        if self.roi_scale_factor > 0:
            centres = (boxes[:, :2] + boxes[:, 2:]) / 2
            halves = ((boxes[:, 2:] - boxes[:, :2] + 1) * self.roi_scale_factor - 1) / 2
            boxes = np.concatenate([centres - halves, centres + halves], 1)
        pooled = np.zeros((len(rois), *bins, maps[0].shape[3]), np.float32)
        for row, (image, box, level) in enumerate(zip(rois[:, 0], boxes, chosen, strict=True)):
            if level == NO_LEVEL or not 0 <= image < len(maps[0]):
                continue
            samples = maps[level][int(image)]
            for axis, ends in enumerate((box[1::2], box[0::2])):
                samples = self._sample(samples, axis, ends * self.scales[level], bins[axis])
            if samples.size:
                grid = samples.reshape(
                    bins[0], -1, bins[1], samples.shape[1] // bins[1], samples.shape[2]
                )
                pooled[row] = grid.max((1, 3)) if self.maximum else grid.mean((1, 3))
        return [np.ascontiguousarray(pooled.transpose(0, 3, 1, 2), maps[0].dtype)]

    def _sample(self, image: Array, axis: int, ends: Array, bins: int) -> Array:
        shift, least = self._shift_and_least()
        (start, end), size = ends - shift, image.shape[axis]
        each = np.fmax(end - start, np.float32(least)) / bins
        count = max(self.sampling_ratio, 0) or (max(math.ceil(each), 0) if abs(each) < 65536 else 0)
        index, sample = np.divmod(np.arange(bins * count, dtype=np.float32), max(count, 1))
        at = index * each + start + (sample + 0.5) * (each / max(count, 1))
        inside, at = (at >= -1) & (at <= size), np.fmin(np.fmax(at, 0), size - 1)
        low = at.astype(int)
        part = at - np.floor(at)
        weights = np.stack([1 - part, part]).reshape(2, -1, *[1] * (2 - axis))
        weights *= inside.reshape(weights.shape[1:])
        before, after = image.take(low, axis), image.take(np.minimum(low + 1, size - 1), axis)
        result: Array = weights[0] * before + weights[1] * after
        return result

    def _vector(self, output: Tensor) -> int:
        whole = 16 // output.dtype.itemsize
        return 1 if output.shape[1] % whole else whole

    def _staged_and_threads(self) -> tuple[int, int]:
        staged = min(self.output_height * self.output_width, _MOST_STAGED)
        return staged, _GROUPS * math.ceil(staged / math.ceil(staged / 32))

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        staged, threads = self._staged_and_threads()
        return Program.of(
            "fpn/roi_align.cu",
            T=outputs[0].dtype,
            ROI=inputs[0].dtype,
            VECTOR=self._vector(outputs[0]),
            ROWS=self.output_height,
            COLUMNS=self.output_width,
            SAMPLES=max(self.sampling_ratio, 0),
            MAXIMUM=self.maximum,
            THREADS=threads,
            STAGED=staged,
        )

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        return [] if self.channels_last else [x.nbytes for x in inputs[1:]]

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (rois, *maps), (output,) = inputs, outputs
        if not output.size:
            return
        shapes = [self._nchw(x.shape) for x in maps]
        images, channels = shapes[0][:2]
        self.require(all(math.prod(s[1:]) < 2**31 for s in shapes), "maps below 2**31 elements")
        chunks = -(-channels // (_GROUPS * self._vector(output)))
        tiles = [0, *itertools.accumulate(-(-h * w // 64) for *_, h, w in shapes)]

        def pyramid(pointers: Sequence[int]) -> Any:
            rows = zip(pointers, shapes, self.scales, tiles, strict=False)
            given = (struct(Address(at), *s[2:], float(k), tile) for at, s, k, tile in rows)
            return array(given, MOST_LEVELS, struct(None, 0, 0, 0.0, 0))

        given = [x.pointer for x in maps]
        if not self.channels_last:
            targets = array(scratch, MOST_LEVELS)
            blocks = tiles[-1] * chunks, images
            gpu("interleave", blocks, 256, pyramid(given), targets, len(maps), channels)
        gpu(
            "pool", rois.shape[0] * chunks, self._staged_and_threads()[1], rois, output,
            pyramid(scratch or given), self._levels().as_struct(), images, channels,
            *self._shift_and_least(), self.roi_scale_factor,
        )  # fmt: skip

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        scales = (1 / 4, 1 / 8, 1 / 16, 1 / 32)
        for operator, dtype, channels in (
            (cls(scales), "float32", 36),
            (cls(scales, 14, 14, channels_last=True, formula="detectron2"), "float16", 72),
            (cls(scales, 3, 5, 0, True, formula="paddle", pixel_offset=True), "float16", 19),
            (cls(scales, 19, 17, 1, True, True, False, 1.5, "mmdeploy", 0, 0, 56), "float32", 8),
        ):
            boxes = levels.varied_boxes(random, 111)
            boxes[0, 2], boxes[1] = -50, 20  # An inverted box, and an empty one.
            rois = np.concatenate([random.integers(0, 2, (111, 1)), boxes], 1, dtype=np.float32)
            maps = [
                random.standard_normal((2, channels, int(300 * s), int(420 * s))) for s in scales
            ]
            maps = [x.transpose(0, 2, 3, 1) if operator.channels_last else x for x in maps]
            yield operator, [rois, *(x.astype(dtype) for x in maps)]
