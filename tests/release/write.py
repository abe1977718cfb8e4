"""Write a release's stored files, with that release on PYTHONPATH, in the folder that pins it.

The engines of 0.1.0 were built with TensorRT-RTX 1.6.1, so that they also run on a GPU.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from trtbuild.project.config import read_project

DENSE = "(float[N,8] x) => (float[N,8] y) { h = MatMul(x, w)  y = Tanh(h) }"
CUT = """(float[1,N,4] boxes, float[1,1,N] scores) => (int64[K,3] kept, float[1,A] y) {
    s = Sigmoid(scores)  kept = NonMaxSuppression(boxes, s, limit, iou)
    corner = Slice(boxes, zero, four, one)  d = Det(corner)  shape = Shape<end=2>(boxes)
    twice = Mul(shape, factors)  y = Expand(d, twice) }"""
CONSTANTS = {"limit": [5], "zero": [0], "one": [1], "four": [4], "factors": [1, 2]}


def save(name, text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> model {text}')
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), key) for key, x in weights.items())
    model.graph.initializer.extend(arrays)
    onnx.save(model, f"{name}.onnx")


def run(command):
    arguments = [sys.executable, "-m", "trtbuild", *command.split()]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    random = np.random.default_rng(0)
    save("dense", DENSE, w=random.standard_normal((8, 8), np.float32) / 4)
    save("cut", CUT, iou=np.float32([0.5]), **CONSTANTS)
    for number, size in enumerate((5, 9)):
        x, scores = (random.standard_normal(s, np.float32) for s in ((size, 8), (1, 1, size)))
        np.savez(f"dense-{number}.npz", x=x)
        np.savez(f"cut-{number}.npz", boxes=x[None, :, :4], scores=scores)
    np.savez("overflow.npz", x=np.full((1, 8), np.inf, np.float32))
    run("collect dense.onnx dense-*.npz -o dense.pbtxt")
    run("collect dense.onnx overflow.npz -o overflow.pbtxt")
    Path("overflow.npz").unlink()
    run("sync --no-cache")
    Path("verified.json").write_text(
        run("verify dense-saved.onnx dense-0.npz --model dense.onnx --json")
    )
    entries = read_project(Path("every-key.toml")).entries
    rows = [json.dumps([e.name, str(e.output), e.options.recorded()]) for e in entries]
    Path("every-key.jsonl").write_text("\n".join(rows) + "\n")
