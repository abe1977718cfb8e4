"""Telling a faulty kernel from two traces of a plan. Making the traces needs a GPU."""

import json
from pathlib import Path

import numpy as np
import pytest

import trtbuild
from tests import models
from tests.models import noise
from trtbuild.api.recipe import Recipe
from trtbuild.api.staging import staging_folder
from trtbuild.model.load import load_model
from trtbuild.progress import silent
from trtbuild.runtime.tracing import Layer, read_layers
from trtbuild.verification.compare import Difference
from trtbuild.verification.traces import Suspect, Traces, name_mismatch


def blamed(sound, faulty, tolerance=5e-3):
    traces = Traces(Path(), tolerance)
    for step, arrays in ((traces.keep, sound), (traces.check, faulty)):
        for number, array in enumerate(arrays):
            step(Layer(str(number), ()), array)
    return traces.suspect and int(traces.suspect.layer.name)


@pytest.mark.parametrize(
    ("errors", "layer"),
    [
        ([0, 1e-4, 1e-3], None),
        ([0, 1e-4, 3, 100], 2),
        ([1e-3, 4e-3, 6e-3, 3], 3),
        ([1e-3, 4e-3, 6e-3, 3e-2], 2),
        ([0, np.nan, 3], 1),
    ],
)
def test_a_jump_in_the_error_is_blamed_before_rounding_that_has_crept_up(errors, layer):
    x = noise(4, 8)
    assert blamed([x] * len(errors), [x * np.float32(1 + error) for error in errors]) == layer


def test_padding_that_is_not_finite_is_no_fault():
    padded, count = np.float16([1, 2, np.nan, np.inf]), np.array(3, np.int32)
    assert blamed([padded, count, padded], [np.float16([1, 2, 7, 7]), count, -padded]) == 2


def test_runs_that_are_out_of_step_are_not_compared():
    assert blamed([noise(3), noise(4)], [noise(2), -noise(4), noise(4)]) is None


def test_layers_are_read_from_the_inspector():
    def layer(name, inputs, outputs, *nodes):
        inputs, outputs = ([{"Name": n} for n in side] for side in (inputs, outputs))
        metadata = "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes)
        return {"Name": name, "Inputs": inputs, "Outputs": outputs, "Metadata": metadata}

    layers = [
        layer("reformat", "x", "a"),
        layer("conv", "a", "b", "/blocks[0]/Conv", "Relu"),
        layer("move", "b", "c"),
        layer("pool", "a", "c", "MaxPool"),
    ]
    writers = read_layers(json.dumps({"Layers": layers}))
    assert writers["a"] == [Layer("reformat", ())]
    assert writers["c"] == [Layer("move", ("/blocks[0]/Conv", "Relu")), Layer("pool", ("MaxPool",))]


def test_the_tensor_is_told_by_its_contents():
    text = """(float[N] x) => (float[N] y) {
        [first] a = Neg(x)  [second] b = Exp(a)  [third] c = Sin(b)  [last] y = Add(b, c) }"""
    graph, x = load_model(models.save(text)).ir.graph, noise(9)
    known = {"a": -x, "b": np.exp(-x), "c": np.sin(np.exp(-x))}

    def named(nodes, sound):
        suspect = Suspect(Layer("kernel", nodes), Difference(9, fault="differs"), 2 * sound, sound)
        return name_mismatch(suspect, graph, lambda names: known, 1e-3)

    found = named(("third", "first", "second"), known["b"])
    assert (found.tensor, found.node, found.kernel) == ("b", "first (Neg)", "kernel")
    assert found.fused == ["second (Exp)", "third (Sin)"]
    assert found.difference.error == pytest.approx(1)
    padded = named(("first", "second"), noise(16))
    assert (padded.tensor, padded.difference.error) == ("b", 9)
    assert named((), x).tensor == "the result of kernel"


def test_a_plan_that_can_be_traced_builds():
    options = trtbuild.BuildOptions(data=[noise(1, 32), noise(4, 32)])
    with staging_folder(models.dense(), Path("m.engine"), options, silent) as staging:
        plain, traced = staging.build(Recipe()), staging.build(Recipe(traced=True))
    assert traced.manifest.outputs == plain.manifest.outputs
    assert traced.manifest.fingerprint == plain.manifest.fingerprint
