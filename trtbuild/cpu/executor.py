"""Run any graph on the CPU: ONNX Runtime, with the references of our operators in between."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from trtbuild.cpu.control import Control, Part
from trtbuild.cpu.float8 import FLOAT8, retype_as_bytes
from trtbuild.cpu.ort import OrtSession, RunError
from trtbuild.cpu.rounding import reduced_types, round_each_node
from trtbuild.errors import InputError
from trtbuild.model.bodies import can_open
from trtbuild.model.edit import clone, extract
from trtbuild.model.inference import infer_types
from trtbuild.model.operators import operator_of
from trtbuild.model.structure import all_nodes, constant, describe, name_of, reads
from trtbuild.plugins.spec import Operator, Tensor, plan_outputs
from trtbuild.shapes.feeds import Array, Feed


def _holds_ours(node: ir.Node) -> bool:
    return can_open(node) and any(map(operator_of, all_nodes([node])))


class Executor:
    def __init__(
        self,
        model: ir.Model,
        *,
        literal: bool = False,
        jobs: int = 1,
        keeps_memory: bool = True,
        opens: Callable[[ir.Node], bool] = _holds_ours,
        start_body: Callable[[ir.Model], Part] | None = None,
    ) -> None:
        """Load a copy. With `literal`, ONNX Runtime neither fuses nor reorders nodes.

        An If or a Loop that `opens` accepts is run here, and `start_body` loads its bodies.
        """
        is_reduced = reduced_types(model.graph)
        is_plain = not any(map(operator_of, all_nodes(model.graph))) and not any(
            map(opens, model.graph)
        )
        if is_reduced or not is_plain:
            model = clone(model)
            infer_types(model)
        if is_reduced:
            round_each_node(model.graph)
            literal = True
        self._outputs = [name_of(value) for value in model.graph.outputs]
        start = functools.partial(OrtSession, literal=literal, jobs=jobs, keeps_memory=keeps_memory)
        start_body = start_body or (lambda body: Executor(body, literal=literal, jobs=jobs).run)
        own: dict[ir.Node, Part] = {}
        for node in () if is_plain else model.graph:
            if operator := operator_of(node):
                own[node] = _reference(node, operator)
            elif opens(node):
                own[node] = Control(model, node, start_body)
        self._parts = _split(model, start, own) if own else [start(model).run]

    def run(self, feed: Mapping[str, Array], deadline: float | None = None) -> Feed:
        """Raise TimeoutError between two nodes once `time.monotonic()` is past `deadline`."""
        known = dict(feed)
        for part in self._parts:
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError
            known |= part(known, deadline)
        return {name: known[name] for name in self._outputs}


def _split(
    model: ir.Model, start: Callable[[ir.Model], OrtSession], own: Mapping[ir.Node, Part]
) -> list[Part]:
    """Split a model, with each node in the first session after the `own` parts that it needs."""
    depths: dict[ir.Value, int] = {}
    stages: dict[int, list[ir.Node]] = {0: []}
    for node in model.graph:
        depth = max((depths.get(value, 0) for value in reads(node)), default=0)
        depth += node in own  # Odd stages hold those parts, and even ones sessions.
        stages.setdefault(depth, []).append(node)
        depths.update(dict.fromkeys(node.outputs, depth + depth % 2))
    last_read = {v: depth for depth in sorted(stages) for n in stages[depth] for v in reads(n)}
    parts: list[Part] = []
    for depth, nodes in sorted(stages.items()):
        if depth % 2:
            parts += [own[node] for node in nodes]
            continue
        made = [value for node in nodes for value in node.outputs]
        ends = [v for v in made if v.is_graph_output() or last_read.get(v, 0) > depth]
        ends += [v for v in model.graph.outputs if v.is_initializer() and not depth]
        if ends:
            parts.append(_session(extract(model, nodes, ends), start))
    return parts


def _session(model: ir.Model, start: Callable[[ir.Model], OrtSession]) -> Part:
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = None
    as_bytes = retype_as_bytes(model.graph)
    session, names = start(model), [*map(name_of, model.graph.inputs)]

    def run(known: Mapping[str, Array], deadline: float | None) -> Feed:
        feed = {n: known[n].view(np.uint8) if n in as_bytes else known[n] for n in names}
        made = session.run(feed, deadline)
        return {n: x.view(FLOAT8.numpy()) if n in as_bytes else x for n, x in made.items()}

    return run


def _reference(node: ir.Node, operator: Operator) -> Part:
    inputs = [(name_of(value), constant(value)) for value in node.inputs if value is not None]

    def run(known: Mapping[str, Array], deadline: float | None) -> Feed:
        arrays = [known[name] if array is None else array for name, array in inputs]
        try:
            _check(operator, arrays)
            with np.errstate(all="ignore"):
                results = operator.reference(*arrays)
        except InputError as error:
            why = f"{describe(node)}: {next(iter(error.details), error.message)}"
            raise RunError("the model does not run", why, hint=error.hint) from error
        return dict(zip(map(name_of, node.outputs), results, strict=True))

    return run


def _check(operator: Operator, arrays: Sequence[Array]) -> None:
    split = len(arrays) - operator.shape_input_count
    tensors = [Tensor(array.shape, array.dtype) for array in arrays[:split]]
    plan_outputs(operator, tensors, [array.ravel().tolist() for array in arrays[split:]])
