"""Eight threads make 100,000 calls of 20 shapes, more than there are cached graphs.

python -m benchmarks.soak [GRAPHS [plan|bundle|ocr [CALLS]]]

With 20 graphs or more, none is ever evicted.
"""

import ctypes
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import zoo
from tests import models
from trtbuild.gpu.driver import cu
from trtbuild.runtime.host_memory import resident

SIZES = (*range(1, 17), 200, 300, 400, 512)


def heap() -> float:
    """MiB that glibc's malloc has handed out. A leak shows here before the resident size moves."""

    class Totals(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Totals
    fields = mallinfo().fields
    return (fields[4] + fields[7]) / 2**20  # hblkhd and uordblks


def plan(folder: Path) -> tuple[Path, Path, list[np.ndarray]]:
    model, engine = models.dense(folder / "model.onnx"), folder / "m.engine"
    inputs = [models.noise(rows, 32, seed=rows) for rows in SIZES]
    trtbuild.build(model, engine, data=inputs, precision="fp16", profiles=3)
    return model, engine, inputs


def bundle(folder: Path) -> tuple[Path, Path, list[np.ndarray]]:
    """Our attention between two plans."""
    text = """(float[1,2,S,64] x) => (float[1,2,S,64] y) { q = MatMul(x, w)
        k = Transpose<perm=[0,1,3,2]>(q)  s = MatMul(q, k)  p = Softmax(s)  a = MatMul(p, q)
        y = MatMul(a, w) }"""
    model = models.save(text, folder / "model.onnx", w=models.noise(64, 64, scale=0.05))
    inputs = [models.noise(1, 2, length, 64, seed=length) for length in SIZES]
    trtbuild.build(model, folder / "m.trtb", data=inputs, precision="fp16", plugins="attention")
    return model, folder / "m.trtb", inputs


def ocr(folder: Path) -> tuple[Path, Path, list[np.ndarray]]:
    """PP-OCR's real recogniser."""
    inputs = [zoo.page(1, 48, width) for width in range(32, 192, 8)]
    trtbuild.build(zoo.ocr("rec"), folder / "m.engine", data=inputs)
    return zoo.ocr("rec"), folder / "m.engine", inputs


def main(folder: Path, graphs: int = 16, kind: str = "plan", total_calls: int = 100_000) -> None:
    model, engine, inputs = {"plan": plan, "bundle": bundle, "ocr": ocr}[kind](folder)
    with trtbuild.load(model) as reference:
        expected = [next(iter(reference.run(x).values())) for x in inputs]
    tolerance = 2e-2 if kind == "ocr" else 3e-3

    def is_wrong(number: int) -> bool:
        (result,) = session.run(inputs[number]).values()
        return not np.linalg.norm(result - expected[number]) <= tolerance * norms[number]

    def calls(seed: int) -> int:
        return sum(map(is_wrong, np.random.default_rng(seed).integers(0, len(inputs), 1250)))

    norms = [np.linalg.norm(y) for y in expected]
    session = trtbuild.GpuSession(engine, graphs=graphs)
    with session, ThreadPoolExecutor(8) as pool:
        for part in range(total_calls // 10_000):
            start = time.perf_counter()
            wrong = sum(pool.map(calls, range(8 * part, 8 * part + 8)))
            seconds = time.perf_counter() - start
            with session.context:
                _, free, total = cu.cuMemGetInfo()
            print(
                f"{10_000 * (part + 1):,} calls: {wrong} wrong, {seconds:.1f} s, "
                f"heap {heap():.1f} MiB, resident {resident() / 2**20:.1f} MiB, "
                f"session {session.device_memory:,} bytes, whole GPU {(total - free) >> 20} MiB",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:2]), *sys.argv[2:3], *map(int, sys.argv[3:]))
