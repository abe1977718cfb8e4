"""Plans that TensorRT really builds with the library."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import onnx_ir as ir
import pytest

import trtbuild
from tests import models
from tests.cut_models import NMS, boxes_and_scores, pyramid
from tests.operators import EXAMPLES
from tests.plugins.native.nodes import FIRSTS, needs_headers
from tests.plugins.test_operators import needs_plugins, single_node
from trtbuild.artifact.backends import choose
from trtbuild.gpu.devices import find_gpu
from trtbuild.model.edit import Editor
from trtbuild.model.operators import make_node
from trtbuild.plugins import catalogue
from trtbuild.plugins.native.core import NativeKernel
from trtbuild.plugins.native.encoding import MAGIC

pytestmark = [needs_headers, needs_plugins]

ONE_GPU = {"targets": ["sm89"]} if choose("auto", find_gpu()).is_rtx else {}
IN_THE_DETECTOR = ("TrtbuildNms", "TrtbuildMultiLevelRoiAlign", "TrtbuildTrim")


def descriptions(path):
    """Each one in a plan, by its operator's name."""
    data, start, found = Path(path).read_bytes(), MAGIC + struct.pack("<q", 1), {}
    for rest in data.split(start)[1:]:
        size, _, length = struct.unpack_from("<3q", rest)
        if 0 < length < 99 and rest[24:32] == b"Trtbuild":
            found[rest[24 : 24 + length].decode()] = start + rest[: 16 + size]
    return found


def assert_native(library, path, operators):
    found = descriptions(path)
    assert sorted(found) == sorted(operators)
    for data in found.values():
        NativeKernel(library, data)  # Its checksum holds, so TensorRT has kept every byte.
        assert b"\x7fELF" in data
        assert b".target sm_" in data


def detector():
    """The boxes that NMS keeps pool a pyramid."""
    text = """(float[1,N,4] boxes, float[1,2,N] scores, float[1,8,H2,W2] p2, float[1,8,H3,W3] p3) => (float[K,8,7,7] y) {
        kept = NonMaxSuppression(boxes, scores, limit, iou, least)
        rows = Gather<axis=1>(kept, two)  all = Squeeze(boxes, first)  chosen = Gather(all, rows)  rois = Pad(chosen, pads)
        pooled = acme.MMCVMultiLevelRoiAlign<output_height=7, output_width=7, pool_mode=1, aligned=1, sampling_ratio=2,
            featmap_strides=[4.0, 8.0]>(rois, p2, p3)
        y = Relu(pooled) }"""
    feeds = [
        boxes_and_scores(count) | {n: pyramid(side, side, 1)[n] for n in ("p2", "p3")}
        for count, side in ((300, 256), (19, 128))
    ]
    return models.save(text, two=2, first=[0], pads=[0, 1, 0, 0], **NMS), feeds


def test_a_detector_builds(cli, library):
    model, feeds = detector()
    manifest = trtbuild.build(model, "m.engine", data=feeds, plugin_libraries=[library], **ONE_GPU)
    assert_native(library, "m.engine", IN_THE_DETECTOR)
    assert (manifest.native_library, manifest.has_plugins) == (library.name, False)
    assert manifest.kernels is None  # So loading it compiles nothing.
    assert library.name in cli("inspect m.engine").stdout
    assert not manifest.counts  # Another program could not trim its outputs.

    export = "export triton m.engine -o repo"
    assert "not beside it" in cli(export, status=2).stderr
    shutil.copy(library, ".")
    copy = Path("repo/m/1/plugins", library.name).absolute()
    assert f"--backend-config=tensorrt,plugins={copy}" in cli(export).stderr
    assert 'platform: "tensorrt_plan"' in Path("repo/m/config.pbtxt").read_text()
    assert copy.read_bytes() == library.read_bytes()


def test_every_other_operator_builds(library):
    """In one plan, with the examples of attention and convolution that compile soonest."""
    chosen = {EXAMPLES[name][0].name(): EXAMPLES[name] for name in FIRSTS}
    chosen |= {"TrtbuildAttention": EXAMPLES["Attention-5"], "TrtbuildConv": EXAMPLES["Conv-6"]}
    assert sorted(chosen) == sorted(catalogue.operators())
    graph, feed = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="all"), {}
    for name, (operator, arrays) in chosen.items():
        if name not in IN_THE_DETECTOR:
            own = {f"{name}{n}": array for n, array in enumerate(arrays)}
            inputs = [ir.val(n, ir.DataType.from_numpy(a.dtype), ir.Shape(a.shape)) for n, a in own.items()]  # fmt: skip
            graph.inputs.extend(inputs)
            graph.append(node := make_node(Editor(graph), operator, inputs, name))
            graph.outputs.extend(node.outputs)
            feed |= own
    ir.save(ir.Model(graph, ir_version=10), "model.onnx")
    options = {"plugin_libraries": [library], "check": False, **ONE_GPU}
    trtbuild.build("model.onnx", "m.engine", data=[feed], **options)
    assert_native(library, "m.engine", chosen.keys() - IN_THE_DETECTOR)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name[-1] in "01"])
def test_each_example_builds_for_every_gpu(library, name):
    operator, arrays = EXAMPLES[name]
    feed = single_node(operator, arrays)
    trtbuild.build("model.onnx", "m.engine", data=[feed], plugin_libraries=[library])
    assert_native(library, "m.engine", [operator.name()])


OPEN = """
import ctypes, sys, tensorrt_rtx as trt
runtime = trt.Runtime(logger := trt.Logger())
runtime.engine_host_code_allowed = True
[ctypes.CDLL(library) for library in sys.argv[1:]]
engine = runtime.deserialize_cuda_engine(open("m.engine", "rb").read())  # With no GPU, it gets only so far.
print(*(creator.name for creator in runtime.get_plugin_registry().all_creators))
"""


def test_the_library_goes_inside_the_plan(cli, library):
    models.samples([single_node(*EXAMPLES["Pool-0"])])
    shutil.copy(library, "ours.so")
    command = "build model.onnx --data data --plugin-library ours.so -o m.engine"
    cli(command, "--embed-plugins", *(f"--target={sm}" for sm in ONE_GPU.get("targets", ())))
    assert library.read_bytes() in Path("m.engine").read_bytes()
    assert_native(library, "m.engine", ["TrtbuildPool"])
    assert "tensorrt,version-compatible=true" in cli("export triton m.engine -o repo").stderr
    assert os.listdir("repo/m/1") == ["model.plan"]
    for beside in ([], ["./ours.so"]) if ONE_GPU else ():
        done = subprocess.run([sys.executable, "-c", OPEN, *beside], capture_output=True, text=True)
        assert (done.returncode, done.stdout.split()[-1:]) == (0, ["TrtbuildNative"]), done.stderr
        assert "IPluginRegistry" not in done.stdout + done.stderr


def test_what_cannot_use_the_library_is_refused(cli, library):
    build = f"build {models.dense()} --opt-shapes x:1x32 -o"
    assert "no library to embed" in cli(f"{build} m.engine --embed-plugins", status=2).stderr
    assert "is for a plan" in cli(f"{build} m.trtb --plugin-library", library, status=2).stderr


def test_a_library_that_is_cut_short_is_named(cli, library):
    Path("cut.so").write_bytes(Path(library).read_bytes()[:30000])
    models.dense()
    flags = "--opt-shapes x:2x32 --plugin-library cut.so -o m.engine"
    assert "cut.so" in cli(f"build model.onnx {flags}", status=3).stderr
