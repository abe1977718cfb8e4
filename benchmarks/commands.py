"""Whole-process time and peak memory of `collect`, `build` and `--help`, beside their peers.

python -m benchmarks.commands
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import zoo

BIN = Path(sys.executable).parent
SHAPES = [(batch, length) for batch in (1, 2, 4, 6, 8) for length in (8, 16, 32, 64, 128)]
PLAIN_PASS = """
import glob, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for path in sorted(glob.glob(sys.argv[2] + "/*.npz")):
    session.run(None, dict(numpy.load(path)))
"""


def measure(label: str, command: list[object], repeats: int = 3, **env: str) -> tuple[float, float]:
    """Median seconds and MiB."""
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | env,
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        runs.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
    seconds, memory = map(statistics.median, zip(*runs, strict=True))
    print(f"{label:36} {seconds:7.2f} s {memory:6.0f} MiB", flush=True)
    return seconds, memory


def write_samples(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(count):
        np.savez(folder / f"{number}.npz", **zoo.tokens(*SHAPES[number % len(SHAPES)], number))
    return folder


def main(folder: Path) -> None:
    for package in (trtbuild, trtbuild.plugins):  # As pip does when it installs them.
        compileall.compile_dir(package.__path__[0], quiet=1)
    model, ours = zoo.minilm(), BIN / "trtbuild"
    few, many = write_samples(folder / "few", 1500), write_samples(folder / "many", 15000)
    ranges = folder / "ranges.pbtxt"
    plain = measure("ONNX Runtime, 1,500 samples", [sys.executable, "-c", PLAIN_PASS, model, few])
    collect = measure("collect, 1,500 samples", [ours, "collect", model, few, "-o", ranges])
    measure("collect, 15,000 samples", [ours, "collect", model, many, "-o", ranges])
    print(
        f"  collect: {collect[0] / plain[0]:.2f}x the time, {collect[1] / plain[1]:.2f}x the memory"
    )

    peer: list[object] = [BIN / "polygraphy", "convert", model, "--convert-to", "trt"]
    for corner, shape in (("min", "[1,8]"), ("opt", "[4,32]"), ("max", "[8,128]")):
        peer += [f"--trt-{corner}-shapes", *(f"{name}:{shape}" for name in zoo.tokens(1, 1))]
    peer += ["-o", folder / "peer.engine"]
    given = [ours, "build", model, "-o", folder / "a.engine"]
    for corner, shape in (("min", "1x8"), ("opt", "4x32"), ("max", "8x128")):
        given += [f"--{corner}-shapes", ",".join(f"{name}:{shape}" for name in zoo.tokens(1, 1))]
    ratios = [
        measure("build, FP32", given)[0]
        / measure("polygraphy convert, FP32", peer, POLYGRAPHY_USE_TENSORRT_RTX="1")[0]
        for _ in range(3)
    ]
    print(f"  build: {statistics.median(ratios):.2f}x the time")
    config = folder / "trtbuild.toml"
    keys = {"model": model, "ranges": ranges, "output": "synced.engine"}
    config.write_text("[engines.m]\n" + "".join(f'{k} = "{v}"\n' for k, v in keys.items()))
    measure("sync", [ours, "sync", "-c", config, "--no-cache"], repeats=1)
    measure("sync --check", [ours, "sync", "-c", config, "--check"], repeats=11)
    fp16 = [
        ours,
        "build",
        model,
        "--data",
        write_samples(folder / "some", 25),
        "--precision=fp16",
    ]
    bare = measure("build, FP16, --no-check", [*fp16, "-o", folder / "b.engine", "--no-check"])
    checked = measure("build, FP16", [*fp16, "-o", folder / "c.engine"])
    print(f"  the check: {checked[0] / bare[0]:.2f}x the time")
    measure("trtbuild --help", [ours, "--help"], repeats=11)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
