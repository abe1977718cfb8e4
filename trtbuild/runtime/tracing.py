"""The tensors between a plan's kernels, seen without changing what TensorRT fuses.

The plan must have been built with `Recipe.traced`.
"""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbuild.backend.layers import onnx_nodes
from trtbuild.gpu.dlpack import unwrap
from trtbuild.gpu.driver import Stream
from trtbuild.plugins.dtypes import numpy_name
from trtbuild.shapes.feeds import Array

_PACKED = ("INT4", "FP4")


@dataclass(frozen=True)
class Layer:
    """One of TensorRT's layers, which is mostly one kernel."""

    name: str
    nodes: tuple[str, ...]
    """The ONNX nodes that it does; or if it only moves data, those that made the data."""


Trace = Callable[[Layer, Array], None]
"""Is given each layer's results, in the order in which they are made."""


def read_layers(information: str) -> dict[str, list[Layer]]:
    """Return the layers that write each tensor, in order, from the inspector's JSON.

    There are several if each writes its part of a concatenation.
    """
    writers: dict[str, list[Layer]] = {}
    for entry in json.loads(information)["Layers"]:
        nodes = onnx_nodes(entry.get("Metadata", ""))
        sources = [writers[t["Name"]][-1] for t in entry["Inputs"] if t["Name"] in writers]
        layer = Layer(entry["Name"], nodes or (sources[0].nodes if sources else ()))
        for tensor in entry["Outputs"]:
            writers.setdefault(tensor["Name"], []).append(layer)
    return writers


class Tracer:
    """A listener to one execution context."""

    def __init__(self, trt: Any, engine: Any, context: Any, trace: Trace) -> None:
        self._inspector = engine.create_engine_inspector()
        self._format = trt.LayerInformationFormat.JSON
        waiting = self._waiting = dict[str, list[Layer]]()
        errors = self._errors = list[BaseException]()

        def process(_: object, data: Any, where: Any, kind: Any, *rest: Any) -> bool:
            shape, name, _stream = rest
            is_readable = where == trt.TensorLocation.HOST and kind.name not in _PACKED
            try:  # TensorRT would only log what is raised here.
                if is_readable and waiting.get(name) and not errors:
                    trace(waiting[name].pop(0), _copy(data, numpy_name(kind), tuple(shape)))
            except BaseException as error:
                errors.append(error)
            return True

        self._listener = type(
            "Listener", (trt.IDebugListener,), {"process_debug_tensor": process}
        )()
        context.set_debug_listener(self._listener)
        context.unfused_tensors_debug_state = True

    @contextmanager
    def listening(self, stream: Stream) -> Iterator[None]:
        """Listen during one run of the context."""
        self._waiting.update(read_layers(self._inspector.get_engine_information(self._format)))
        yield
        stream.synchronize()
        if self._errors:
            raise self._errors.pop()


def _copy(data: Any, dtype: str, shape: Sequence[int]) -> Array:
    """Copy a row-major host tensor that TensorRT lends only for the callback."""
    if not (size := math.prod(shape) * np.dtype(dtype).itemsize):
        return np.empty(shape, dtype)
    address = data if isinstance(data, int) else unwrap(data, None)  # Documented as a capsule.
    return np.frombuffer(ctypes.string_at(address, size), dtype).reshape(shape)
