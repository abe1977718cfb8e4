"""What a rewrite tells the precision policy about the tensors that it makes."""

from __future__ import annotations

import onnx_ir as ir

_PINNED, _HIDES = "trtbuild.pinned", "trtbuild.hides"

FP16_FILL = -(2.0**15)
"""Stands in FP16 for a mask's constant. It is twice as large as any score that is left in FP16."""


def pin(value: ir.Value) -> ir.Value:
    """Keep the node that makes it in FP32, as part of a mask."""
    value.meta[_PINNED] = True
    return value


def is_pinned(value: ir.Value) -> bool:
    return _PINNED in value.meta


def hiding(value: ir.Value) -> ir.Value:
    """Say that its large elements only hide scores, so that a downcast may saturate them."""
    value.meta[_HIDES] = True
    return value


def is_hiding(value: ir.Value) -> bool:
    return _HIDES in value.meta
