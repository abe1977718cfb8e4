"""Run a chain's code in NumPy, with all the points of a part at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.plugins.alarms import bad_data
from trtbuild.plugins.elementwise.code import Code, Part, evaluate
from trtbuild.plugins.elementwise.operations import FLOATS, OPERATIONS, REDUCTIONS, dtype_of
from trtbuild.shapes.feeds import Array

FAULT = "an index of Gather, GatherElements or GatherND is out of range"


def interpret(code: Code, inputs: Sequence[Array], values: Sequence[int]) -> list[Array]:
    outputs = [
        np.empty([evaluate(dim, values) for dim in tensor.dims], dtype_of(tensor.dtype))
        for tensor in code.outputs
    ]
    flat = [x.ravel() for x in inputs]
    for part in code.parts:
        box = [evaluate(extent, values) for extent in part.extents]
        stored = [size if part.stores_loop or n != part.loop else 1 for n, size in enumerate(box)]
        if 0 not in stored:
            with np.errstate(all="ignore"):
                results = _run(part, box, flat, [evaluate(size, values) for size in code.sizes])
                for output, step in part.stores:
                    outputs[output].reshape(stored)[...] = results[step]
    return outputs


def _run(part: Part, box: list[int], inputs: list[Array], sizes: list[int]) -> dict[int, Array]:
    last_read = {operand: n for n, step in enumerate(part.steps) for operand in step.operands}
    last_read |= {step: len(part.steps) for _, step in part.stores}
    axes, results = np.indices(box, np.int32, sparse=True), dict[int, Array]()
    for place, step in enumerate(part.steps):
        given = [results[operand] for operand in step.operands]
        match step.op:
            case "Axis":
                result = axes[step.number]
            case "Size":
                result = np.array(sizes[step.number])
            case "Constant" if step.dtype in FLOATS:
                result = np.array(step.number, np.uint32).view(np.float32)
            case "Constant":
                result = np.array(step.number)
            case "Load":
                x = inputs[step.number]
                result = x.take(given[0], mode="clip") if x.size else np.array(0)
            case "Check":
                if not (result := given[0]).all():
                    raise bad_data(FAULT)
            case "Cast":
                result = given[0].astype(dtype_of(step.dtype))
            case name if name in REDUCTIONS:
                x = np.broadcast_arrays(given[0], axes[part.loop])[0]
                fold: Any = OPERATIONS[name].function
                result = fold.reduce(x, part.loop, keepdims=True, initial=_start(name, x))
            case name:
                result = OPERATIONS[name].function(*given)
        results[place] = np.asarray(result).astype(step.result, copy=False)
        for operand in {*step.operands}:
            if last_read[operand] == place:
                del results[operand]
    return results


def _start(reduction: str, x: Array) -> float:
    """Return what a reduction of nothing gives."""
    limits = None if x.dtype.kind == "f" else np.iinfo(x.dtype)
    least, most = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return {"ReduceSum": 0, "ReduceMax": least, "ReduceMin": most}[reduction]
