"""Estimate whether a kernel of ours repays cutting a bundle's plan around it."""

from __future__ import annotations

import math
from collections.abc import Collection

import onnx_ir as ir

from trtbuild.compiler.unit import Unit


def elements(unit: Unit, value: ir.Value) -> int:
    """Return a tensor's size at opt, with 1 for a dim that is not known."""
    sizes = unit.shapes
    return math.prod(sizes.at(sizes.dims.get(value, ()), unit.profile, lambda _: 1))


def repays(unit: Unit, nodes: Collection[ir.Node], saves: float = 0.0) -> bool:
    """Return whether ours should replace those nodes, if it takes `saves` µs less than TensorRT."""
    return unit.policy.estimates and saves >= 0
