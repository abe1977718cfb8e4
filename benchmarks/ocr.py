"""PP-OCR with real weights.

python -m benchmarks.ocr fault                 the detector that TensorRT-RTX 1.6.1 gets wrong
python -m benchmarks.ocr profiles fp32|fp16    the recogniser on short words and long lines
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import zoo
from tests.models import relative_error


def worst(result: trtbuild.Verification) -> float:
    return max(found.error for case in result.cases for found in case.outputs.values())


def fault(folder: Path) -> None:
    model, engine = zoo.ocr("det"), folder / "det.engine"
    pages = [zoo.page(1, 320, 640), zoo.page(1, 192, 384)]
    trtbuild.build(model, engine, data=pages, no_check=True)
    for order in (pages, pages[::-1]):
        start = time.perf_counter()
        result = trtbuild.verify(engine, order, model=model, bisect=True)
        errors = [(case.shapes["x"], case.outputs["fetch_name_0"].error) for case in result.cases]
        print(f"relative errors {errors[:2]}; {time.perf_counter() - start:.0f} s", flush=True)
        print(f"  {result.departure}", flush=True)
    print(f"by default: {trtbuild.build(model, engine, data=pages).checked}", flush=True)
    manifest = trtbuild.build(model, engine, data=pages, verify=True, tolerance=0.01)
    print(f"with --verify: {manifest.verified}", flush=True)
    print(f"loaded again: relative error {worst(trtbuild.verify(engine, pages, model=model)):.3g}")


def profiles(precision: str, folder: Path) -> None:
    from benchmarks.timing import median, torch_stream
    from trtbuild.gpu.arrays import DeviceArray

    stream, model = torch_stream(), zoo.ocr("rec")
    lines = {width: zoo.page(1, 48, width) for width in (64, 96, 1024, 1280)}
    widths = np.random.default_rng(0).choice(list(lines), 2000, p=[0.5, 0.3, 0.15, 0.05])
    trtbuild.collect(
        model, [lines[width] for width in widths[:100]], folder / "r.pbtxt", magnitude_samples=0
    )
    with trtbuild.load(model) as reference:
        expected = {width: reference.run(x) for width, x in lines.items()}
    given, runs = None, {}
    for count in (1, 2):
        engine = folder / f"{count}.engine"
        trtbuild.build(
            model, engine, ranges=folder / "r.pbtxt", precision=precision, profiles=count
        )
        session, firsts, memory = trtbuild.GpuSession(engine, stream=stream.handle), [], []
        given = given or {width: DeviceArray.upload(x) for width, x in lines.items()}
        for width, x in given.items():
            start = time.perf_counter()
            (y,) = session.run(x).values()
            firsts.append(round(time.perf_counter() - start, 1))
            assert relative_error(y, *expected[width].values()) < 0.02, width
            memory.append(round(session.device_memory / 2**20, 1))
        runs[count] = session, firsts, memory
    for count, (session, firsts, memory) in runs.items():
        times = [median(stream, lambda x=x, s=session: s.run_device(x), 20) for x in given.values()]
        calls = []
        for width in widths:
            start = time.perf_counter()
            session.run_device(given[width])
            session.synchronize()
            calls.append((time.perf_counter() - start) * 1e6)
        p50, p99 = np.percentile(calls, (50, 99))
        print(f"{count} on {session.gpu}: p50 {p50:.0f} µs, p99 {p99:.0f} µs")
        print(f"  by width {list(lines)}: µs {[*map(round, times)]}")
        print(f"  first call, s: {firsts}; memory after it, MiB: {memory}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"fault": fault, "profiles": profiles}[sys.argv[1]](*sys.argv[2:], Path(scratch))
