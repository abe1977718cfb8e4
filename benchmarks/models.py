"""Whole models in FP16 beside their peers, each under a CUDA graph with its inputs on the device.

python -m benchmarks.models [NAME...] [--ways WAY,...] [--kernels] [--other-exporter] [--json FILE]

The plan and the bundle are built with no plugin flags. Each way of running each model is prepared
in a process of its own, side by side. Once all are ready they take turns: the answer is checked
against PyTorch's in FP32, and then timed. With no NAME it runs the ten ordinary models.
"""

import argparse
import collections
import json
import logging
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import trtbuild
from benchmarks import plain
from benchmarks.architectures import ARCHITECTURES, ORDINARY, export
from benchmarks.timing import bare, median, readiness, torch_stream
from tests.models import relative_error
from trtbuild.gpu.driver import Graph, Stream
from trtbuild.quiet import no_warnings

PYTORCH, OURS = ("torch", "compile"), ("plan", "bundle")
PEERS = (*PYTORCH, "plain")
WAYS = (*PEERS, *OURS)
FLOPS, BYTES = 790e6, 3e6
"""In a µs on an H100, as measured with a large matrix product and a large copy."""
TOLERANCE = 2e-2
"""Of our own ways. A peer is timed whatever its error."""
ROUNDS = 3


def export_once(name: str, folder: Path, other_exporter: bool) -> None:
    """Write the model, its answer in FP32 without TF32, and the least time that it could take."""
    architecture = ARCHITECTURES[name]
    module, samples = architecture.module(), architecture.samples()
    export(module, samples, folder / f"{name}.onnx", dynamo=architecture.dynamo != other_exporter)
    torch.backends.cudnn.allow_tf32 = False
    inputs = [torch.from_numpy(x).cuda() for x in samples[0].values()]
    with torch.no_grad():
        answer = module.cuda()(*inputs)
        with FlopCounterMode(display=False) as counter, torch.backends.cudnn.flags(enabled=False):
            module(*inputs)
    layers = (layer for layer in module.modules() if not isinstance(layer, torch.nn.Embedding))
    weights = sum(2 * each.numel() for layer in layers for each in layer.parameters(recurse=False))
    moved = weights + sum(x.nbytes for x in (*inputs, answer))
    (folder / f"{name}.bound").write_text(
        str(max(counter.get_total_flops() / FLOPS, moved / BYTES))
    )
    np.save(folder / f"{name}.npy", answer.cpu().numpy())


def in_pytorch(name: str, is_compiled: bool):
    architecture = ARCHITECTURES[name]
    module = architecture.module().cuda().half()
    inputs = [torch.from_numpy(x).cuda() for x in architecture.samples()[0].values()]
    inputs = [x.half() if x.is_floating_point() else x for x in inputs]
    if architecture.is_convolutional:
        module = module.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    torch.backends.cudnn.benchmark = True
    module, graph = torch.compile(module) if is_compiled else module, torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(3):
            module(*inputs)
        with torch.cuda.graph(graph):
            answer = module(*inputs)
    return graph.replay, lambda held=(module, inputs): answer.float().cpu().numpy()


def in_trtbuild(name: str, way: str, folder: Path, stream: Stream):
    samples = ARCHITECTURES[name].samples()
    engine = folder / f"{name}-{way}{'.engine' if way == 'plan' else '.trtb'}"
    trtbuild.build(
        folder / f"{name}.onnx",
        engine,
        data=[samples[0], *samples],  # So that opt is the shape that is timed, as for `plain`.
        precision="fp16",
        no_check=True,
    )
    session, capture = trtbuild.load(engine, stream=stream.handle), Stream(blocking=False)
    enqueue = bare(session, samples[0])
    graph = Graph(capture, lambda: enqueue(capture))
    return lambda: graph.launch(stream), lambda: session.run(samples[0])["y"]


def kernels_of(replay) -> list[tuple[float, int, str]]:
    """Microseconds, launches and name, the longest first. An overlap counts for the earlier."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with no_warnings(), torch.profiler.profile(activities=activities) as profile:
        replay()
        torch.cuda.synchronize()
    times, before = collections.defaultdict(list), 0
    events = (event for event in profile.events() if event.device_time)
    for event in sorted(events, key=lambda event: event.time_range.end):
        start, before = max(event.time_range.start, before), event.time_range.end
        times[re.sub(r"_0x\w+|(_pointwise){2,}", "", event.name)].append(before - start)
    return sorted(((sum(each), len(each), name) for name, each in times.items()), reverse=True)


def serve(name: str, way: str, folder: Path, exported, cores, pipe) -> None:
    """Get ready, say so, and then answer each request of the main process."""
    try:
        if way not in PYTORCH:
            exported.wait()
        with cores:
            stream = torch_stream()
            if way in OURS:
                replay, answer = in_trtbuild(name, way, folder, stream)
            elif way == "plain":
                samples = ARCHITECTURES[name].samples()
                replay, answer = plain.prepare(folder / f"{name}.onnx", samples)
            else:
                replay, answer = in_pytorch(name, way == "compile")
            replay()
        exported.wait()
        error = relative_error(answer(), np.load(folder / f"{name}.npy"))
        is_timed = error <= TOLERANCE or way in PEERS
        pipe.send({"error": error} if is_timed else {"fault": f"its error is {error:.3g}"})
        while request := pipe.recv():
            pipe.send(kernels_of(replay) if request == "kernels" else median(stream, replay, 50))
    except Exception:
        pipe.send({"fault": traceback.format_exc()[-600:]})


def measure(names: list[str], folder: Path, options: argparse.Namespace) -> dict:
    context = multiprocessing.get_context("fork")  # Nothing has touched the GPU yet.
    cores, pipes, workers = context.Semaphore(2 * len(os.sched_getaffinity(0))), {}, {}
    exported = {name: context.Event() for name in names}

    def exporter(name: str) -> None:
        try:
            export_once(name, folder, options.other_exporter)
        finally:
            exported[name].set()

    for name in names:
        context.Process(target=exporter, args=(name,)).start()
        for way in options.ways:
            pipes[name, way], theirs = context.Pipe()
            arguments = name, way, folder, exported[name], cores, theirs
            workers[name, way] = context.Process(target=serve, args=arguments)
            workers[name, way].start()
            theirs.close()
    results = readiness(pipes, options.patience)
    ready = {key: pipe for key, pipe in pipes.items() if "fault" not in results[key]}
    for key in pipes.keys() - ready.keys():
        workers[key].kill()
    for _ in range(ROUNDS):
        for key, pipe in ready.items():
            pipe.send("time")
            results[key].setdefault("times", []).append(pipe.recv())
    report(results, names, options.ways, folder)
    engines = {k: pipe for k, pipe in ready.items() if options.kernels and k[1] not in PYTORCH}
    for pipe in engines.values():  # The profiler takes seconds to start, so all start it at once.
        pipe.send("kernels")
    for pipe in engines.values():
        pipe.recv()
    for (name, way), pipe in engines.items():
        pipe.send("kernels")
        results[name, way]["kernels"] = pipe.recv()
        for total, count, kernel in results[name, way]["kernels"]:
            print(f"{name:12}{way:10}{total:8.1f} {count:4} x {kernel[:110]}")
    for child in multiprocessing.active_children():
        child.kill()
    return results


def report(results: dict, names: list[str], ways: list[str], folder: Path) -> None:
    times = {key: statistics.median(r["times"]) for key, r in results.items() if "times" in r}
    for (name, way), result in results.items():
        if "fault" in result:
            print(f"{name}, {way}: {result['fault']}")
    print(f"µs on {torch.cuda.get_device_name()}, with the relative error in thousandths")
    print(f"{'':12}", *(f"{way:>14}" for way in (*ways, "bound", "over the best")), sep="")
    ratios = {}
    for name in names:
        cells = [
            f"{times[key]:,.0f} ({results[key]['error'] * 1e3:.1f})" if key in times else ""
            for key in ((name, way) for way in ways)
        ]
        bound = folder / f"{name}.bound"
        cells.append(f"{float(bound.read_text()):.0f}" if bound.exists() else "")
        peers = [times[name, way] for way in PEERS if (name, way) in times]
        if peers and (name, "bundle") in times:
            ratios[name] = times[name, "bundle"] / min(peers)
            cells.append(f"{ratios[name]:.3f}")
        print(f"{name:12}", *(f"{cell:>14}" for cell in cells), sep="")
    if ordinary := [ratios[name] for name in ORDINARY if name in ratios]:
        print(
            f"the bundle over the best peer, on {len(ordinary)} of the ten: geometric mean "
            f"{statistics.geometric_mean(ordinary):.3f}, worst {max(ordinary):.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--ways", default=",".join(WAYS), type=lambda text: text.split(","))
    parser.add_argument("--kernels", action="store_true", help="list each engine's kernels by time")
    parser.add_argument("--other-exporter", action="store_true", help="flip each model's `dynamo`")
    parser.add_argument("--patience", type=float, default=1800, help="seconds to get ready")
    parser.add_argument("--json", type=Path, help="also write every result here")
    options = parser.parse_args()
    names = options.names or list(ORDINARY)
    if unknown := {*names} - {*ARCHITECTURES} | {*options.ways} - {*WAYS}:
        parser.error(f"there is no model or way called {', '.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        results = measure(names, Path(folder), options)
    if options.json:
        options.json.write_text(json.dumps({" ".join(key): r for key, r in results.items()}))


if __name__ == "__main__":
    main()
