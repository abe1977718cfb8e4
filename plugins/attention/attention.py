from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import Address, struct
from trtbuild.plugins.attention import tiling
from trtbuild.plugins.attention.heads import (
    AXES,
    Strided,
    are_runs,
    as_heads,
    is_an_order,
    sizes_of,
)
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.levels import LEVELS, number_of_levels, quantised
from trtbuild.plugins.spec import Dims, DType, Operator, Tensor, Tensors, may_equal, may_match
from trtbuild.shapes.feeds import Array

TYPES = ("float16", "bfloat16", "float32")
MASKS = ("none", "add", "replace", "bias")
LARGEST_HEAD = 256
SWALLOWS = -5e8
"""Adding a score to this, or to less, leaves it as it is in FP32, and hides that key."""
_FAR = 1 << 30


@dataclass(frozen=True)
class Attention(Operator):
    """Fused attention, from (q, k, v) or (qkv), [mask], [padding], [factors] to [B, S, H * D].

    Keys and values may have fewer heads than queries, by a whole factor, and a batch of 1.
    """

    scale: float = 1.0
    layout: str = "bshd,bshd,bshd"
    """Each input's axes: batch, sequence, head, and last the head's columns. One input with a
    further axis `3`, as in `bs3hd`, holds all three. Any of three inputs may have it too."""
    mask: str = "none"
    """An input that broadcasts to [B, H, queries, keys]. `add` adds it to the scaled scores, and
    `replace` takes it for the score wherever it is not 0. `bias` is `add` for a mask that may be
    downcast along with q."""
    causal: bool = False
    """Whether query n sees only keys 0 to n."""
    zero_empty_rows: bool = False
    """Whether a row whose scores are all -inf gives 0, and not NaN."""
    left_window: int = -1
    right_window: int = -1
    """How many keys before and after its own a query sees, or -1 for all."""
    bottom_right: bool = False
    """Whether the last query's own key is the last key, as after a cache, or query n's is key n."""
    padded: bool = False
    """Whether there is a further input, in FP32, that broadcasts to [B, H, 1, keys] and is added
    to the scores. With `causal` or a window it has a second row, which replaces the scores of the
    keys that a query does not see."""
    heads: tuple[int, ...] = ()
    """For each of three inputs, the first head to read and how many. By default it reads all.
    So q, k and v may lie side by side in one tensor, with fewer heads for keys than for queries."""
    levels: str = ""
    """An 8-bit type for the result, which is first multiplied by a last input, FP32 [H * D]."""

    family = "attention"

    def __post_init__(self) -> None:
        orders = self.layout.split(",")
        is_whole = len(orders) == 3 or (len(orders) == 1 and "3" in self.layout)
        is_valid = is_whole and all(map(is_an_order, orders))
        self.require(is_valid, "a layout such as bshd,bshd,bshd or bs3hd")
        self.require(
            self.mask in MASKS and self.scale > 0, f"a scale above 0, and a mask in {MASKS}"
        )
        self.require(min(self.left_window, self.right_window) >= -1, "windows of -1 or more")
        self.require(are_runs(self.heads, len(orders)), "a first head and a count for each input")
        self.require(self.levels in ("", *LEVELS), f"levels in {(*LEVELS,)}")

    @property
    def _is_banded(self) -> bool:
        return self.causal or max(self.left_window, self.right_window) >= 0

    def _band(self, rows: int, keys: int) -> tuple[int, int]:
        """Return the bounds on a seen key's index less its query's."""
        own, right = (keys - rows) * self.bottom_right, 0 if self.causal else self.right_window
        return (
            max(own - self.left_window, -_FAR) if self.left_window >= 0 else -_FAR,
            min(own + right, _FAR) if right >= 0 else _FAR,
        )

    @property
    def _count(self) -> int:
        return self.layout.count(",") + 1

    @property
    def _padding(self) -> int:
        """The index of that input."""
        return self._count + (self.mask != "none")

    def _operands(self) -> list[tuple[int, str]]:
        """Return which input holds each of q, k and v, and in what order."""
        return [(n % self._count, self.layout.split(",")[n % self._count]) for n in range(3)]

    def _sizes(self, shapes: Sequence[Dims]) -> list[Dims]:
        return [
            sizes_of(self, shapes, n, order, self.heads[2 * n : 2 * n + 2])
            for n, order in self._operands()
        ]

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return range(self._count + (self.mask == "bias"))

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        count = self._padding + self.padded + bool(self.levels)
        self.require(len(dtypes) == count, f"{count} inputs")
        self.require(all(dtype.name in TYPES for dtype in dtypes), f"one of {', '.join(TYPES)}")
        self.require(len(set(dtypes[: self._count])) == 1, "q, k and v of one type")
        is_wide = all(dtype == np.float32 for dtype in dtypes[self._padding :])
        self.require(is_wide, "padding in float32" + ", and factors too" * bool(self.levels))
        return [LEVELS.get(self.levels, dtypes[0])]

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        (batch, heads, rows, size), k, v = self._sizes(shapes)
        agree = all(map(may_equal, (*k, k[3]), (*v, size))) and (
            k[0] == 1 or may_equal(k[0], batch)
        )
        self.require(agree, "k and v of one shape, with the batch and head size of q")
        if isinstance(heads, int) and isinstance(k[1], int):
            self.require(k[1] and heads % k[1] == 0, "a whole number of heads for each key head")
        if isinstance(size, int):
            self.require(0 < size <= LARGEST_HEAD, f"a head size of at most {LARGEST_HEAD}")
        if self.mask != "none":
            fits = _broadcasts(shapes[self._count], (batch, heads, rows, k[2]))
            self.require(fits, "a mask of rank 4 that broadcasts to [B, H, queries, keys]")
        if self.padded:
            lines = 1 + self._is_banded
            fits = _broadcasts(shapes[self._padding], (batch, heads, lines, k[2]))
            fits = fits and may_equal(shapes[self._padding][2], lines)
            self.require(fits, f"padding of rank 4 that broadcasts to [B, H, {lines}, keys]")
        if self.levels:
            self.require(may_match(shapes[-1], [heads * size]), "factors of [H * D]")
        return [(batch, rows, heads * size)]

    def unpack(self, inputs: Sequence[Array]) -> list[Array]:
        """Return q, k and v as [B, H, S, D]."""
        return [
            as_heads(inputs[n], order, role, self.heads[2 * n : 2 * n + 2])
            for role, (n, order) in enumerate(self._operands())
        ]

    def reference(self, *inputs: Array) -> list[Array]:
        q, k, v = self.unpack([x.astype(np.float32) for x in inputs[: self._count]])
        (batch, heads, rows, size), keys = q.shape, k.shape[2]
        out = np.zeros((batch, rows, heads, size), np.float32)
        low, high = self._band(rows, keys)
        distances = np.arange(keys) - np.arange(rows)[:, None]
        is_seen = (low <= distances) & (distances <= high)
        for head in range(heads if keys else 0):
            shared = head * k.shape[1] // heads
            scores = q[:, head] @ k[:, shared].swapaxes(1, 2) * np.float32(self.scale)
            if self.mask != "none":
                mask = inputs[self._count][:, head % inputs[self._count].shape[1]]
                upcast = mask.astype(np.float32)
                rounded = np.where(
                    abs(upcast) < 1024, scores + upcast, (scores + upcast).astype(mask.dtype)
                )
                scores = (
                    np.where(upcast != 0, upcast, scores) if self.mask == "replace" else rounded
                )
            if self.padded:
                padding = inputs[self._padding][:, head % inputs[self._padding].shape[1]]
                scores = np.where(is_seen, scores + padding[:, :1], padding[:, -1:])
            elif self._is_banded:
                scores = np.where(is_seen, scores, -np.inf)
            peak = scores.max(2, keepdims=True)
            weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
            total = weights.sum(2, keepdims=True)
            total[total == 0] = 1 if self.zero_empty_rows else np.nan
            out[:, :, head] = weights @ v[:, shared] / total
        y = out.reshape(batch, rows, heads * size)
        if self.levels:
            return [quantised(y * inputs[-1], self.levels)]
        return [y.astype(inputs[0].dtype)]

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        return self.variants(inputs, outputs, Device(75, 1))[0]

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        q, k, _ = self._strided(inputs)
        has_mask = self.mask != "none"
        return tiling.programs(
            device,
            q.sizes,
            k.sizes,
            not self.padded or inputs[self._padding].shape[1] == 1,
            T=inputs[0].dtype,
            BIAS=inputs[self._count].dtype if has_mask else np.dtype(np.float32),
            MASK=MASKS.index("add" if self.mask == "bias" else self.mask),
            BIAS_HAS_ROWS=has_mask and inputs[self._count].shape[2] > 1,
            BIAS_HAS_COLUMNS=has_mask and inputs[self._count].shape[3] == k.sizes[2],
            BANDED=self._is_banded,
            WINDOWED=self.left_window >= 0,
            PADDED=self.padded,
            LEVELS=number_of_levels(self.levels),
            ZERO_EMPTY_ROWS=self.zero_empty_rows,
        )

    def _strided(self, inputs: Tensors) -> list[Strided]:
        return [
            Strided.of(inputs[n], order, role, self.heads[2 * n : 2 * n + 2])
            for role, (n, order) in enumerate(self._operands())
        ]

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        size = inputs[0].shape[-1]
        return [tiling.MOST_PARTS * 16 * (size + 12) * 4] if inputs[0].dtype.itemsize == 2 else []

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        (q, k, v), (out,) = self._strided(inputs), outputs
        (batch, heads, rows, size), keys = q.sizes, k.sizes[2]
        if not keys or not out.size:
            return gpu.zero(out.pointer, out.nbytes)
        mask = q if self.mask == "none" else Strided.of(inputs[self._count], AXES)
        padding = Strided.of(inputs[self._padding], AXES) if self.padded else q
        counts = batch, heads, heads // k.sizes[1], rows, keys, *self._band(rows, keys)
        tensors = (x.struct() for x in (q, k, v, mask, padding))
        problem = struct(*tensors, inputs[-1], out, *counts, float(self.scale))
        given = gpu.program.constants
        if "WARPS" in given:
            shared_rows = heads // k.sizes[1] * rows
            groups = batch * k.sizes[1] * -(-shared_rows // 16)
            splits = tiling.splits(gpu.processors, groups, keys)
            arguments, threads = (problem, Address(scratch[0]), splits), 32 * given["WARPS"]
            gpu("attend", groups * splits, threads, *arguments, shared=given["shared"], pdl=True)
            if splits > 1:
                gpu("combine", (groups, min(shared_rows, 16)), 512, *arguments, pdl=True)
            return None
        blocks = batch * (heads // given.get("HEADS", 1)) * -(-rows // given["queries"])
        if "GROUPS" not in given:
            return gpu("attend", blocks, 128, problem, shared=given.get("shared", 0))
        o = Strided.of(Tensor((batch, rows, heads, size), out.dtype, out.pointer), "bshd")
        o = q if self.levels else o  # Levels are stored without TMA.
        maps = [
            gpu.tensor_map(
                x.pointer,
                [x.sizes[axis] for axis in (3, 2, 1, 0)],
                [x.strides[axis] for axis in (2, 1, 0)],
                (given["COLUMNS"], tile, 1, 1),
            )
            for x, tile in ((q, 64), (k, given["KEYS"]), (v, given["KEYS"]), (o, 16))
        ]
        threads, cluster = 128 * (given["GROUPS"] + given["persistent"]), 1 + given["PAIRED"]
        if given["persistent"]:
            blocks = cluster * min(blocks, max(gpu.processors // cluster, 1))
        return gpu(
            "attend",
            blocks,
            threads,
            problem,
            *maps,
            shared=given["shared"],
            pdl=True,
            cluster=cluster,
        )

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        def noise(dtype: str, *shape: int) -> Array:
            return random.standard_normal(shape).astype(dtype)

        def qkv(dtype: str, q: Sequence[int], k: Sequence[int]) -> list[Array]:
            return [noise(dtype, *shape) for shape in (q, k, k)]

        padding = np.where(np.arange(141) < [[[[141]]], [[[0]]], [[[19]]]], 0, -1e30)
        yield cls(0.125, "bs3hd"), [noise("float16", 2, 197, 3, 3, 64)]
        yield cls(0.2, "bs3hd", "add"), [noise("float16", 3, 141, 3, 2, 32), padding.astype("f")]
        yield cls(0.1, causal=True), qkv("bfloat16", (1, 333, 4, 128), (1, 333, 2, 128))
        cross = qkv("float16", (2, 3, 77, 80), (2, 3, 401, 80))
        yield cls(0.1, "bhsd,bhsd,bhsd", "add"), [*cross, noise("float16", 1, 3, 77, 401)]
        hidden = np.where(padding, -np.inf, 0).astype("f")
        yield cls(0.3, "bsh3d", "add", False, True), [noise("float16", 3, 141, 2, 3, 15), hidden]
        filled = np.where(padding, -1e4, 0).astype("f")
        yield cls(0.1, "3sbhd", "replace"), [noise("float32", 3, 141, 3, 2, 96), filled]

        # Whole, padded on the right, on the left, with a hole, and with no key at all.
        keys = np.arange(300)
        kept = np.stack([keys >= 0, keys < 77, keys >= 171, keys % 50 > 3, keys < 0])[:, None, None]
        lowest = np.where(kept, 0, np.finfo("f").min).astype("f")
        both = np.concatenate([lowest, np.full_like(lowest, lowest.min())], 2)
        packed = noise("float16", 5, 300, 3, 2, 64)
        yield cls(0.125, "bs3hd", padded=True), [packed, lowest]
        bias = noise("float16", 1, 2, 300, 300)
        yield cls(0.125, "bs3hd", "bias", True, padded=True), [packed, bias, both]
        grouped = qkv("bfloat16", (5, 200, 4, 128), (5, 300, 2, 128))
        window = cls(0.1, zero_empty_rows=True, left_window=70, right_window=9, bottom_right=True)
        yield replace(window, padded=True), [*grouped, np.where(both, -np.inf, 0).astype("f")]
        yield window, qkv("float16", (2, 333, 2, 32), (1, 290, 2, 32))

        cached = qkv("float16", (5, 3, 12, 72), (5, 300, 2, 72))
        yield cls(0.1, causal=True, bottom_right=True, padded=True), [*cached, both]
        in_one = noise("bfloat16", 1, 77, 4, 200)
        in_one[:, :, 3] = np.arange(200) % 9  # Whole numbers for every key, so that none is a tie.
        factors = np.arange(400, dtype="f") % 11 - 5
        yield cls(0.1, heads=(0, 2, 2, 1, 3, 1), levels="int8"), [in_one, in_one, in_one, factors]


def _broadcasts(shape: Dims, to: Dims) -> bool:
    return len(shape) == 4 and all(
        a == 1 or may_equal(a, b) for a, b in zip(shape, to, strict=True)
    )
