"""A model's real graph with seeded noise for its largest weights, so that it is small to copy."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def hollow(source: Path, target: Path, budget: int) -> None:
    """Keep the smallest weights up to `budget` bytes, and only the others' mean and deviation."""
    model = onnx.load(source)
    for tensor in sorted(model.graph.initializer, key=lambda tensor: len(tensor.raw_data)):
        budget -= len(tensor.raw_data)
        if budget < 0 and tensor.data_type == onnx.TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor)
            tensor.doc_string, tensor.raw_data = f"seeded {array.mean()} {array.std()}", b""
    onnx.save(model, target)


def filled(source: Path) -> Path:
    """Return the model itself if it is whole, or else NAME.seeded.onnx in the current folder."""
    model, random = onnx.load(source), np.random.default_rng(0)
    empty = [t for t in model.graph.initializer if t.doc_string.startswith("seeded ")]
    if not empty:
        return source
    for tensor in empty:
        mean, deviation = map(np.float32, tensor.doc_string.split()[1:])
        noise = random.standard_normal(tuple(tensor.dims), np.float32)
        tensor.raw_data = (mean + deviation * noise).tobytes()
    onnx.save(model, target := Path(f"{source.stem}.seeded.onnx"))
    return target
