"""What needs no GPU: `sync`, choosing profiles, and how the work grows with its input.

python -m benchmarks.project [sync] [profiles] [growth]
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import trtbuild
from tests import models
from trtbuild.shapes.merging import of_inputs
from trtbuild.shapes.ranges import Point
from trtbuild.shapes.splitting import split

_MEASURED = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "trtbuild", *sys.argv[1:]], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def measured(command: str) -> tuple[float, int]:
    """Seconds and peak MiB. A process in between keeps this one's memory out of the figure."""
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-S", "-c", _MEASURED, *command.split()])
    return time.perf_counter() - start, int(peak)


def sync() -> None:
    tables = ['cache = "cache"']
    for n in range(10):
        text = "(float[1,5000] x) => (float[1,5000] y) { y = MatMul(x, w) }"
        models.save(text, f"{n}.onnx", w=models.noise(5000, 5000, seed=n))
        tables.append(f'[engines.e{n}]\nmodel = "{n}.onnx"\noutput = "build/{n}.engine"')
    Path("trtbuild.toml").write_text("\n".join(tables))
    measured("sync")
    for label, command in (
        ("one", "sync --check e0"),
        ("ten", "sync --check"),
        ("a cache hit", "sync e0"),
    ):
        times = []
        for _ in range(5):
            shutil.rmtree("build" if "hit" in label else "absent", ignore_errors=True)
            times.append(measured(command)[0])
        print(f"100 MB models, {label}: {statistics.median(times):.2f} s")


def profiles() -> None:
    random = np.random.default_rng(0)
    for label, shapes in (
        ("one axis", [(1, width) for width in range(1, 10_001)]),
        ("two axes", [(a, b) for a in range(1, 21) for b in range(1, 501)]),
    ):
        weights = 1 + random.multinomial(990_000, random.dirichlet(np.ones(10_000)))
        counts = {Point({"x": shape}): int(n) for shape, n in zip(shapes, weights, strict=True)}
        whole, start = of_inputs(counts, "").ranges, time.perf_counter()
        found = split(whole, counts, 8)
        print(f"{len(found)} profiles, {label}: {time.perf_counter() - start:.2f} s")


def before_tensorrt() -> float:
    def stop(phase: str, done: int, total: int | None) -> None:
        if phase == "Parsing":
            raise InterruptedError

    start = time.perf_counter()
    with contextlib.suppress(InterruptedError):
        trtbuild.build("model.onnx", "m.engine", ranges="r.pbtxt", precision="fp16", progress=stop)
    return time.perf_counter() - start


def growth() -> None:
    for nodes, rows in ((1000, 10_000), (10_000, 10_000), (1000, 100_000)):
        chain = " ".join(f"t{n + 1} = {'Tanh' if n % 2 else 'Neg'}(t{n})" for n in range(nodes))
        models.save(f"(float[N,8] t0) => (float[N,8] t{nodes}) {{ {chain} }}")
        Path("log.csv").write_text("t0\n" + "".join(f"{1 + n % 20}x8\n" for n in range(rows)))
        commands = (
            "collect model.onnx log.csv -o r.pbtxt",
            "inspect r.pbtxt",
        )
        found = ["{} {:.1f} s, {} MiB".format(c.split()[0], *measured(c)) for c in commands]
        found.append(f"build, until TensorRT has the graph, {before_tensorrt():.1f} s")
        print(f"{nodes:,} nodes and tensors, {rows:,} samples:", "; ".join(found), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for part in (sync, profiles, growth):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
