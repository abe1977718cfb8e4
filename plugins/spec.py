"""What an operator declares. The graph, the CPU, plans and bundles all work from this alone."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from trtbuild.errors import InputError, suggest
from trtbuild.plugins.arguments import DType as DType
from trtbuild.plugins.arguments import Tensor as Tensor
from trtbuild.plugins.compiler import Device, Program
from trtbuild.plugins.launch import Launcher
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape
from trtbuild.shapes.symbolic import Size

_hints = functools.cache(typing.get_type_hints)
DOMAIN = "trtbuild"
Dims = Sequence[Size]
Tensors = Sequence[Tensor]

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOATS = ("float32", "float16")
ALL_FLOATS = (*FLOATS, "bfloat16")
MAX_RANK = 8


@dataclass(frozen=True)
class Operator(abc.ABC):
    """The fields of a subclass are its attributes: bool, int, float, str, or a tuple of numbers.

    Shape inputs are small integer tensors that are read on the host. They come last, and only
    `output_shapes` and `reference` see them.
    """

    family: ClassVar[str]
    """Its name in `--plugins`."""
    stands_in_for: ClassVar[str | None] = None
    """Another tool's operator, with the same inputs and outputs."""
    output_count: ClassVar[int] = 1
    shape_input_count: ClassVar[int] = 0
    row_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs whose row n alone decides row n of the outputs, so that they may be padded."""

    def __init_subclass__(cls) -> None:
        """Let it define `downcast_inputs` under that name or its old one, `narrow_inputs`."""
        if own := vars(cls).get("downcast_inputs") or vars(cls).get("narrow_inputs"):
            cls.downcast_inputs = cls.narrow_inputs = own  # type: ignore[method-assign]

    @classmethod
    def name(cls) -> str:
        """Return its name, which differs from all of ONNX's: TensorRT ignores domains."""
        return f"Trtbuild{cls.__name__}"

    @classmethod
    def folder(cls) -> str:
        return cls.__module__.split(".")[2]

    @property
    def counted(self) -> Mapping[int, int]:
        """The outputs whose first dim depends on the data, each with its count's output.

        That count is an int32 scalar, and `output_shapes` gives the dim's upper bound.
        """
        return {}

    def shape_inputs(self, inputs: int) -> range:
        return range(inputs - self.shape_input_count, inputs)

    def downcast_inputs(self, inputs: int) -> Sequence[int]:
        """Return the inputs that an FP16 build may downcast. The others stay in FP32."""
        return ()

    narrow_inputs = downcast_inputs

    @abc.abstractmethod
    def output_types(self, dtypes: Sequence[DType]) -> list[DType]:
        """Return the outputs' types, refusing through `require` what the kernel cannot take."""

    @abc.abstractmethod
    def output_shapes(self, shapes: Sequence[Dims], values: Sequence[Dims]) -> list[Dims]:
        """Return the outputs' shapes, refusing through `require` what the kernel cannot take.

        Sizes may be symbolic: use +, -, *, // and `intervals.minimum` or `maximum` on them.
        """

    @abc.abstractmethod
    def reference(self, *inputs: Array) -> list[Array]: ...

    @abc.abstractmethod
    def program(self, inputs: Tensors, outputs: Tensors) -> Program: ...

    def variants(self, inputs: Tensors, outputs: Tensors, device: Device) -> list[Program]:
        """Return the programs that can do it on `device`, the likeliest to be fastest first."""
        return [self.program(inputs, outputs)]

    def tuning_key(self, inputs: Tensors, outputs: Tensors) -> object:
        """Return a key, to have the variants timed once for all problems that share it."""
        return None

    def workspace(self, inputs: Tensors, outputs: Tensors) -> list[int]:
        """Return the bytes of each scratch buffer. None may shrink as a tensor grows."""
        return []

    @abc.abstractmethod
    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        """Put the work on the launcher's stream. It must not allocate or wait."""

    @classmethod
    @abc.abstractmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        """Yield small inputs that reach each variant. The tests compile and run them."""

    def require(self, holds: object, what: str) -> None:
        if not holds:
            raise InputError(f"{self.name()} needs {what}", hint="see docs/operators.md")

    def attributes(self) -> dict[str, Any]:
        """Return its attributes as ONNX holds them, which is without empty lists."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: int(value) if isinstance(value, bool) else value
            for name, value in values.items()
            if value != ()
        }

    @classmethod
    def attribute_types(cls) -> dict[str, Any]:
        hints = _hints(cls)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        kinds, values = cls.attribute_types(), {}
        try:
            for name, value in attributes.items():
                if name not in kinds:
                    raise InputError(
                        f"{cls.name()} has no attribute '{name}'", hint=suggest(name, kinds)
                    )
                item = next(iter(typing.get_args(kinds[name])), None)
                # Exporters write one number as a list of one, and a list of one as a number.
                listed = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
                if not item and len(listed) != 1:
                    raise ValueError(f"{name} takes one value, and has {len(listed)}")
                values[name] = tuple(map(item, listed)) if item else kinds[name](listed[0])
            return cls(**values)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{cls.name()} cannot take its attributes", str(error), hint="see docs/operators.md"
            ) from error

    @classmethod
    def from_foreign(cls, attributes: Mapping[str, Any]) -> Self:
        """Return it from the attributes of the operator that it stands in for."""
        known = cls.attribute_types()
        return cls.from_attributes({k: v for k, v in attributes.items() if k in known})

    def for_inputs(self, count: int) -> Self:
        """Return it as the operator that it stands in for behaves with that many inputs."""
        return self


@dataclass(frozen=True)
class Foreign(Operator):
    """Another tool's operator with no one kernel. It runs on the CPU until a fusion respells it."""

    def program(self, inputs: Tensors, outputs: Tensors) -> Program:
        raise TypeError(f"{self.stands_in_for} has no kernel")

    def launch(self, gpu: Launcher, inputs: Tensors, outputs: Tensors, scratch: list[int]) -> None:
        raise TypeError(f"{self.stands_in_for} has no kernel")

    @classmethod
    def name(cls) -> str:
        return cls.stands_in_for or cls.__name__

    @classmethod
    def examples(cls, random: np.random.Generator) -> Iterator[tuple[Self, list[Array]]]:
        return iter(())


def blocks(threads: int) -> int:
    """Return how many blocks of 256 hold that many threads."""
    return -(-threads // 256)


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def may_match(a: Dims, b: Dims) -> bool:
    return len(a) == len(b) and all(map(may_equal, a, b))


def may_equal(a: Size, b: Size) -> bool:
    """Return whether two sizes may be equal. Symbolic ones are checked again once known."""
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def plan_outputs(
    operator: Operator, inputs: Tensors, values: Sequence[Sequence[int]]
) -> list[Tensor]:
    dtypes = operator.output_types([tensor.dtype for tensor in inputs])
    shapes = operator.output_shapes([tensor.shape for tensor in inputs], values)
    pairs = zip(shapes, dtypes, strict=True)
    return [Tensor(typing.cast(Shape, tuple(shape)), dtype) for shape, dtype in pairs]


def scratch_offsets(sizes: Sequence[int]) -> list[int]:
    """Return where each buffer starts in one workspace, and then the size of the whole."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // 256) * 256)
    return offsets
