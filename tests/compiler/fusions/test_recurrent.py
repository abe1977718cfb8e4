import numpy as np
import pytest

import trtbuild
from tests import models
from tests.compiler.fusions.recurrent_models import WIDTH, layer, stacked, weights
from tests.compiler.units import named, unit_of
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.plugins.recurrent.cells import Gru, Lstm


def fused(plugins="recurrent"):
    normalise(model := load_model("model.onnx").ir)
    return run_passes(unit_of(model, plugins=plugins), named("fuse-recurrent"))


def kinds(unit):
    return [node.op_type for node in unit.model.graph]


def assert_unchanged(unit, feed, expected=None):
    expected = expected or trtbuild.load("model.onnx").run(feed)
    results = Executor(unit.model, literal=True).run(feed)
    for name, want in expected.items():
        np.testing.assert_allclose(results[name], want, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(36))
def test_a_layer_gives_onnx_runtimes_answers(seed):
    feed, unit = layer(seed), fused()
    assert not {"LSTM", "GRU"} & {*kinds(unit)}
    assert_unchanged(unit, feed(4, 3))
    assert_unchanged(unit, feed(2, 2))  # Every order of the axes has the same shape.


def test_the_views_and_zero_states_of_an_export_vanish():
    stacked()
    unit = fused()
    assert kinds(unit) == ["MatMul", "Add", "TrtbuildLstm"] * 2
    assert_unchanged(unit, {"x": models.noise(3, 7, WIDTH)})


def test_a_squeezed_direction_vanishes():
    models.save(
        """(float[T,B,6] x) => (float[B,T,5] y) {
        all = GRU<hidden_size=5>(x, w, r)  flat = Squeeze(all, one)  y = Transpose<perm=[1,0,2]>(flat)
        }""",
        one=np.array([1]),
        **weights("GRU", 1, 5),
    )
    unit = fused()
    assert kinds(unit) == ["MatMul", "Add", "TrtbuildGru"]
    assert_unchanged(unit, {"x": models.noise(3, 7, WIDTH)})


def test_only_a_last_state_from_a_filled_first_one():
    models.save(
        """(float[T,2,6] x) => (float[1,2,5] y) {
        h = ConstantOfShape<value=float[1]{0.5}>(size)
        "", y = LSTM<hidden_size=5>(x, w, r, b, "", h)
        }""",
        size=np.array([1, 2, 5]),
        **weights("LSTM", 1, 5),
    )
    unit = fused()
    assert "TrtbuildLstm" in kinds(unit)
    assert_unchanged(unit, {"x": models.noise(3, 2, WIDTH)})


def test_layout_1_is_layout_0_transposed():
    """ONNX Runtime has only layout 0."""
    text = """(float[?,?,6] x, float[?,?,5] h) => (float[] y, float[] last) {{
        y, last = GRU<hidden_size=5, direction="bidirectional", layout={}>(x, w, r, b, "", h)
    }}"""
    feed = {"x": models.noise(4, 3, WIDTH), "h": models.noise(2, 3, 5)}
    y, last = trtbuild.load(models.save(text.format(0), **weights("GRU", 2, 5))).run(feed).values()
    models.save(text.format(1), **weights("GRU", 2, 5))
    unit = fused()
    assert "TrtbuildGru" in kinds(unit)
    expected = {"y": y.transpose(2, 0, 1, 3), "last": last.swapaxes(0, 1)}
    assert_unchanged(unit, {name: x.swapaxes(0, 1) for name, x in feed.items()}, expected)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("LSTM<hidden_size=5, clip=2.0>(x, w, r)", "it clips its gates"),
        ('LSTM<hidden_size=5>(x, w, r, b, "", "", "", p)', "it has peepholes"),
        ('LSTM<hidden_size=5, activations=["Sigmoid","Relu","Tanh"]>(x, w, r)', "its activations"),
        ("LSTM<hidden_size=5>(x, w, fed)", "its weights are not constant"),
        ("LSTM<hidden_size=5>(x, w, drawn)", "its weights are not constant"),
    ],
)
def test_other_arithmetic_is_left_with_its_reason(node, reason):
    models.save(
        f"""(float[T,B,6] x, float[1,20,5] fed) => (float[] y) {{
        drawn = RandomNormalLike(r)  y = {node}
        }}""",
        p=models.noise(1, 15),
        **weights("LSTM", 1, 5),
    )
    (choice,) = (unit := fused()).report.regions
    assert "LSTM" in kinds(unit)
    assert not choice.fused
    assert choice.reason.startswith(reason)


def test_it_is_left_unless_chosen():
    stacked()
    assert kinds(fused("none")).count("LSTM") == 2


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_out_of_range_is_an_error(length):
    operator = Gru(given="xwl")
    x, r, _ = operator.example(np.random.default_rng(0), "float32", 3, 1, 2)
    with pytest.raises(trtbuild.InputError, match="does not run on these inputs"):
        operator.reference(x, r, np.int32([length]))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(3, 2, 20), (1, 20, 5), (1, 2, 5)], "multiple of 8"),
        ([(3, 2, 15), (1, 20, 8), (1, 2, 5)], "x of"),
        ([(3, 2, 20), (1, 20, 8), (1, 3, 5)], "states of"),
    ],
)
def test_the_operator_refuses_shapes_that_do_not_fit(shapes, words):
    with pytest.raises(trtbuild.InputError, match=words):
        Lstm(given="xwh").output_shapes(shapes, [])


def test_a_bundle_runs_a_layer_in_fp16():
    data = [models.noise(3, 7, WIDTH), models.noise(2, 9, WIDTH)]
    manifest = trtbuild.build(stacked(), "m.trtb", data=data, precision="fp16", plugins="all")
    operators = [getattr(segment, "operator", None) for segment in manifest.segments]
    assert operators.count("TrtbuildLstm") == 2
    assert not manifest.kept_in_fp32
    assert 0 < manifest.checked.cpu_error < 3e-3
