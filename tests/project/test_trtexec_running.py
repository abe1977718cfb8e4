import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from trtbuild.artifact.storage import read_manifest
from trtbuild.gpu.devices import find_gpu
from trtbuild.project import trtexec_reports as reports
from trtbuild.project.trtexec import parse
from trtbuild.project.trtexec_running import feed_for, point_for
from trtbuild.runtime.profiling import Profile, Row
from trtbuild.runtime.streams import Load, Query, Run, Span


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trtexec")
    text = "(float[N,4] x, int32[N] i) => (float[N,4] y) { y = Gather(x, i) }"
    shapes = {f"{c}_shapes": f"x:{n}x4,i:{n}" for c, n in (("min", 1), ("opt", 2), ("max", 4))}
    trtbuild.build(models.save(text, folder / "m.onnx"), folder / "m.engine", **shapes)
    return folder / "m.engine"


def test_the_flags_have_trtexecs_units_and_defaults(caplog):
    plain = parse(["--loadEngine=m"]).inference
    assert (plain.load, plain.streams) == (Load(10, 0.2, 3, copies=True, overlap=True), 1)
    flags = "--loadEngine=m --fp16 --iterations=5 --warmUp=50 --duration=-1 --noDataTransfers --streams=3 --useCudaGraph"
    given = parse(flags.split()).inference
    assert (given.load, given.streams, given.graphs) == (Load(5, 0.05, math.inf, False), 3, True)
    assert "do nothing: --fp16" in caplog.text


def test_inputs_are_raw_files(engine):
    (x := models.noise(3, 4)).tofile("c:x.bin")
    request = parse([f"--loadEngine={engine}", "--shapes=x*:3x4,i:3", "--loadInputs='x':c:x.bin"])
    manifest = read_manifest(engine)
    feed = feed_for(manifest, point_for(manifest, request.timed_at), request.inference.inputs)
    np.testing.assert_equal(feed, {"x": x, "i": np.zeros(3)})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--loadInputs=x:x.bin", "has 48 bytes, and x takes 32"),
        ("--loadInputs=z:x.bin", "no input 'z'"),
        ("--loadInputs=x:gone", "no such file: gone"),
        ("--loadInputs=x.bin", "write name:file"),
        ("--shapes=x:9x4,i:9", "above the max of 4"),
        ("--iterations=1.5", "a whole number"),
        ("--duration=nan", "cannot be 'nan'"),
        ("--infStreams=0", "from 1 to 64"),
        ("--percentile=50,101", "cannot be '101'"),
        ("--useCudaGraph --noCudaGraph", "cannot go together"),
        ("--saveEngine=n.engine", "cannot go together"),
        ("--exportTimes={engine}.json", "is also an input"),
        ("--loadInputs=x:x.bin --exportOutput=x.bin", "is also an input"),
        ("--exportTimes=t --exportProfile=t", "two outputs"),
        ("--dumpProfile --skipInference", "needs a run"),
    ],
)
def test_refusals(cli, engine, flags, words):
    models.noise(3, 4).tofile("x.bin")
    assert (
        words
        in cli(f"trtexec --loadEngine={engine} {flags.format(engine=engine)}", status=2).stderr
    )
    assert Path("x.bin").stat().st_size == 48


@pytest.mark.skipif(bool(find_gpu()), reason="it would run")
def test_with_no_gpu_what_is_asked_for_is_not_passed_over(cli, engine):
    assert "needs an NVIDIA GPU" in cli(f"trtexec --loadEngine={engine}", status=3).stderr
    assert "needs a GPU" in cli("trtexec --onnx=m.onnx --exportTimes=t.json", status=3).stderr


def test_the_summary_and_the_json():
    def query(n):  # It begins each 200 ms, and computes for n ms.
        at = 200.0 * n
        return Query(
            Span(at, at + 0.5),
            Span(at, at + 1),
            Span(at + 1, at + 1 + n),
            Span(at + 1 + n, at + 3 + n),
        )

    run = Run(7, [*map(query, range(1, 101))])
    text = "\n".join(reports.timing_lines(run, Load(), 10, [90, 99]))
    assert (
        "GPU Compute Time: min = 1 ms, max = 100 ms, mean = 50.5 ms, median = 50.5 ms, percentile(90%) = 90 ms, percentile(99%) = 99 ms"
        in text
    )
    assert "GPU latency: 5.5 ms - Host latency: 8.5 ms (enqueue 0.5 ms)" in text
    assert float(re.search(r"Throughput: (\S+) qps", text)[1]) == pytest.approx(100 / 19.903, 1e-5)
    assert json.loads(reports.times_json(run))[0] == {
        "startEnqMs": 200, "endEnqMs": 200.5, "startH2dMs": 200, "endH2dMs": 201,
        "startComputeMs": 201, "endComputeMs": 202, "startD2hMs": 202, "endD2hMs": 204,
        "h2dMs": 1, "computeMs": 1, "d2hMs": 2, "latencyMs": 4,
    }  # fmt: skip
    rows = [Row("kernel", "k", 1e3, 2e3, 1, "", [], 0, layer) for layer in ('"a"', '"a"', "b", "c")]
    assert json.loads(reports.profile_json(Profile(rows, 4e3, 5)))[:2] == [
        {"count": 5},
        {"name": '"a"', "timeMs": 20, "averageMs": 4, "medianMs": 2, "percentage": 50},
    ]
