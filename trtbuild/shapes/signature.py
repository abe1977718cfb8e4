"""The declared name, type and dims of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from trtbuild.errors import InputError, suggest
from trtbuild.shapes.ranges import Shape, format_shape

Axis = tuple[str, int]
"""An input's name and the index of one of its axes."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None = None
    """Sizes, and names for the dynamic axes; axes with one name are equal. None: any rank."""

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {self.dtype}[{dims}]"

    def static_shape(self) -> Shape | None:
        if self.shape is None or any(isinstance(dim, str) for dim in self.shape):
            return None
        return tuple(map(int, self.shape))

    def check(self, shape: Sequence[int], source: str) -> None:
        """Refuse a shape with the wrong rank, or the wrong size on a fixed axis."""
        if self.shape is None:
            return
        if len(shape) != len(self.shape):
            fault = f"it has {len(shape)} axes, and the model takes {len(self.shape)}"
        else:
            for axis, (size, dim) in enumerate(zip(shape, self.shape, strict=True)):
                if size != dim and isinstance(dim, int):
                    fault = f"axis {axis} is {size}, and the model fixes it at {dim}"
                    break
            else:
                return
        raise InputError(
            f"{source}: {self.name} cannot be {format_shape(shape)}",
            fault,
            hint=f"the model takes {self}",
        )


def check_names(names: Iterable[str], inputs: Sequence[TensorSpec], source: str) -> None:
    known = [spec.name for spec in inputs]
    for name in names:
        if name not in known:
            raise InputError(
                f"{source}: the model has no input '{name}'", hint=suggest(str(name), known)
            )


def dynamic_axes(inputs: Iterable[TensorSpec]) -> dict[str, list[Axis]]:
    """Return the axes that bear each dim's name."""
    groups: dict[str, list[Axis]] = {}
    for spec in inputs:
        for index, dim in enumerate(spec.shape or ()):
            if isinstance(dim, str):
                groups.setdefault(dim, []).append((spec.name, index))
    return groups


def check_shared(inputs: Iterable[TensorSpec], shapes: Mapping[str, Shape], source: str) -> None:
    """Refuse shapes that give one named dim two sizes."""
    for dim, axes in dynamic_axes(inputs).items():
        sizes = {(name, index): shapes[name][index] for name, index in axes if name in shapes}
        if len(set(sizes.values())) > 1:
            raise InputError(
                f"{source}: the axes named '{dim}' disagree",
                *(f"axis {index} of {name} is {size}" for (name, index), size in sizes.items()),
                hint="axes that share a name must have the same size",
            )
