"""A bundle starts from what it stores, and compiles where that does not serve."""

import json
import os
import subprocess
import sys
import zlib
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise, relative_error
from tests.plugins.native.conftest import library as library
from trtbuild.artifact.storage import read_engine, write_engine

pytestmark = pytest.mark.gpu

W, V = noise(256, 256, seed=1, scale=0.06), noise(256, 256, seed=2, scale=0.06)
PROGRAM = """
import logging, sys, numpy as np, trtbuild
logging.basicConfig()
with trtbuild.load(sys.argv[1]) as session:
    np.savez("results.npz", *(session.run(x)["y"] for x in np.load("feeds.npz").values()))
"""


def expected(x):
    return np.sort(np.maximum(np.maximum(x @ W, 0) @ V, 0) @ W, 1)[:, ::-1][:, :8]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    model = models.save(
        """(float[N,256] x) => (float[N,8] y) { a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, v)
        d = Relu(c)  e = MatMul(d, w)  y, i = TopK(e, k) }""",
        folder / "model.onnx",
        w=W,
        v=V,
        k=[8],
    )
    data = [noise(rows, 256) for rows in (3, 40, 40, 700)]
    trtbuild.build(model, folder / "m.trtb", data=data, precision="fp16", plugins="linear")
    return folder / "m.trtb"


def deployed(engine, rows=(3, 40, 700), **environment):
    """Run it in a new process with an empty cache. Return its log, and what it put in the cache."""
    feeds = [noise(count, 256) for count in rows]
    np.savez("feeds.npz", *feeds)
    environment = os.environ | {"TRTBUILD_CACHE": "empty"} | environment
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, engine], env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    for x, y in zip(feeds, np.load("results.npz").values(), strict=True):
        assert relative_error(y, expected(x)) < 5e-3
    return done.stderr, {path.parent.name for path in Path("empty").glob("*/[!.]*")}


def changed(engine, change):
    """With each compiled file's name and bytes passed through `change`."""
    manifest, contents = read_engine(engine)
    count = len(manifest.segments)
    pairs = [change(e.name, x) for e, x in zip(manifest.compiled, contents[count:], strict=True)]
    entries = [
        replace(manifest.compiled[0], name=n, digest=sha256(x).hexdigest()) for n, x in pairs
    ]
    files = [*contents[:count], *(data for _, data in pairs)]
    write_engine(Path("other.trtb"), replace(manifest, compiled=entries), files)
    return "other.trtb"


def test_a_deployment_neither_compiles_nor_tunes(built):
    manifest, _ = read_engine(built)
    assert manifest.tiles and any(entry.name.startswith("runtime-") for entry in manifest.compiled)
    log, cached = deployed(built)
    assert not log and not cached - {"runtime"}


def test_shapes_that_were_not_collected_compile_nothing(built):
    assert "kernels" not in deployed(built, (4, 36, 150, 330, 650))[1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda name, data: (name.replace("-sm", "-sm1"), data), "for another GPU"),
        (lambda name, data: (f"0{name}", data), "other sources"),
        (lambda name, data: (name, data[: len(data) // 2]), "it is damaged"),
        (lambda name, data: (name, zlib.compress(b"no cubin\0")), "CUDA failed"),
    ],
)
def test_what_does_not_serve_is_compiled_with_a_line_in_the_log(built, change, words):
    def cubins_only(name, data):
        return (name, data) if name.startswith("runtime-") else change(name, data)

    log, cached = deployed(changed(built, cubins_only), (40,))
    assert words in log and "kernels" in cached


def test_the_native_core_gives_the_same_answers(built, library):
    deployed(built)
    before = [*np.load("results.npz").values()]
    deployed(built, TRTBUILD_LIBRARY=str(library))
    for a, b in zip(before, np.load("results.npz").values(), strict=True):
        np.testing.assert_array_equal(a, b)


def test_a_rebuild_stores_its_own(built, cli):
    trtbuild.build(
        built.with_name("model.onnx"),
        "m.trtb",
        data=[noise(9, 256), noise(20, 256)],
        precision="fp16",
        plugins="linear",
    )
    with trtbuild.load("m.trtb", rebuild=True) as session:
        session.run(noise(30, 256))
    assert json.loads(cli("inspect m.trtb --json").stdout)["compiled"]
    assert not deployed("m.trtb", (9,))[1] - {"runtime"}
