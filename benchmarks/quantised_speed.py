"""INT8 and FP8 bundles beside our FP16 one, each under a CUDA graph with its inputs on the device.

python -m benchmarks.quantised_speed [NAME...] [--precisions fp16,int8,fp8] [--layers N]

Each is built with no plugin flags, in a process of its own, side by side. Once all are ready they
take turns to be timed. The first rows of each answer are checked against the CPU's run of the graph
that was built. This measures speed, not accuracy: the weights are seeded, so they are calibrated on
a few rows of noise, under a budget that leaves no layer in FP16 for its error.
"""

import argparse
import logging
import multiprocessing
import statistics
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import trtbuild
from benchmarks.architectures import ARCHITECTURES, Architecture, export
from benchmarks.timing import bare, median, readiness
from tests.models import relative_error
from trtbuild.gpu.devices import find_gpu
from trtbuild.gpu.driver import Context, Graph, Stream

NAMES, PRECISIONS = ("resnet50", "bert", "vit"), ("fp16", "int8", "fp8")
BATCH, CHECKED_ROWS, SAMPLES = 32, 2, 4
BUDGET, TARGET, ROUNDS = 10.0, 0.7, 5
CLOSE = 3e-3
"""An error that FP16 alone may give."""


def architecture_of(name: str) -> Architecture:
    known = ARCHITECTURES[name]
    return replace(known, timed=(BATCH, *known.timed[1:]), small=(1, *known.timed[1:]))


def rows(feed: dict, start: int, count: int = 1) -> dict:
    return {name: array[start : start + count] for name, array in feed.items()}


def prepare(name: str, folder: Path, layers: int | None) -> None:
    """Write the model, its calibration on other rows than those checked, and its FP32 answer."""
    architecture, path = architecture_of(name), folder / f"{name}.onnx"
    module, (feed, small) = architecture.module(), architecture.samples()
    for each in module.modules():
        if layers and isinstance(each, torch.nn.ModuleList):
            del each[layers:]
    checked = rows(feed, 0, CHECKED_ROWS)
    export(module, [checked, small], path, dynamo=architecture.dynamo)
    samples = [rows(feed, CHECKED_ROWS + n) for n in range(SAMPLES)]
    trtbuild.collect(path, samples, folder / f"{name}.pbtxt", calibrate=True)
    with trtbuild.load(path) as original:
        np.save(folder / f"{name}.npy", original.run(checked)["y"])


def built(name: str, precision: str, folder: Path, plugins: str):
    """Return the bundle's path, its share that is quantised, and the CPU's answer."""
    (feed, small), stem = architecture_of(name).samples(), folder / f"{name}-{precision}"
    shapes = [{key: array.shape for key, array in each.items()} for each in (small, feed, feed)]
    options = dict(zip(("min_shapes", "opt_shapes", "max_shapes"), shapes, strict=True))
    if precision != "fp16":
        options |= {"calib": folder / f"{name}.pbtxt", "error_budget": BUDGET}
    else:
        options = {"data": [feed, feed, small]}  # The same profile, with magnitudes.
    engine, graph = stem.with_suffix(".trtb"), stem.with_suffix(".onnx")
    manifest = trtbuild.build(
        folder / f"{name}.onnx",
        engine,
        precision=precision,
        plugins=plugins,
        no_check=True,
        save_onnx=graph,
        **options,
    )
    with trtbuild.load(graph) as on_the_cpu:
        wanted = on_the_cpu.run(rows(feed, 0, CHECKED_ROWS))["y"]
    return engine, manifest.quantisation.share if manifest.quantisation else 0, wanted


def judged(got: np.ndarray, wanted: np.ndarray, exact: np.ndarray) -> dict:
    """Return the errors among the GPU's, the CPU's and FP32's answers, and any fault.

    A sum that differs in its last bit may take the next level, and all that follows then rounds
    differently too. So right answers have equal errors, which at worst are independent.
    """
    errors = apart, on_gpu, on_cpu = [
        relative_error(*pair) for pair in ((got, wanted), (got, exact), (wanted, exact))
    ]
    agrees = apart <= max(2**0.5 * on_cpu, CLOSE) and on_gpu <= max(1.1 * on_cpu, CLOSE)
    return {"errors": errors} | ({} if agrees else {"fault": "it does not agree with the CPU"})


def serve(name: str, precision: str, folder: Path, plugins: str, prepared, pipe) -> None:
    """Get ready, say so, and then time it at each request of the main process."""
    try:
        prepared.wait()
        engine, share, wanted = built(name, precision, folder, plugins)
        feed = architecture_of(name).samples()[0]
        with Context(0):
            stream, capture = Stream(), Stream(blocking=False)
            session = trtbuild.load(engine, stream=stream.handle)
            got = session.run(feed)["y"][:CHECKED_ROWS]
            facts = {"share": share} | judged(got, wanted, np.load(folder / f"{name}.npy"))
            enqueue = bare(session, feed)
            graph = Graph(capture, lambda: enqueue(capture))
            pipe.send(facts)
            while pipe.recv():
                pipe.send(median(stream, lambda: graph.launch(stream), 50))
    except Exception:
        pipe.send({"fault": traceback.format_exc()[-600:]})


def measure(options: argparse.Namespace, folder: Path) -> dict:
    context, pipes = multiprocessing.get_context("fork"), {}  # Nothing has touched the GPU yet.

    def preparer(name: str, prepared) -> None:
        try:
            prepare(name, folder, options.layers)
        finally:
            prepared.set()

    for name in options.names:
        prepared = context.Event()
        context.Process(target=preparer, args=(name, prepared)).start()
        for precision in options.precisions:
            pipes[name, precision], theirs = context.Pipe()
            arguments = name, precision, folder, options.plugins, prepared, theirs
            context.Process(target=serve, args=arguments).start()
            theirs.close()
    results = readiness(pipes, options.patience)
    for _ in range(ROUNDS):
        for key in (key for key in pipes if "errors" in results[key]):
            pipes[key].send("time")
            results[key].setdefault("times", []).append(pipes[key].recv())
    for child in multiprocessing.active_children():
        child.kill()
    return results


def report(results: dict, names: list[str]) -> None:
    times = {key: statistics.median(r["times"]) for key, r in results.items() if "times" in r}
    print(f"on {find_gpu(0)}, at batch {BATCH}; errors are relative, on {CHECKED_ROWS} rows")
    heads = "µs", "over FP16", "quantised", "GPU to CPU", "GPU to FP32", "CPU to FP32"
    print(f"{'':16}", *(f"{head:>13}" for head in heads), sep="")
    for (name, precision), result in results.items():
        cells = []
        if spent := times.get((name, precision)):
            cells = [f"{spent:,.0f}", f"{spent / times.get((name, 'fp16'), np.nan):.3f}"]
            cells += [f"{result['share']:.1%}", *(f"{error:.4f}" for error in result["errors"])]
        label, fault = f"{name} {precision}", result.get("fault", "")
        print(f"{label:16}", *(f"{cell:>13}" for cell in cells), fault and f"  {fault}", sep="")
    for name in names:
        right = {
            key[1]: t for key, t in times.items() if key[0] == name and "fault" not in results[key]
        }
        if (usual := right.pop("fp16", None)) and right:
            ratio = min(right.values()) / usual
            verdict = "meets" if ratio <= TARGET else "misses"
            print(f"{name}: {ratio:.3f} of FP16's time, which {verdict} the target of {TARGET}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    parser.add_argument("--precisions", default=PRECISIONS, type=lambda text: text.split(","))
    parser.add_argument("--layers", type=int, help="keep only so many of a transformer's")
    parser.add_argument("--plugins", default="auto", help="as for `trtbuild build`")
    parser.add_argument("--patience", type=float, default=1800, help="seconds to get ready")
    options = parser.parse_args()
    options.names = options.names or list(NAMES)
    if unknown := {*options.names} - {*ARCHITECTURES} | {*options.precisions} - {*PRECISIONS}:
        parser.error(f"there is no model or precision called {', '.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        report(measure(options, Path(folder)), options.names)


if __name__ == "__main__":
    main()
