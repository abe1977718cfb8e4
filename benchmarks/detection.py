"""torchvision's detectors as bundles, from the unchanged export.

python -m benchmarks.detection accuracy maskrcnn|fasterrcnn|ssdlite fp32|fp16 [PLUGINS]
python -m benchmarks.detection rounding maskrcnn|fasterrcnn|ssdlite
python -m benchmarks.detection speed
"""

import json
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import trtbuild
from benchmarks import detectors
from trtbuild.gpu.driver import cu
from trtbuild.verification.detections import Criteria, matched

SIZES = [(96, 128), (480, 640), (800, 1333)]
STRICT = Criteria(iou=0.99, gap=1e-3, wide_gap=1e-3)
LOOSE = Criteria(iou=0.9, gap=0.05, wide_gap=np.inf)


def images(kind: str) -> list[np.ndarray]:
    """Three sizes, and an image with nothing in it."""
    seen = [detectors.image(*size, seed) for seed, size in enumerate(SIZES, 1)]
    return [*seen, detectors.blank(kind, 300, 400)]


def agreement(actual: dict, expected: dict, criteria: Criteria = STRICT) -> tuple[int, int]:
    """How many detections match, and of how many."""
    sides = [[side[name] for name in expected] for side in (actual, expected)]
    return matched(*sides, criteria), max(len(side[0]) for side in sides)


def accuracy(kind: str, precision: str, plugins: str = "auto", *, folder: Path) -> None:
    model, samples = detectors.exported(kind), images(kind)
    bundle = folder / "model.trtb"
    with ThreadPoolExecutor(1) as pool, trtbuild.load(model) as reference:
        answers = pool.map(reference.run, samples)
        manifest = trtbuild.build(
            model, bundle, data=samples, precision=precision, tf32=False, plugins=plugins
        )
    print(kind, precision, plugins, dict(Counter(segment.kind for segment in manifest.segments)))
    with trtbuild.load(bundle) as session:
        for sample, answer in zip(samples, answers, strict=True):
            session.run(sample)
            actual = session.run(sample)  # The second call replays a CUDA graph.
            strict, total = agreement(actual, answer)
            loose, _ = agreement(actual, answer, LOOSE)
            print(f"  {sample.shape[1:]}: of {total}, {strict} strictly and {loose} loosely")


def in_torch(peer, image: np.ndarray, is_reduced: bool) -> dict:
    import torch

    with torch.inference_mode(), torch.autocast("cuda", torch.float16, is_reduced):
        (found,) = peer([torch.from_numpy(image).cuda()])
    return {name: found[name].cpu().numpy() for name in ("boxes", "labels", "scores")}


def rounding(kind: str, *, folder: Path) -> None:
    """How many of torchvision's FP32 detections survive FP16: ours, and its own under autocast."""
    import torch

    groups = {size: [detectors.image(*size, seed) for seed in range(1, 11)] for size in SIZES}
    bundle = folder / "model.trtb"
    trtbuild.build(detectors.exported(kind), bundle, data=images(kind), precision="fp16")
    peer = detectors.module(kind).cuda()
    torch.backends.cudnn.allow_tf32 = False

    with trtbuild.load(bundle) as session:
        for size, group in groups.items():
            answers = [in_torch(peer, image, False) for image in group]
            for label, run in (
                ("ours", session.run),
                ("autocast", lambda x: in_torch(peer, x, True)),
            ):
                pairs = zip(map(run, group), answers, strict=True)
                found, total = np.sum([agreement(*pair, LOOSE) for pair in pairs], 0)
                print(f"{kind} {size} {label}: {found} of {total}, {found / total:.1%}", flush=True)


def trace(session: trtbuild.GpuSession, image, folder: Path) -> str:
    """What one call asks of the driver, and how many launches the GPU's kernels belong to."""
    from torch import profiler

    calls, originals = Counter(), {n: f for n, f in vars(cu).items() if re.match("cu[A-Z]", n)}

    def counted(name: str):
        return lambda *arguments: (calls.update([name]), originals[name](*arguments))[1]

    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as recording:
        vars(cu).update({name: counted(name) for name in originals})
        session.run_device(image, trim=False)
        vars(cu).update(originals)
    recording.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    launches = Counter(e["args"]["correlation"] for e in events if e.get("cat") == "kernel")
    return f"driver calls: {dict(calls)}; kernels in each launch: {list(launches.values())}"


def speed(folder: Path) -> None:
    import torch

    from benchmarks.timing import median, torch_stream

    stream, pixels = torch_stream(), detectors.image(800, 1333)
    given, model = torch.from_numpy(pixels).cuda(), detectors.exported("maskrcnn")
    trtbuild.collect(model, [detectors.image(480, 640), pixels, pixels], folder / "ranges.pbtxt")
    peer = detectors.module("maskrcnn").cuda().to(memory_format=torch.channels_last)
    torch.backends.cudnn.allow_tf32 = False
    expected = in_torch(peer, pixels, False)

    def report(label: str, time: float, actual: dict) -> None:
        same, total = agreement(actual, expected, LOOSE)
        print(f"  {label:30} {time / 1000:7.2f} ms, {same} of {total} match FP32", flush=True)

    def ours(label: str, plugins: str, calls: int) -> None:
        bundle, ranges = folder / f"{plugins}.trtb", folder / "ranges.pbtxt"
        trtbuild.build(model, bundle, ranges=ranges, precision="fp16", plugins=plugins)
        with trtbuild.GpuSession(bundle, stream=stream.handle) as session:
            actual = session.run(pixels)
            report(label, median(stream, lambda: session.run_device(given), calls), actual)
            if plugins == "auto":
                print(f"  {trace(session, given, folder)}", flush=True)

    print(f"Mask R-CNN at 800x1333 in FP16 on {torch.cuda.get_device_name()}", flush=True)
    ours("ours", "auto", 100)
    actual = in_torch(peer, pixels, True)  # For both rows: pasting changes no detection.
    torch.backends.cudnn.benchmark = True
    with torch.inference_mode(), torch.autocast("cuda", torch.float16):
        for label in ("torchvision", "torchvision, without pasting"):
            report(label, median(stream, lambda: peer([given]), 20), actual)
            peer.transform.postprocess = lambda result, *sizes: result
    ours("ours, FPN fusion off", "nms,topk", 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        action = {"accuracy": accuracy, "rounding": rounding, "speed": speed}[sys.argv[1]]
        action(*sys.argv[2:], folder=Path(scratch))
