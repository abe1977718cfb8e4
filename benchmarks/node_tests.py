"""ONNX's own node tests as bundles: those that ONNX Runtime passes, with tensors as inputs.

A test with several inputs comes again with all but the first as constants, as real models have
them. Our own sweeps are added.

python -m benchmarks.node_tests build FOLDER [PATTERN]    needs no GPU
python -m benchmarks.node_tests run FOLDER [PATTERN]      needs only what `build` wrote

A test is right, refused with a clear error, or else wrong, dead or hung. It exits 1 on those three.
`build` also gives each model, unchanged, to TensorRT's parser and builder alone.
"""

import collections
import copy
import functools
import json
import logging
import multiprocessing.connection
import os
import queue
import re
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import trtbuild
from benchmarks.node_sweeps import sweeps
from trtbuild.artifact.backends import choose
from trtbuild.backend.builder import Builder
from trtbuild.gpu.devices import find_gpu
from trtbuild.options.build import BuildOptions
from trtbuild.quiet import no_warnings
from trtbuild.shapes.ranges import Range
from trtbuild.verification.compare import compare

FAULTS = ("wrong", "died", "hung")
_SECONDS = 60
_RANDOM = re.compile("bernoulli|training_dropout(?!_zero)")


def _arrays(values) -> list[np.ndarray] | None:
    arrays = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values
    ]
    is_plain = all(isinstance(x, np.ndarray | np.generic) for x in arrays)
    return [*map(np.asarray, arrays)] if is_plain else None


def _frozen(original: onnx.ModelProto, feed: dict) -> tuple[onnx.ModelProto, dict]:
    model, (first, *others) = copy.deepcopy(original), feed.items()
    del model.graph.input[1:]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in others)
    model.ir_version = max(model.ir_version, 4)
    return model, dict([first])


@functools.cache
def cases() -> dict:
    """Each test's model, its inputs by name, and its expected outputs by name."""
    from onnx.backend.test.case.node import collect_testcases

    found = {}
    with no_warnings():
        for case in collect_testcases(None):
            sides = [*map(_arrays, case.data_sets[0])]
            if all(side is not None for side in sides) and not _RANDOM.search(case.name):
                ends = zip((case.model.graph.input, case.model.graph.output), sides, strict=True)
                feeds = [{v.name: x for v, x in zip(*end, strict=True)} for end in ends]
                name = case.name.removeprefix("test_")
                found[name] = case.model, *feeds
                if len(feeds[0]) > 1 and "_expanded" not in name:
                    found[f"{name}_constants"] = *_frozen(case.model, feeds[0]), feeds[1]
    return found | sweeps()


def fault_in(actual: dict, expected: dict, tolerance: float = 5e-3) -> str | None:
    """NaN must be where it is expected, and integers must be exact."""
    faults = []
    for name, want in expected.items():
        got = actual[name]
        if "float" in want.dtype.name:
            limit = max(tolerance, 2e-2 * (want.dtype.itemsize < 4))
            got, want = (
                np.nan_to_num(x.astype(float), nan=-77, posinf=np.inf, neginf=-np.inf)
                for x in (got, want)
            )
            fault = compare(got, want, limit).fault
        else:
            fault = None if np.array_equal(got.astype(want.dtype), want) else "it differs"
        faults += [f"{name}: {fault}"] if fault else []
    return "; ".join(faults) or None


def runs_on_the_cpu(path: Path, feed: dict, expected: dict) -> bool:
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    try:
        results = onnxruntime.InferenceSession(path).run(list(expected), feed)
        return not fault_in(dict(zip(expected, results, strict=True)), expected, 1e-3)
    except Exception:  # Its exceptions have no common base.
        return False


def build(name: str, folder: Path, **options) -> str:
    """Write the bundle, its inputs and its expected outputs, and say what came of it."""
    model, feed, expected = cases()[name]
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        if not runs_on_the_cpu(path, feed, expected):
            return "skipped"
        try:
            manifest = trtbuild.build(
                path, folder / f"{name}.trtb", data=[feed], builder_timeout=_SECONDS / 2, **options
            )
        except trtbuild.TrtbuildError as error:
            kind = "died" if "crashed" in error.message else "refused"
            return f"{'hung' if 'did not finish' in error.message else kind}: {error}"
    arrays = {
        f"{side}{key}": x for side, d in (("<", feed), (">", expected)) for key, x in d.items()
    }
    np.savez(
        folder / f"{name}.npz",
        **{k: x.astype(str) if x.dtype == object else x for k, x in arrays.items()},
    )
    return "on the host" if any(s.kind == "host" for s in manifest.segments) else "on the GPU"


@functools.cache
def _builder() -> Builder:
    return Builder(choose("auto", find_gpu()), BuildOptions(builder_timeout=_SECONDS / 2))


def alone(name: str, folder: Path) -> str:
    """Say whether TensorRT builds the model as it is. Its plan is not run, so it may be wrong."""
    model, feed, _ = cases()[name]
    profile = {
        key: Range.exactly(x.shape, Range.exactly(tuple(x.ravel().tolist())))
        if x.dtype.kind == "i"
        else Range.exactly(x.shape)
        for key, x in feed.items()
    }
    try:
        _builder().build(ir.serde.deserialize_model(model), [profile])[0].unlink()
    except trtbuild.TrtbuildError as error:
        if "crashed" in error.message or "did not finish" in error.message:
            _builder.cache_clear()
        return f"not built: {error}"
    return "built"


def run(name: str, folder: Path) -> str:
    arrays = np.load(folder / f"{name}.npz")
    feed, expected = ({k[1:]: arrays[k] for k in arrays if k[0] == side} for side in "<>")
    try:
        with trtbuild.load(folder / f"{name}.trtb") as session:
            faults = [fault_in(session.run(feed), expected) for _ in range(2)]
    except trtbuild.TrtbuildError as error:
        return f"refused: {error}"
    return f"wrong: {faults[0] or faults[1]}" if any(faults) else "right"


def _serve(action, folder: Path, pipe) -> None:
    while name := pipe.recv():
        try:
            pipe.send(action(name, folder))
        except Exception:
            pipe.send(f"died: {traceback.format_exc()[-500:]}")


def each(action, names: list[str], folder: Path) -> dict[str, str]:
    """In worker processes. One that dies, hangs or meets an error on the GPU is replaced."""
    context, idle = multiprocessing.get_context("fork"), queue.SimpleQueue()

    def one(name: str) -> str:
        try:
            worker, pipe = idle.get_nowait()
        except queue.Empty:
            pipe, theirs = context.Pipe()
            (worker := context.Process(target=_serve, args=(action, folder, theirs))).start()
        pipe.send(name)
        ready = multiprocessing.connection.wait([pipe, worker.sentinel], _SECONDS)
        result = pipe.recv() if pipe in ready else "died: a signal" if ready else "hung: no answer"
        if result.startswith(("died", "hung")) or (action is run and result != "right"):
            worker.kill()
        else:
            idle.put((worker, pipe))
        if result.startswith(("refused", *FAULTS)):
            print(name, " ".join(result.split())[:300], flush=True)
        return result

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = dict(zip(names, pool.map(one, names), strict=True))
    for worker in multiprocessing.active_children():
        worker.kill()
    return results


def _recorded(action, names: list[str], folder: Path, is_part: bool) -> dict[str, str]:
    """Add the results to those of earlier runs, if this is only a part, and print the counts."""
    record = folder / f"{action.__name__}.json"
    results = json.loads(record.read_text()) if is_part and record.exists() else {}
    results |= each(action, names, folder)
    record.write_text(json.dumps(results, indent=0))
    counts = collections.Counter(result.partition(":")[0] for result in results.values())
    told = ", ".join(f"{number} {kind}" for kind, number in counts.most_common())
    print(f"{'TensorRT alone' if action is alone else 'trtbuild'}: {told}", flush=True)
    return results


def main(action: str, folder: Path, pattern: str = "") -> bool:
    logging.disable(logging.WARNING)
    folder.mkdir(parents=True, exist_ok=True)
    names = list(cases()) if action == "build" else sorted(p.stem for p in folder.glob("*.trtb"))
    chosen = [name for name in names if re.search(pattern, name)]
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # Killed workers leave files behind.
        results = _recorded(build if action == "build" else run, chosen, folder, bool(pattern))
        if action == "build":
            passed = [name for name in chosen if results[name] != "skipped"]
            _recorded(alone, passed, folder, bool(pattern))
    return not any(result.startswith(FAULTS) for result in results.values())


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:]))
