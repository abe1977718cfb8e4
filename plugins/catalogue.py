"""Finds the operators: each folder here lists its own as `OPERATORS`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from trtbuild.errors import InputError
from trtbuild.plugins import FUSIONS
from trtbuild.plugins.spec import Foreign, Operator


@functools.cache
def _listed() -> list[type[Operator]]:
    modules = (importlib.import_module(f"trtbuild.plugins.{name}") for name in FUSIONS)
    return [kind for module in modules for kind in module.OPERATORS]


@functools.cache
def operators() -> dict[str, type[Operator]]:
    return {kind.name(): kind for kind in _listed() if not issubclass(kind, Foreign)}


@functools.cache
def stand_ins() -> dict[str, type[Operator]]:
    """Return the operators that stand in for other tools', by those tools' names."""
    return {kind.stands_in_for: kind for kind in _listed() if kind.stands_in_for}


def create(name: str, attributes: Mapping[str, Any]) -> Operator:
    if name not in operators():
        raise InputError(f"this trtbuild has no operator {name}", hint="upgrade trtbuild")
    return operators()[name].from_attributes(attributes)
