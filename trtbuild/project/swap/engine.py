"""A loaded engine behind ONNX Runtime's way of calling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.errors import InputError, suggest
from trtbuild.gpu.arrays import is_on_device
from trtbuild.runtime.session import Session
from trtbuild.shapes.feeds import Array
from trtbuild.shapes.signature import TensorSpec

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_NUMPY_NAMES = {f"tensor({_ONNX_NAMES.get(name, name)})": name for name in (
    "float16", "float32", "float64", "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)}  # fmt: skip


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, spec: TensorSpec) -> NodeArg:
        def dim(given: int | str) -> int | str | None:
            is_unnamed = given == "?" or str(given).startswith(f"{spec.name}[")
            return None if is_unnamed else given

        kind = f"tensor({_ONNX_NAMES.get(spec.dtype, spec.dtype)})"
        return cls(spec.name, kind, [*map(dim, spec.shape or ())])


class Engine:
    def __init__(self, path: Path, session: Session, outputs: Sequence[Any] | None = None) -> None:
        """Take a session over. It will give the types of `outputs`, if those are the model's."""
        self.path, self.session = path, session
        self.outputs = [*map(NodeArg.of, session.outputs)] if outputs is None else outputs
        self._types = {each.name: _NUMPY_NAMES.get(each.type) for each in self.outputs}

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Array]:
        for name in names or ():
            if name not in self._types:
                raise InputError(f"there is no output '{name}'", hint=suggest(name, self._types))
        given = {n: x if is_on_device(x) else on_host(n, x) for n, x in feed.items()}
        results = self.session.run(given)
        return [_as_type(results[name], self._types[name]) for name in names or self._types]


def _as_type(result: Array, dtype: str | None) -> Array:
    """Return it in the model's own type, where TensorRT had to use another."""
    return result if dtype is None else result.astype(dtype, copy=False)


def on_host(name: str, value: Any) -> Any:
    """Return a tensor of another library as a NumPy array, with no copy if it is on the host."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    if hasattr(value, "is_tensor") and hasattr(value, "device_name"):  # An OrtValue.
        return value.numpy() if value.is_tensor() else value
    try:
        return np.from_dlpack(value, device="cpu") if is_on_device(value) else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"the tensor for {name} cannot be read through DLPack",
            str(error),
            hint="give a NumPy array; a PyTorch tensor may only need .detach()",
        ) from error
