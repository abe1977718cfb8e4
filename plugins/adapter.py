"""Any operator as a TensorRT IPluginV3."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import threading
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trtbuild.errors import MachineError
from trtbuild.plugins.catalogue import operators
from trtbuild.plugins.dtypes import numpy_name, tensorrt_name
from trtbuild.plugins.spec import DOMAIN, DType, Operator, Tensor, scratch_offsets
from trtbuild.shapes.symbolic import SYMBOLS, Expr, Size

if TYPE_CHECKING:
    from trtbuild.plugins.kernel import Kernel

VERSION = "1"
_MODULES = ("tensorrt", "tensorrt_rtx")
_OPERATIONS = {"floordiv": "FLOOR_DIV", "min": "MIN", "max": "MAX"}

_creators: dict[str, list[Any]] = {}
"""TensorRT does not keep them alive."""
_lock = threading.Lock()


def tensorrt_modules() -> list[Any]:
    names = [name for name in _MODULES if name in sys.modules]
    names = names or [name for name in _MODULES if importlib.util.find_spec(name)][:1]
    if not names:
        raise MachineError("TensorRT is not installed", hint="`trtbuild doctor` says how to get it")
    return [importlib.import_module(name) for name in names]


def register_with(trt: Any) -> None:
    if not hasattr(trt, "IPluginCreatorV3One"):
        raise MachineError(
            f"{trt.__name__} {trt.__version__} has no Python plugins",
            hint="upgrade it, or build a bundle (.trtb), which needs none",
        )
    with _lock:
        if trt.__name__ not in _creators:
            creators = _creators[trt.__name__] = [creator(trt, k) for k in operators().values()]
            for made in creators:
                trt.get_plugin_registry().register_creator(made, DOMAIN)


def creator(trt: Any, kind: type[Operator]) -> Any:
    return _joined(_Creator, trt.IPluginCreatorV3One)(trt, kind)


@functools.cache
def _joined(ours: type[Any], *interfaces: type) -> Any:
    """Return a class with our methods and TensorRT's interfaces, once that is imported."""

    def initialise(self: Any, *arguments: Any) -> None:
        for interface in interfaces:
            interface.__init__(self, *())  # type: ignore[misc]
        ours.__init__(self, *arguments)

    methods = {name: value for name, value in vars(ours).items() if not name.startswith("__")}
    return type(ours.__name__.lstrip("_"), interfaces, methods | {"__init__": initialise})


def _field(trt: Any, name: str, kind: Any, value: Any = ()) -> Any:
    if kind is str:
        return trt.PluginField(name, (value or "").encode(), trt.PluginFieldType.CHAR)
    if float in (kind, *typing.get_args(kind)):
        return trt.PluginField(
            name, np.array(value, np.float32, ndmin=1), trt.PluginFieldType.FLOAT32
        )
    return trt.PluginField(name, np.array(value, np.int64, ndmin=1), trt.PluginFieldType.INT64)


class _Creator:
    def __init__(self, trt: Any, kind: type[Operator]) -> None:
        self._trt, self._kind = trt, kind
        self.name, self.plugin_version, self.plugin_namespace = kind.name(), VERSION, DOMAIN
        self._fields = [_field(trt, *item) for item in kind.attribute_types().items()]
        self.field_names = self._collection = trt.PluginFieldCollection(self._fields)

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
        kinds, attributes = self._kind.attribute_types(), dict[str, Any]()
        for field in fields:
            if field.name not in kinds or not field.size:
                continue
            if kinds[field.name] is str:
                attributes[field.name] = bytes(field.data).rstrip(b"\0").decode()
            else:
                numbers = np.ravel(field.data).tolist()
                attributes[field.name] = (
                    numbers if typing.get_args(kinds[field.name]) else numbers[0]
                )
        return plugin(self._trt, self._kind.from_attributes(attributes))


def plugin(trt: Any, operator: Operator) -> Any:
    parts = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    return _joined(_Plugin, *parts)(trt, operator)


class _Plugin:
    def __init__(self, trt: Any, operator: Operator) -> None:
        self._trt, self._operator = trt, operator
        self.plugin_name, self.plugin_version = operator.name(), VERSION
        self.plugin_namespace, self.num_outputs = DOMAIN, operator.output_count
        self._types: list[Any] = []
        self._fields: list[Any] = []
        self._kernel: tuple[object, Kernel] | None = None

    def get_capability_interface(self, kind: Any) -> Any:
        return self

    def clone(self) -> Any:
        copy = plugin(self._trt, self._operator)
        copy._types = self._types
        return copy

    def attach_to_context(self, context: Any) -> Any:
        return self.clone()

    def get_fields_to_serialize(self) -> Any:
        kinds, values = self._operator.attribute_types(), self._operator.attributes()
        self._fields = [_field(self._trt, name, kinds[name], values[name]) for name in values]
        # TensorRT keeps bare pointers into both the fields and the collection.
        self._collection = self._trt.PluginFieldCollection(self._fields)
        return self._collection

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        dtypes = self._operator.output_types([*map(_dtype, input_types)])
        outputs = [tensorrt_type(self._trt, dtype) for dtype in dtypes]
        self._types[:] = [*input_types, *outputs]  # Clones share it, as any of them may be asked.
        return outputs

    def supports_format_combination(self, position: int, tensors: Any, inputs: int) -> bool:
        """Accept only the linear format, in the type that the strongly typed graph gave."""
        tensor = tensors[position].desc
        is_linear = tensor.format == self._trt.TensorFormat.LINEAR
        return bool(is_linear and tensor.type == self._types[position])

    def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
        trt, given = self._trt, dict[Expr, Any]()

        def sizes(kind: str, tensors: Any) -> list[list[Size]]:
            found: list[list[Size]] = [[] for _ in tensors]
            for index, tensor in enumerate(tensors):
                for axis in range(len(tensor)):
                    dim, symbol = tensor[axis], Expr(kind, str(index), axis)
                    given[symbol] = dim
                    found[index].append(dim.get_constant_value() if dim.is_constant() else symbol)
            return found

        def fold(operation: str, parts: Sequence[Any]) -> Any:
            combine = functools.partial(
                builder.operation, getattr(trt.DimensionOperation, operation)
            )
            return functools.reduce(combine, parts)

        def translate(size: Size) -> Any:
            if isinstance(size, int):
                return builder.constant(size)
            if size.op in SYMBOLS:
                return given[size]
            if size.op == "sum":
                return fold("SUM", [fold("PROD", [*map(translate, term)]) for term in size.args])
            return fold(_OPERATIONS[size.op], [*map(translate, size.args)])

        shapes = self._operator.output_shapes(sizes("dim", inputs), sizes("value", shape_inputs))
        results = [trt.DimsExprs(len(shape)) for shape in shapes]
        for index, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                dim = translate(size)
                if axis == 0 and index in self._operator.counted:
                    dim = builder.declare_size_tensor(self._operator.counted[index], dim, dim)
                results[index][axis] = dim
        return results

    def configure_plugin(self, inputs: Any, outputs: Any) -> None:
        """Do nothing, as there is no choice before the shapes are known."""

    def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
        largest = (
            [Tensor(_shape(tensor.max), _dtype(tensor.desc.type)) for tensor in tensors]
            for tensors in (inputs, outputs)
        )
        return scratch_offsets(self._operator.workspace(*largest))[-1]

    def set_tactic(self, tactic: int) -> None:
        """Do nothing, as there is one tactic."""

    def on_shape_change(self, inputs: Any, outputs: Any) -> None:
        self._ready(inputs, outputs)

    def enqueue(
        self,
        input_descs: Any,
        output_descs: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        self._ready(input_descs, output_descs)(inputs, outputs, workspace or 0, stream or 0)

    def _ready(self, input_descs: Any, output_descs: Any) -> Kernel:
        from trtbuild.plugins.kernel import Kernel
        from trtbuild.plugins.tuning import contenders

        inputs, outputs = (
            [Tensor(_shape(desc.dims), _dtype(desc.type)) for desc in descs]
            for descs in (input_descs, output_descs)
        )
        for index in self._operator.counted:  # TensorRT gives -1, or the bound, for such a dim.
            bound = self._operator.output_shapes([tensor.shape for tensor in inputs], [])[index]
            outputs[index] = Tensor(_shape(bound), outputs[index].dtype)
        if self._kernel is None or self._kernel[0] != (inputs, outputs):
            if not self._operator.shape_input_count:  # It refuses sizes that were symbolic before.
                self._operator.output_shapes([tensor.shape for tensor in inputs], [])
            # Nothing is timed here, since TensorRT may be capturing a graph.
            program = contenders((self._operator, inputs, outputs))[0]
            self._kernel = (inputs, outputs), Kernel(self._operator, inputs, outputs, program)
        return self._kernel[1]


def _shape(dims: Any) -> tuple[int, ...]:
    return tuple(dims[axis] for axis in range(len(dims)))


def tensorrt_type(trt: Any, dtype: DType) -> Any:
    return getattr(trt.DataType, tensorrt_name(dtype.name))


def _dtype(kind: Any) -> DType:
    return np.dtype(numpy_name(kind))
