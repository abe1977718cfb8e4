"""Run an If or a Loop on the CPU, one body at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from trtbuild.cpu.ort import RunError
from trtbuild.model.bodies import bodies, body_model
from trtbuild.model.structure import constant, describe, input_at, name_of, op
from trtbuild.shapes.feeds import Array, Feed

Part = Callable[[Mapping[str, Array], float | None], Feed]
"""Takes all the tensors so far and a deadline, and returns further ones."""


class Control:
    def __init__(self, model: ir.Model, node: ir.Node, start: Callable[[ir.Model], Part]) -> None:
        """Load each of the node's bodies, as a model, with `start`."""
        self._node, self._graphs = node, bodies(node)
        self._bodies = []
        for graph in self._graphs:
            body, given = body_model(model, graph)
            for value in (*body.graph.inputs, *body.graph.outputs):
                value.shape = value.shape if value.shape == ir.Shape([]) else None
            self._bodies.append(([*given], [*map(name_of, body.graph.outputs)], start(body)))

    def __call__(self, known: Mapping[str, Array], deadline: float | None) -> Feed:
        if op(self._node) == "If":
            results = self._run(0 if self._input(0, known) else 1, known, deadline)
        else:
            results = self._loop(known, deadline)
        return dict(zip(map(name_of, self._node.outputs), results, strict=True))

    def _input(self, index: int, known: Mapping[str, Array]) -> Array | None:
        value = input_at(self._node, index)
        return known[name_of(value)] if value and value.name in known else constant(value)

    def _run(self, number: int, known: Mapping[str, Array], deadline: float | None) -> list[Array]:
        inputs, outputs, run = self._bodies[number]
        results = run({name: known[name] for name in inputs}, deadline)
        return [results[name] for name in outputs]

    def _loop(self, known: Mapping[str, Array], deadline: float | None) -> list[Array]:
        (body,), count, first = self._graphs, self._input(0, known), self._input(1, known)
        states = [np.asarray(self._input(n, known)) for n in range(2, len(self._node.inputs))]
        goes_on, scanned = first is None or bool(first), body.outputs[1 + len(states) :]
        rows: list[list[Array]] = [[] for _ in scanned]
        for step in itertools.count() if count is None else range(count.item()):
            if not goes_on:
                break
            flags = np.array(step, np.int64), np.array(True)
            own = [
                x.reshape([1] * len(v.shape or ()))
                for v, x in zip(body.inputs, flags, strict=False)
            ]
            fed = dict(zip(map(name_of, body.inputs), (*own, *states), strict=True))
            more, *results = self._run(0, {**known, **fed}, deadline)
            goes_on, states = bool(more), results[: len(states)]
            for row, result in zip(rows, results[len(states) :], strict=True):
                row.append(result)
        return [*states, *map(self._stacked, scanned, rows)]

    def _stacked(self, value: ir.Value, rows: list[Array]) -> Array:
        if len({row.shape for row in rows}) > 1:
            raise RunError(
                "the model does not run", f"{describe(self._node)}: {value.name} changes its shape"
            )
        dims = [dim if isinstance(dim, int) else 0 for dim in value.shape or ()]
        return (
            np.stack(rows)
            if rows
            else np.empty((0, *dims), (value.dtype or ir.DataType.FLOAT).numpy())
        )
