"""Triton joins requests along the first axis, so it must be proved to be a batch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.artifact.storage import read_engine, write_engine
from trtbuild.compiler.analysis.batching import why_not_batched
from trtbuild.compiler.normalise import normalise
from trtbuild.model.load import load_model
from trtbuild.shapes.ranges import Range

WEIGHTS = {"w": noise(8, 8), "table": noise(9, 4, 8), "zero": 0, "one": 1, "first": [0], "back": [-1],
           "never": [-99], "rows": [-1, 8], "again": [-1, 4, 8], "turned": [4, -1, 8], "column": [-1, 1, 1]}  # fmt: skip
COUNT = "d = Shape(x)  n = Gather(d, zero)"


@pytest.mark.parametrize(
    ("body", "is_batched"),
    [
        ("m = MatMul(x, w)  y = Softmax(m)", True),
        ("r = Reshape(x, rows)  m = Gemm(r, w)  y = Reshape(m, again)", True),
        ("t = Transpose<perm=[1,0,2]>(x)  s = Softmax(t)  y = Transpose<perm=[1,0,2]>(s)", True),
        ("d = Shape(x)  c = ConstantOfShape(d)  y = Concat<axis=1>(c, x)", True),
        (f"{COUNT}  i = Range(zero, n, one)  y = Gather(x, i)", True),
        ("y = Softmax<axis=0>(x)", False),
        ("y = CumSum(x, zero)", False),
        ("m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)", False),
        ("y = Slice(x, back, never, first, back)", False),
        ("t = Transpose<perm=[1,0,2]>(x)  y = Reshape(t, again)", False),
        ("r = Reshape(x, turned)  y = Transpose<perm=[1,0,2]>(r)", False),
        ("r = Flatten(x)  g = Gemm<transB=1>(r, r)  y = MatMul(g, r)", False),
        (f"{COUNT}  f = Cast<to=1>(n)  y = Div(x, f)", False),
        (f"{COUNT}  i = Range(zero, n, one)  p = Gather(table, i)  y = Add(x, p)", False),
        (f"{COUNT}  i = Range(zero, n, one)  f = Cast<to=1>(i)  c = Reshape(f, column)  y = Add(x, c)", False),
    ],
)  # fmt: skip
def test_the_proof_agrees_with_running_the_rows_apart(body, is_batched):
    path = models.save(f"(float[N,4,8] x) => (float[] y) {{ {body} }}", **WEIGHTS)
    normalise(model := load_model(path).ir)
    assert (
        why_not_batched(model, {"x": Range((1, 4, 8), (2, 4, 8), (9, 4, 8))}) is None
    ) == is_batched
    session, x = trtbuild.load(path), noise(3, 4, 8)
    apart = np.concatenate([session.run(row[None])["y"] for row in x])
    assert np.allclose(apart, session.run(x)["y"], atol=1e-5) == is_batched


def batch_in_config():
    return int(Path("repo/m/config.pbtxt").read_text().split("max_batch_size:")[1].split()[0])


def test_an_axis_that_is_not_proved_is_not_batched(cli):
    path = models.save("(float[T,8] x) => (float[T,8] y) { y = Softmax<axis=0>(x) }")
    trtbuild.build(path, "m.engine", data=[noise(1, 8), noise(9, 8)])
    assert "y (Softmax) mixes its rows" in cli("export triton m.engine -o repo").stderr
    assert batch_in_config() == 0
    cli("export triton m.engine -o repo --assume-batch")
    assert batch_in_config() == 9


def test_joined_requests_must_fit_one_profile(cli):
    short, long = ({"min": "x:1x1", "opt": most, "max": most} for most in ("x:32x8", "x:2x512"))
    first = {f"{corner}_shapes": shapes for corner, shapes in short.items()}
    trtbuild.build(models.relu(), "m.engine", more_shapes=[long], **first)
    assert "no profile holds x = 32x512" in cli("export triton m.engine -o repo").stderr
    assert batch_in_config() == 0
    cli("export triton m.engine -o repo --python")
    assert batch_in_config() == 32


def test_a_version_compatible_plan_names_tritons_switch(cli):
    trtbuild.build(models.dense(), "m.engine", opt_shapes="x:1x32")
    manifest, contents = read_engine(Path("m.engine"))
    write_engine(
        Path("m.engine"), replace(manifest, options={"version_compatible": True}), contents
    )
    assert "tensorrt,version-compatible=true" in cli("export triton m.engine -o repo").stderr
