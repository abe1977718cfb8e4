"""An If or a Loop, which the host steers while the tensors stay on the device."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence

import numpy as np

from trtbuild.artifact.segments import ControlSegment, Segment
from trtbuild.errors import InputError
from trtbuild.gpu.arrays import DeviceArray
from trtbuild.runtime.steps import Call, HostSizes, Stage
from trtbuild.runtime.tensors import Tensors
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.ranges import Shape, format_shape

_ROW = "\0row"
"""Where a row that the host made waits to be copied. It is no tensor's name."""


class ControlStage:
    def __init__(
        self,
        segment: ControlSegment,
        data: bytes,
        inner: Sequence[Segment],
        bodies: Sequence[Sequence[Stage]],
        tensors: Tensors,
    ) -> None:
        """Take the loaded stages of each body, and all the segments `inner` to it."""
        self._segment, self._bodies, self._tensors = segment, bodies, tensors
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            self._constants = {int(index): arrays[index] for index in arrays}
        self._known = HostSizes(segment.shape_values)
        self._rows = HostSizes(segment.empty_rows or [])
        self._made = [spec.name for each in (segment, *inner) for spec in each.outputs or ()]

    @property
    def graphs(self) -> int:
        return sum(stage.graphs for body in self._bodies for stage in body)

    def close(self) -> None:
        for stage in itertools.chain(*self._bodies):
            stage.close()

    def run(self, call: Call) -> None:
        self._tensors.fetch(self._known.contents_read, call)
        numbers = [self._number(n, known, call) for n, known in enumerate(self._known.at(call))]
        if self._segment.kind == "branch":
            self._run_body(0 if numbers[0] else 1, call)
        else:
            self._loop(numbers[0], numbers[1] != 0, call)

    def _number(self, index: int, known: list[int], call: Call) -> int | None:
        if known or not (name := self._segment.operands[index].name):
            return known[0] if known else None
        self._tensors.fetch([name], call)
        return int(call.contents[name].item())

    def _run_body(self, number: int, call: Call) -> None:
        for name in self._made:  # An earlier iteration may have left them on the host.
            call.contents.pop(name, None)
        for stage in self._bodies[number]:
            stage.run(call)

    def _loop(self, count: int | None, goes_on: bool, call: Call) -> None:
        tensors, (body,), outputs = self._tensors, self._segment.bodies, self._segment.outputs or []
        counter, flag, *states = (spec.name for spec in body.inputs)
        more, *results = body.outputs
        scans = list(zip(outputs[len(states) :], results[len(states) :], strict=True))
        for index, (state, first) in enumerate(
            zip(states, self._segment.operands[2:], strict=True), 2
        ):
            given = self._constants.get(index)
            tensors.give(state, tensors.get(first.name, call) if given is None else given, call)
        tensors.give(flag, np.ones(body.inputs[1].static_shape() or (), bool), call)
        rows, done = dict[str, Shape](), 0
        while goes_on and (count is None or done < count):
            tensors.give(
                counter, np.full(body.inputs[0].static_shape() or (), done, np.int64), call
            )
            self._run_body(0, call)
            for spec, row in scans:
                self._append(spec.name, tensors.get(row, call), done, rows)
            for state, result in zip(states, results, strict=False):
                tensors.give(state, tensors.get(result, call), call)
            tensors.fetch([more] if more else [], call)
            goes_on, done = not more or bool(call.contents[more]), done + 1
        for spec, state in zip(outputs, states, strict=False):
            tensors.give(spec.name, tensors.get(state, call), call)
        for (spec, _), empty in zip(scans, self._rows.at(call), strict=True):
            call.contents.pop(spec.name, None)
            call.shapes[spec.name] = (done, *rows.get(spec.name, empty))
            tensors.memory.reserve(spec.name, 0)

    def _append(
        self, name: str, row: Array | DeviceArray, index: int, rows: dict[str, Shape]
    ) -> None:
        memory = self._tensors.memory
        if rows.setdefault(name, row.shape) != row.shape:
            raise InputError(
                f"the rows of {name} differ in shape",
                f"{format_shape(rows[name])}, and then {format_shape(row.shape)}",
                hint="a Loop's scan output keeps its shape; check the model on this input",
            )
        if not isinstance(row, DeviceArray):
            memory.put(_ROW, row)
            row = memory.view(_ROW, row.shape, row.dtype)
        target = memory.reserve(name, (index + 1) * row.nbytes).pointer
        memory.stream.copy(target + index * row.nbytes, row.pointer, row.nbytes)
