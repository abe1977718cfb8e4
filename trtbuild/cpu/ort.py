"""One ONNX Runtime session over a graph in memory."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from trtbuild.errors import InputError, MachineError, TrtbuildError
from trtbuild.model.edit import Editor, clone, expose
from trtbuild.model.save import skeleton
from trtbuild.model.structure import name_of, op
from trtbuild.shapes.feeds import Array, Feed

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ .*?\)(?: const)? (?=\S)"
)
_FAILED_NODE = re.compile(r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' ")
_OLDEST_NEWEST_IR = 11
"""The newest IR version that every supported ONNX Runtime accepts. Later ones only add types."""


class RunError(InputError):
    """The model does not run on the arrays given."""


class UnrunnableError(InputError):
    """ONNX Runtime cannot load the model at all."""


class OrtSession:
    def __init__(
        self, model: ir.Model, *, literal: bool, jobs: int = 1, keeps_memory: bool = True
    ) -> None:
        """Load a model. With `literal`, each node runs as written and in that order.

        `jobs` is how many threads will call `run` at once, and so share the cores.
        """
        ends = (*model.graph.inputs, *model.graph.outputs)
        self._bfloats = {name_of(value) for value in ends if value.dtype == ir.DataType.BFLOAT16}
        model = _with_fp32_ends(model) if self._bfloats else model
        self._outputs = [name_of(value) for value in model.graph.outputs]
        # Unless they are outputs, running statistics are written over the inputs or the weights.
        norms = (node for node in model.graph if op(node) == "BatchNormalization")
        if updated := [value.name for node in norms for value in node.outputs[1:] if value.name]:
            expose((model := clone(model)).graph, updated)
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if jobs > 1:
            options.intra_op_num_threads = max((os.cpu_count() or 1) // jobs, 1)
        options.enable_cpu_mem_arena = keeps_memory
        options.enable_mem_pattern = False  # It keeps a plan for every input shape.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if literal:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # The default order puts probes off, and so keeps every tensor alive to the end.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        self._weights: dict[str, ort.OrtValue] = {}
        proto = skeleton(model, self._lend)
        proto.ir_version = min(proto.ir_version, _OLDEST_NEWEST_IR)
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        try:
            self._session = ort.InferenceSession(
                proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            raise UnrunnableError(
                "ONNX Runtime cannot load the model",
                _tidy(error),
                hint="a model with operators that it lacks can only be built from "
                "--min-shapes, --opt-shapes and --max-shapes",
            ) from error

    def _lend(self, value: ir.Value, tensor: ir.TensorProtocol) -> tuple[str, int] | None:
        if tensor.dtype.numpy().isbuiltin != 1 or not value.uses():
            return None
        array = np.require(tensor.numpy(), requirements=["C", "A"])
        self._weights[name_of(value)] = ort.OrtValue.ortvalue_from_numpy(array)
        return "memory", 0

    def run(self, feed: Mapping[str, Array], deadline: float | None = None) -> Feed:
        options, timer = None, None
        if deadline is not None:
            options = ort.RunOptions()
            options.log_severity_level = 4
            timer = threading.Timer(
                deadline - time.monotonic(), setattr, (options, "terminate", True)
            )
            timer.start()
        try:
            results = self._session.run(self._outputs, self._converted(feed, "float32"), options)
        except Exception as error:
            raise TimeoutError() if options and options.terminate else _failure(error) from error
        finally:
            if timer:
                timer.cancel()
        return self._converted(dict(zip(self._outputs, results, strict=True)), "bfloat16")

    def _converted(self, arrays: Mapping[str, Array], dtype: str) -> Feed:
        return {n: a.astype(dtype) if n in self._bfloats else a for n, a in arrays.items()}


def _with_fp32_ends(original: ir.Model) -> ir.Model:
    """Return a model with FP32 ends, as ONNX Runtime exchanges no BF16 arrays."""
    model = clone(original)
    graph, editor = model.graph, Editor(model.graph)
    for index, value in enumerate(graph.outputs):
        if value.dtype == ir.DataType.BFLOAT16 and value.producer():
            graph.append(cast := editor.cast(value, ir.DataType.FLOAT))
            graph.outputs[index] = upcast = cast.outputs[0]
            upcast.name, value.name = value.name, upcast.name
    for value in graph.inputs:
        if value.dtype == ir.DataType.BFLOAT16:
            cast = editor.cast(value, ir.DataType.BFLOAT16)
            for user, index in value.uses():
                if user is not cast:
                    user.replace_input_with(index, cast.outputs[0])
            value.type = ir.TensorType(ir.DataType.FLOAT)
            graph.insert_before(graph[0], cast)
    return model


def _failure(error: Exception) -> TrtbuildError:
    if isinstance(error, MemoryError) or "Failed to allocate" in str(error):
        return MachineError(
            "the model ran out of memory on the CPU", _tidy(error), hint="use smaller shapes"
        )
    return RunError(
        "the model does not run", _tidy(error), hint="check the shapes and values of its inputs"
    )


def _tidy(error: Exception) -> str:
    text = _FAILED_NODE.sub(r"\2 (\1): ", str(error)).replace("Status Message: ", "")
    return " ".join(_NOISE.sub("", text).split())[:500]
