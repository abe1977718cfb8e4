"""Follow the views around a recurrent layer, which its kernel reads and writes through."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from trtbuild.compiler.analysis.matching import VIEWS, inputs_of, users
from trtbuild.model.structure import is_named, op
from trtbuild.plugins.spec import Dims


class View(NamedTuple):
    """A tensor that holds a layer's Y."""

    value: ir.Value
    axes: tuple[str, ...]
    """Each is `t`, `b`, `d` or `h`. Without `d`, the directions are side by side in `h`."""

    @property
    def is_joined(self) -> bool:
        """Whether it is our operator's y, or is so but for splitting the last axis."""
        return self.axes[2:] in (("h",), ("d", "h"))


def unswapped(x: ir.Value, spared: Collection[str]) -> tuple[ir.Value, bool]:
    """Return what `x` is made from by swapping time and batch, and whether they end up swapped."""
    is_swapped = False
    while (node := x.producer()) and op(node) == "Transpose" and not is_named([x], spared):
        if tuple(node.attributes.get_ints("perm", ())) != (1, 0, 2):
            break
        x, is_swapped = inputs_of(node)[0], not is_swapped
    return x, is_swapped


def views_of(first: View, dims: Mapping[ir.Value, Dims], spared: Collection[str]) -> Iterator[View]:
    """Yield it, and then each view of the one before, for as long as the axes can be followed."""
    view: View | None = first
    while view:
        yield view
        nodes = [n for n in users(view.value) if op(n) in VIEWS and n.graph is first.value.graph]
        following = (_after(view, n, dims) for n in nodes if not is_named(n.outputs, spared))
        view = next(filter(None, following), None)


def _after(view: View, node: ir.Node, dims: Mapping[ir.Value, Dims]) -> View | None:
    (result,), axes = node.outputs, view.axes
    if op(node) == "Transpose":
        order = node.attributes.get_ints("perm", range(len(axes))[::-1])
        return View(result, tuple(axes[axis] for axis in order))
    if view.value not in dims or result not in dims:
        return None
    if dims[result] == dims[view.value]:
        return View(result, axes)
    sizes = dict(zip(axes, dims[view.value], strict=True))
    if "d" not in sizes or (sizes["d"] != 1 and "dh" not in "".join(axes)):
        return None
    sizes["h"] = sizes["h"] * sizes.pop("d")
    return View(result, tuple(sizes)) if tuple(sizes.values()) == dims[result] else None
