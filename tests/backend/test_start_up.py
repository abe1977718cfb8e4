"""What a bundle stores so as to start quickly. None of it needs a GPU."""

import io
import logging
import zipfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.artifact import fingerprint
from trtbuild.artifact.storage import compiled_in, read_engine, write_engine
from trtbuild.backend.segments import Weights
from trtbuild.backend.uses import points_between
from trtbuild.files import file_digest
from trtbuild.plugins import compiler, cubins, tuning
from trtbuild.plugins.compiler import Device
from trtbuild.runtime.shared import arrays_in
from trtbuild.runtime.warming import problem_of
from trtbuild.shapes.ranges import Point, Range, excesses


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    model = models.save(
        "(float[N,T] x) => (float[N,4] y, int64[N,4] i) { y, i = TopK(x, k) }",
        folder / "model.onnx",
        k=[4],
    )
    data = [noise(2, 9), noise(5, 300)]
    trtbuild.build(model, folder / "m.trtb", data=data, plugins="topk", targets=["sm89"])
    return folder / "m.trtb"


def test_a_bundle_holds_the_cubins_for_its_targets(built):
    manifest, contents = read_engine(built)
    cubins.offer(compiled_in(manifest, contents))
    (program,) = tuning.rivals(problem_of(manifest.kernels[0]), Device(89, 84))
    assert cubins.stored(program, 89) == compiler.cubin(program, 89)
    assert not cubins.stored(program, 80)
    write_engine(Path("copy.trtb"), manifest, contents)
    assert Path("copy.trtb").read_bytes() == built.read_bytes()


def test_inspect_says_what_is_stored_and_sums_up_a_long_run_of_kernels(built, cli):
    manifest, contents = read_engine(built)
    long = replace(manifest, segments=manifest.segments * 9)
    write_engine(Path("m.trtb"), long, contents[:1] * 8 + contents)
    lines = [" ".join(line.split()) for line in cli("inspect m.trtb").stdout.splitlines()]
    assert {"0-8 kernel 9 TopK", "Stored for start-up: 1 cubin for sm89"} <= set(lines)
    assert cli("inspect m.trtb --all").stdout.count("TrtbuildTopK") == 9


@pytest.mark.parametrize("data", [None, b"other"])
def test_a_damaged_cubin_is_left_out_with_a_warning(built, data, caplog):
    with zipfile.ZipFile(built) as whole, zipfile.ZipFile("m.trtb", "w") as archive:
        for name in whole.namelist():
            if (own := data if name.startswith("compiled/") else whole.read(name)) is not None:
                archive.writestr(name, own)
    with caplog.at_level(logging.WARNING):
        assert not compiled_in(*read_engine(Path("m.trtb")))
    assert "compiled again" in caplog.text


def test_the_shapes_between_reach_from_min_to_max_and_stay_in_the_profile():
    profile = {"x": Range((0, 7, 16), (4, 7, 20), (8, 7, 1000), Range((-1, 2), (-1, 3), (-1, 9)))}
    points = points_between([profile])
    assert not any(excesses(profile, point) for point in points)
    assert (points[0].shapes["x"], points[-1]) == ((1, 7, 16), Point.at(profile, "max"))
    lengths = [point.shapes["x"][2] for point in points]
    assert max(np.divide(lengths[1:], lengths[:-1])) < 1.25


def test_a_header_of_another_folder_counts_as_a_source(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "FOLDER", tmp_path)
    monkeypatch.setattr(fingerprint, "FOLDER", tmp_path)
    for name, text in {"a/x.cu": '#include "b/y.cuh"', "b/y.cuh": '#include "z.cuh"'}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    digests, parts = set(), set()
    for text in ("one", "two"):
        Path("b/z.cuh").write_text(text)
        digests.add(compiler.sources_digest.__wrapped__("a"))
        parts.update(fingerprint.of_operators(["a"]).values())
    assert len(digests) == len(parts) == 2


def test_equal_weights_are_stored_once_and_nearly_equal_ones_twice():
    big = noise(128, 128).astype(ml_dtypes.bfloat16)
    nearly, small = big.copy(), noise(3, 5).T.astype(ml_dtypes.float8_e5m2)
    nearly[0, 1] = 7
    arrays, graph, weights = (
        (big, small, big.copy(), nearly, small),
        ir.Graph([], [], nodes=[]),
        Weights(),
    )
    values = [ir.Value(name=f"w{n}", const_value=ir.tensor(x)) for n, x in enumerate(arrays)]
    for value in values:
        graph.register_initializer(value)
    assert weights.store(values[:2], Path("first")) == {}
    assert weights.store(values[2:], Path("second")) == {"0": (file_digest(Path("first")), "0")}
    stored = arrays_in(Path("second").read_bytes())
    assert {n: (x.shape, x.tobytes()) for n, x in stored.items()} == {
        "1": (nearly.shape, nearly.tobytes()),
        "2": (small.shape, small.tobytes()),
    }


def test_constants_are_read_as_numpy_reads_them():
    arrays = {"0": noise(3, 5).T, "1": np.float32(2), "2": np.zeros((0, 4), np.int64)}
    np.savez(file := io.BytesIO(), **arrays)
    for name, array in arrays_in(file.getvalue()).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
    np.savez(objects := io.BytesIO(), a=np.array([None]))
    for data in (file.getvalue()[:-30], objects.getvalue()):
        with pytest.raises(ValueError, match="constant"):
            arrays_in(data)
