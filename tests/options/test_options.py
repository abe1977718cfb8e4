"""Each option is defined once, so the command line, TOML and the fingerprint must agree on it."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild import BuildOptions, flags
from trtbuild.cli.build import command
from trtbuild.project.config import read_project
from trtbuild.project.staleness import assess

BASE = {"data": "a.npy"}
SHAPES, NMS = {"opt-shapes": "x:4x32"}, BASE | {"append-nms": True}
# Each option's value to try, and the other options that it needs.
CHANGES_THE_ENGINE = {
    "ranges": ("b.pbtxt", {"ranges": "a.pbtxt"}),
    "min-shapes": ("x:1x32", SHAPES),
    "opt-shapes": ("x:5x32", SHAPES),
    "max-shapes": ("x:9x32", SHAPES),
    **{key: (value, BASE | {"precision": "int8"}) for key, value in {
        "error-budget": 0.5, "calib-method": "max", "no-smoothing": True, "calib": "a.pbtxt",
    }.items()},
    **{key: (value, NMS) for key, value in {
        "nms-head": "yolov5", "nms-classes": 3, "score-threshold": 0.5, "iou-threshold": 0.5, "max-detections": 7,
    }.items()},
    **{key: (value, BASE) for key, value in {
        "data": "b.npy", "profiles": 2, "headroom": "25%", "batch": 8, "precision": "bf16", "plugins": "nms",
        "keep-fp32": "h", "on-host": "h", "no-check": True, "check-seconds": 5.0, "verify-data": "b.npy", "tolerance": 0.5,
        "tune": True, "verify": True, "append-nms": True, "backend": "tensorrt", "workspace": "1GiB",
        "optimization-level": 0, "target": "sm89", "version-compatible": True, "no-tf32": True,
        "hardware-compatibility": "ampere-plus", "plugin-library": "a.npy", "embed-plugins": True, "resize": "8x8", "pad-to-multiple": 32,
        "mean": "0.5", "std": "0.5", "bgr": True, "images-per-sample": 2,
        "outputs": "h", "io-precision": "fp16", "preprocess": True,
    }.items()},
}  # fmt: skip
# The GPU that `device` chooses counts as the target, and a timing cache only spares measuring.
LEAVES_IT = {
    "save-onnx": "saved.onnx", "dump-passes": "passes", "timing-cache": "timing", "builder-timeout": 5.0, "device": 1,
}  # fmt: skip
EVERY = CHANGES_THE_ENGINE | {key: (value, BASE) for key, value in LEAVES_IT.items()}


@pytest.fixture(autouse=True)
def files(own_folder):
    models.dense()
    for name, rows in (("a", 2), ("b", 3)):
        np.save(f"{name}.npy", noise(rows, 32))
        Path(f"{name}.pbtxt").write_text(
            f'shape_range_info {{ name: "x" min_shape: [1,32] opt_shape: [1,32] max_shape: [{rows},32] }}'
        )


def entry(keys):
    keys = {"model": "model.onnx", "output": "m.engine"} | keys
    rows = (f"{key} = {json.dumps(value)}" for key, value in keys.items())
    Path("trtbuild.toml").write_text("[engines.m]\n" + "\n".join(rows))
    return read_project(Path("trtbuild.toml")).entries[0]


def test_every_option_is_tried_here():
    names = {flag.name for flag in flags.of(BuildOptions).values()}
    assert names == {key if key == "no-check" else key.removeprefix("no-") for key in EVERY}
    assert {f.name for f in dataclasses.fields(BuildOptions)} - flags.of(BuildOptions).keys() == {
        "more_shapes"
    }
    one = BuildOptions(opt_shapes="x:4x32")
    two = dataclasses.replace(one, more_shapes=[{"opt": "x:5x32"}])
    assert one.fingerprint(Path("m.engine")) != two.fingerprint(Path("m.engine"))


@pytest.mark.parametrize("key", [key for key in EVERY if key != "device"])
def test_the_fingerprint_changes_just_when_the_engine_may(key):
    value, base = EVERY[key]
    before, after = (
        assess(entry(k), to_build=False).wanted.key for k in (base, base | {key: value})
    )
    assert (before != after) == (key in CHANGES_THE_ENGINE)


@pytest.mark.parametrize("key", EVERY)
def test_a_flag_and_its_key_mean_the_same(key):
    keys = EVERY[key][1] | {key: EVERY[key][0]}
    words = [f"--{name}" + ("" if value is True else f"={value}") for name, value in keys.items()]
    given = command.make_context("build", ["model.onnx", "-o", "m.engine", *words]).params
    typed = BuildOptions(**{name: given[name] for name in flags.of(BuildOptions)})
    stored = entry(keys).options
    assert typed.recorded() == stored.recorded()
    for name in flags.of(BuildOptions).keys() - {"batch"}:
        assert str(getattr(typed, name)) == str(getattr(stored, name))


@pytest.mark.parametrize(
    "wrong",
    [
        {"device": -1},
        {"iou_threshold": float("nan")},
        {"backend": "cpu"},
        {"workspace": "2GiB"},
        {"precision": None},
    ],
)
def test_limits_and_choices_hold_in_python_too(wrong):
    with pytest.raises(trtbuild.InputError, match=next(iter(wrong)).replace("_", "-")):
        BuildOptions(**wrong)
