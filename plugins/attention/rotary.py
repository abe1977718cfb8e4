from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from trtbuild.plugins.arguments import Address, struct
from trtbuild.plugins.attention.attention import LARGEST_HEAD
from trtbuild.plugins.attention.heads import Strided, are_runs, as_heads, is_an_order, sizes_of
from trtbuild.plugins.compiler import Program
from trtbuild.plugins.launch import Launcher
from trtbuild.plugins.spec import ALL_FLOATS, Dims, DType, Operator, Tensors, may_equal
from trtbuild.shapes.feeds import Array

NORMS = ("none", "rms", "layer")
_BATCH = 4


@dataclass(frozen=True)
class Rotary(Operator):
    """Norms and rotary embeddings, from q, k, [cos, sin], [weights] to q and k as [B, S, H, D]."""

    layout: str = "bshd,bshd"
    heads: tuple[int, ...] = ()
    """These two are as in `Attention`."""
    width: int = 0
    """How many of a head's first columns turn. Unless it is 0, cos and sin are given, each
    [B or 1, S or 1, width], or half as wide to have one entry for a pair of columns."""
    interleaved: bool = False
    """Whether a column turns with its neighbour, or with the one `width / 2` away."""
    norm: str = "none"
    """`rms` or `layer` normalises each head first, with FP32 weights [q or k, scale or bias, D]."""
    epsilon: float = 1e-5

    family = "attention"
    output_count = 2

    def __post_init__(self) -> None:
        orders = self.layout.split(",")
        is_valid = all(map(is_an_order, orders))
        self.require(is_valid and len(orders) == 2, "a layout such as bshd,bshd")
        self.require(are_runs(self.heads, 2), "a first head and a count for each input")
        self.require(self.width >= 0 and self.width % 2 == 0, "an even width")
        self.require(self.norm in NORMS, f"a norm in {NORMS}")

    @property
    def _tables(self) -> slice:
        return slice(2, 4 if self.width else 2)

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        return range(self._tables.stop)

    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        count = self._tables.stop + (self.norm != "none")
        self.require(len(dtypes) == count, f"{count} inputs")
        self.require(all(x.name in ALL_FLOATS for x in dtypes), f"one of {', '.join(ALL_FLOATS)}")
        self.require(dtypes[0] == dtypes[1], "q and k of one type")
        self.require(len(set(dtypes[self._tables])) <= 1, "cos and sin of one type")
        self.require(self.norm == "none" or dtypes[-1] == np.float32, "weights in float32")
        return [dtypes[0]] * 2

    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        found: list[Dims] = []
        for n, order in enumerate(self.layout.split(",")):
            run = self.heads[2 * n : 2 * n + 2]
            batch, heads, rows, size = sizes_of(self, shapes, n, order, run)
            fits = not isinstance(size, int) or (size % 8 == 0 < size <= LARGEST_HEAD)
            fits &= may_equal(size, shapes[0][-1])
            self.require(fits, f"one head size, a multiple of 8 up to {LARGEST_HEAD}")
            self.require(not isinstance(size, int) or self.width <= size, "a width within a head")
            for table in shapes[self._tables]:
                pairs = zip(table, (batch, rows), strict=False)
                fits = len(table) == 3 and all(a == 1 or may_equal(a, b) for a, b in pairs)
                fits = fits and any(may_equal(table[2], self.width // n) for n in (1, 2))
                fits = fits and may_equal(table[2], shapes[2][2])
                self.require(fits, "cos and sin of [B or 1, S or 1, width or half of it]")
            if self.norm != "none":
                fits = len(shapes[-1]) == 3 and all(map(may_equal, shapes[-1], (2, 2, size)))
                self.require(fits, "weights of [2, 2, D]")
            found.append((batch, rows, heads, size))
        return found

    def reference(self, *inputs: Array) -> list[Array]:
        results, columns, half = [], np.arange(self.width), self.width // 2
        partners = columns ^ 1 if self.interleaved else np.roll(columns, half)
        pairs = columns // 2 if self.interleaved else np.minimum(columns, partners)
        for n, order in enumerate(self.layout.split(",")):
            x = as_heads(inputs[n], order, n, self.heads[2 * n : 2 * n + 2]).swapaxes(1, 2)
            x = x.astype(np.float32, order="C")
            if self.norm != "none":
                x -= x.mean(3, keepdims=True) if self.norm == "layer" else 0
                x /= np.sqrt((x * x).mean(3, keepdims=True) + np.float32(self.epsilon))
                x = x * inputs[-1][n, 0] + inputs[-1][n, 1]
            if self.width:
                entries = pairs if inputs[2].shape[2] == half else columns
                cos, sin = (t[:, :, None, entries].astype(x.dtype) for t in inputs[self._tables])
                turned = x[..., partners] * np.where(partners > columns, -sin, sin)
                x[..., columns] = x[..., columns] * cos + turned
            results.append(x.astype(inputs[0].dtype))
        return results

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        size = int(inputs[0].shape[-1])
        return Program.of(
            "attention/rotary.cu",
            T=inputs[0].dtype,
            ANGLE=inputs[2 if self.width else 0].dtype,
            D=size,
            LANES=1 << (size // 8 - 1).bit_length(),
            BATCH=_BATCH,
            WIDTH=self.width,
            HALVED=bool(self.width) and inputs[2].shape[2] != self.width,
            INTERLEAVED=self.interleaved,
            NORM=NORMS.index(self.norm),
        )

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        given, sides, blocks = gpu.program.constants, [], []
        for n, order in enumerate(self.layout.split(",")):
            x = Strided.of(inputs[n], order, n, self.heads[2 * n : 2 * n + 2])
            batch, heads, rows, _ = x.sizes
            sides.append(struct(Address(x.pointer), outputs[n], *x.strides[:3], heads, batch, rows))
            blocks.append(-(-batch * rows * -(-heads // given["BATCH"]) * given["LANES"] // 128))
        tables = [
            struct(x, x.shape[1] * x.shape[2] * (x.shape[0] > 1), x.shape[2] * (x.shape[1] > 1))
            for x in inputs[self._tables]
        ] or [struct(None, 0, 0)] * 2
        rest = inputs[-1], float(self.epsilon), blocks[0]
        gpu("rotate", blocks[0] + blocks[1], 128, *sides, *tables, *rest, pdl=True)

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        def noise(dtype: str, *shapes: Sequence[int]) -> list[Array]:
            return [random.standard_normal(shape).astype(dtype) for shape in shapes]

        packed, tables = noise("float16", (3, 19, 10, 128)), noise("float16", *[(1, 19, 128)] * 2)
        weights = noise("float32", (2, 2, 128))
        yield cls(heads=(0, 6, 6, 2), width=128, norm="rms"), [*packed * 2, *tables, *weights]
        apart = noise("bfloat16", (2, 5, 7, 80), (2, 7, 1, 3, 80))
        rest = noise("float32", (2, 7, 10), (2, 7, 10), (2, 2, 80))
        yield cls("bhsd,bsh3d", width=20, norm="layer"), [*apart, *rest]
        shapes = (1, 33, 3, 40), (1, 33, 3, 40), (1, 33, 16), (1, 33, 16)
        yield cls(width=32, interleaved=True), noise("float32", *shapes)
