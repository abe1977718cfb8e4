import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.api.bench import Benchmark
from trtbuild.artifact.backends import Backend
from trtbuild.artifact.edges import Edges, Preprocess
from trtbuild.cli.bench import comparison
from trtbuild.runtime.bench import Latency, Timing
from trtbuild.verification.agreement import Share, agreement
from trtbuild.verification.detections import compare_detections


@pytest.fixture
def data():
    models.dense()
    return models.samples({"x": noise(n, 32, seed=n)} for n in (2, 3, 5))


def test_against_takes_the_coarser_tolerance_and_reports_the_tasks_terms(cli, data):
    trtbuild.build("model.onnx", "m.engine", data=data, precision="fp16", save_onnx="half.onnx")
    out = cli("verify model.onnx data --against half.onnx").stdout
    assert "3 of 3 cases within 0.02" in out and "10 of 10 (100%)" in out
    assert "detections" not in out
    cli("verify model.onnx data --against half.onnx --tolerance 1e-6", status=1)


def test_the_report_counts_the_rows_that_changed_class(cli, data):
    models.dense("other.onnx", seed=9)
    text = cli("verify other.onnx data --against model.onnx --json", status=1).stdout
    x = np.concatenate([np.load(path)["x"] for path in Path(data).iterdir()])
    a, b = (trtbuild.load(name).run(x)["y"] for name in ("other.onnx", "model.onnx"))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert json.loads(text)["agreement"]["y"] == {
        "top_class": {"same": (a.argmax(1) == b.argmax(1)).sum(), "of": 10},
        "row_cosine": pytest.approx(cosines.min(), abs=1e-5),
    }
    by_column = trtbuild.verify("other.onnx", data, model="model.onnx", class_axis=0)
    assert by_column.agreement["y"].top_class.of == 3 * 16


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--against model.onnx --model model.onnx", "one thing to compare with"),
        ("--against model.onnx --bisect", "give --model"),
        ("--against missing.engine", "no such engine"),
        ("--against two.onnx", "has other inputs"),
        ("--against two.onnx --junit two.onnx", "also an input"),
        ("--against model.onnx --class-axis 2", "no output has an axis 2"),
    ],
)
def test_what_cannot_be_compared_is_refused(cli, data, flags, words):
    models.save("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }", "two.onnx")
    assert words in cli(f"verify model.onnx data {flags}", status=2).stderr


@given(st.lists(st.integers(2, 4), min_size=1, max_size=5), st.integers(0, 99))
def test_scaling_keeps_the_agreement_and_negating_one_row_costs_just_that_row(shape, seed):
    want, axis = noise(*shape, seed=seed), 1 if len(shape) > 3 else -1
    rows, got = want.size // shape[axis], 3 * want
    same = agreement(got, want)
    assert (same.top_class, same.row_cosine) == (Share(rows, rows), pytest.approx(1))
    np.moveaxis(got, axis, -1)[(0,) * (len(shape) - 1)] *= -1
    changed = agreement(got, want)
    assert (changed.top_class, changed.row_cosine) == (Share(rows - 1, rows), pytest.approx(-1))


@pytest.mark.parametrize(
    ("got", "want", "same", "cosine"),
    [
        ([0.0, 0.0], [0.0, 0.0], 1, 1),
        ([0.0, 1.0], [1.0, 1.0], 1, 0.5**0.5),
        ([1.0, -np.inf], [2.0, -np.inf], 1, 1),
        ([np.nan, 0.0], [1.0, 0.0], 0, 0),
        ([7], [7], 1, None),
    ],
)
def test_ties_masks_and_nans(got, want, same, cosine):
    found = agreement(np.array(got), np.array(want))
    assert (found.top_class, found.row_cosine) == (Share(same, 1), pytest.approx(cosine))
    assert str(Share(99_999, 100_000)).endswith("(99.9%)")


def test_matched_detections_leave_the_padding_out():
    boxes = np.zeros((1, 100, 4), np.float32)
    boxes[0, :3] = [[0, 0, 9, 9], [20, 20, 30, 30], [40, 40, 60, 60]]
    want = {"count": np.array([[3]]), "boxes": boxes}
    got = {"count": np.array([[3]]), "boxes": boxes[:, [2, 1, 0, *range(3, 100)]]}
    got["boxes"][0, 0] += 10
    assert compare_detections(got, want, want, 0.02)["boxes"].agreement.detections == Share(2, 3)


def test_times_are_set_side_by_side():
    def result(**times):
        timings = [
            Timing({"x": (int(n[1:]),)}, 1, Latency(t, t, t), Latency(t + 10, 0, 0))
            for n, t in times.items()
        ]
        return Benchmark("a GPU", Backend("tensorrt", "11"), "fp32", 0, 1, timings)

    lines = comparison({"a": result(n1=10, n8=40), "b": result(n8=10, n9=50)}, {}).splitlines()
    assert [line.split()[:5] for line in lines[2:]] == [
        ["a", "10", "-", "20", "-"],
        ["a", "40", "1.00", "50", "1.00"],
        ["b", "10", "0.25", "20", "0.40"],
        ["b", "50", "-", "60", "-"],
    ]
    floats, pixels = result(n1=10), result(n1=5)
    floats.timings[0].shapes["x"], pixels.timings[0].shapes["x"] = (3, 8, 9), (8, 9, 3)
    edges = {"b": Edges(preprocess=Preprocess("x", "chw", (0,), (1,), False))}
    assert "0.50" in comparison({"a": floats, "b": pixels}, edges)


def test_several_engines_are_checked_before_any_is_timed(cli):
    assert "for one engine" in cli("bench a.engine b.trtb --baseline old.json", status=2).stderr
    assert "no such engine" in cli("bench a.engine b.trtb", status=2).stderr


@pytest.mark.gpu
def test_two_engines_on_a_gpu(cli, data):
    for name, precision in (("a.engine", "fp32"), ("b.trtb", "fp16")):
        trtbuild.build("model.onnx", name, data=data, precision=precision)
    assert "same top class" in cli("verify b.trtb data --against a.engine").stdout
    results = json.loads(cli("bench a.engine b.trtb data --json --iterations 5").stdout)
    assert {n: len(r["timings"]) for n, r in results.items()} == {"a.engine": 3, "b.trtb": 3}
    text = cli("bench a.engine b.trtb --iterations 5 --profile").stdout
    assert "ratio" in text and "b.trtb: Profile at" in text
