"""Seconds from `load` to the first answer, in fresh processes, with empty caches and warm ones.

python -m benchmarks.startup [NAME] [--plugins FAMILIES] [--keep FOLDER]

The bundle is built on this GPU in FP16. `stripped` is the same one without its cubins, tiles and
runtime caches, as a machine with no GPU builds it. The clock starts before `import trtbuild`.
Each answer is checked against PyTorch's in FP32. `new shapes` are later calls, each at a shape that
was not collected, and `native` has TRTBUILD_LIBRARY set.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

TOLERANCE, NEW_SHAPES = 2e-2, 30


def first_answer(engine: str, folder: Path) -> None:
    """Print the seconds that each stage takes in this process."""
    marks = [time.perf_counter()]
    import numpy as np

    import trtbuild

    session = trtbuild.load(engine)
    marks.append(time.perf_counter())
    feed = dict(np.load(folder / "feed.npz"))
    answer = session.run(feed)["y"]
    marks.append(time.perf_counter())
    small, shapes = dict(np.load(folder / "small.npz")), {str([x.shape for x in feed.values()])}
    later = []
    for share in np.linspace(0.95, 0, NEW_SHAPES, endpoint=False):
        ends = {
            n: np.rint(np.multiply(x.shape, share) + np.multiply(small[n].shape, 1 - share))
            for n, x in feed.items()
        }
        part = {name: feed[name][tuple(slice(int(n)) for n in ends[name])] for name in feed}
        if (key := str([x.shape for x in part.values()])) not in shapes:
            shapes.add(key)
            start = time.perf_counter()
            session.run(part)
            later.append(time.perf_counter() - start)
    session.close()
    expected = np.load(folder / "answer.npy")
    error = float(np.linalg.norm(answer - expected) / np.linalg.norm(expected))
    print(json.dumps([*np.diff(marks), np.median(later), max(later), error]))


def export_model(name: str, folder: Path) -> None:
    import numpy as np
    import torch

    from benchmarks.architectures import ARCHITECTURES, export

    architecture = ARCHITECTURES[name]
    module, samples = architecture.module(), architecture.samples()
    export(module, samples, folder / "model.onnx", dynamo=architecture.dynamo)
    np.savez(folder / "feed.npz", **samples[0])
    np.savez(folder / "small.npz", **samples[1])
    with torch.no_grad():
        np.save(folder / "answer.npy", module(*map(torch.from_numpy, samples[0].values())).numpy())


def build(folder: Path, plugins: str) -> None:
    import trtbuild
    from trtbuild.artifact.storage import read_engine, write_engine
    from trtbuild.gpu.devices import require_gpu

    os.environ["TRTBUILD_CACHE"], start = str(folder / "cache"), time.perf_counter()
    data = [folder / f"{name}.npz" for name in ("feed", "feed", "small")]
    options = {"data": data, "precision": "fp16", "plugins": plugins}
    trtbuild.build(folder / "model.onnx", folder / "bundle.trtb", **options)
    seconds = time.perf_counter() - start
    manifest, contents = read_engine(folder / "bundle.trtb")
    count, compiled = len(manifest.segments), manifest.compiled or []
    plans = sum(segment.kind == "tensorrt" for segment in manifest.segments)
    print(
        f"{require_gpu()}, with {len(os.sched_getaffinity(0))} cores: "
        f"built in {seconds:.0f} s; {count} segments, of which {plans} are plans; "
        f"{manifest.weight_bytes >> 20} MiB, and {sum(each.size for each in compiled) >> 10} KiB "
        f"in {len(compiled)} compiled files"
    )
    stripped = replace(manifest, compiled=None, tiles=None)
    write_engine(folder / "stripped.trtb", stripped, contents[:count])


def measure(folder: Path) -> None:
    from trtbuild.plugins.native.library import compile_library

    if not (folder / "core.so").exists():
        compile_library(folder / "core.so", core_only=True)
    print(f"{'':20}   load  first call  together  new shapes, ms: median  longest")
    for way, caches in (("bundle", "empty warm native"), ("stripped", "empty warm")):
        with tempfile.TemporaryDirectory() as cache:
            # The driver's own cache is emptied too, as TensorRT-RTX compiles through it.
            environment = os.environ | {"TRTBUILD_CACHE": cache, "CUDA_CACHE_PATH": f"{cache}/cuda"}
            for state in caches.split():
                environment["TRTBUILD_LIBRARY"] = str(folder / "core.so") * (state == "native")
                command = [sys.executable, "-m", __spec__.name, "--keep", folder, "--answer"]
                command.append(folder / f"{way}.trtb")
                printed = subprocess.check_output(command, env=environment)
                load, first, usual, longest, error = json.loads(printed.splitlines()[-1])
                assert error <= TOLERANCE, f"the error is {error:.3g}"
                start = f"{load:7.2f}{first:12.2f}{load + first:10.2f}"
                print(f"{f'{way}, {state}':20}{start}{1e3 * usual:24.1f}{1e3 * longest:9.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="bert", help="one of benchmarks.architectures")
    parser.add_argument("--plugins", default="auto")
    parser.add_argument("--keep", type=Path, help="build in this folder, unless that is done")
    parser.add_argument("--answer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.answer:
        return first_answer(options.answer, options.keep)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        if not (folder / "answer.npy").exists():
            export_model(options.name, folder)
        if not (folder / "stripped.trtb").exists():
            build(folder, options.plugins)
        return measure(folder)


if __name__ == "__main__":
    main()
