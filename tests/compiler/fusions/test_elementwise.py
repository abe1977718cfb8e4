import numpy as np
import onnx
import pytest

import trtbuild
from tests import models
from tests.chain_models import CASES, chains, fused, save_case, save_functions, save_random
from tests.models import noise
from tests.operators import assert_same
from tests.plugins.kernels import directly
from trtbuild.compiler.analysis.shapes import ShapeAnalysis
from trtbuild.compiler.partition.placement import Partition
from trtbuild.cpu.executor import Executor
from trtbuild.model.operators import operator_of
from trtbuild.plugins.elementwise.chain import Chain
from trtbuild.plugins.elementwise.schedule import Flat, Tiled
from trtbuild.plugins.elementwise.source import schedules, source

MODELS = {
    **{name: (save_case, name) for name in CASES},
    **{name: (save_functions, name) for name in ("float", "float16", "bfloat16")},
    **{f"random {seed}": (save_random, seed) for seed in range(200)},
}
QUICK = [*MODELS][: len(CASES) + 15]


def stages(model):
    partition = Partition(model, ShapeAnalysis(model, fetching=True), {}, may_be_whole=False)
    names = {"TrtbuildChain": "chain", "TrtbuildTopK": "topk"}
    return [
        "plan" if stage.kind == "tensorrt" else names.get(stage.nodes[0].op_type, "view")
        for stage in partition.stages
    ]


def checked(feeds):
    before, after = fused(feeds)
    theirs, ours = Executor(before, literal=True), Executor(after, literal=True)
    for feed in feeds:
        assert_same(ours.run(feed).values(), theirs.run(feed).values())
    return after


def codes(model):
    return [operator_of(node).parsed for node in chains(model)]


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in MODELS],
)
def test_chains_give_onnx_runtimes_answers_with_no_plan(name):
    save, argument = MODELS[name]
    assert "plan" not in stages(checked(save(argument)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_generated_kernel_matches_its_code(name, monkeypatch):
    save, argument = MODELS[name]
    reference = Chain.reference

    def on_both(operator, *arrays):
        results = directly(operator, [*map(np.ascontiguousarray, arrays)])
        assert_same(results, reference(operator, *arrays))
        return results

    monkeypatch.setattr(Chain, "reference", on_both)
    checked(save(argument))


@pytest.mark.parametrize("name", ["patches", "class token", "shifted windows"])
def test_shuffles_move_16_bytes_at_a_time_and_never_divide_an_index(name):
    (code,) = codes(fused(save_case(name))[1])
    (part,) = code.parts
    assert "Quotient" not in {step.op for step in part.steps}
    large = part._replace(usual=(1 << 20, *part.usual[1:]))
    (plan,) = schedules(code._replace(parts=(large,)))
    assert (type(plan), plan.lanes.length) == (Flat, 8)


def test_a_real_transpose_goes_through_a_tile_with_its_pixels_as_one_axis():
    (code,) = codes(fused(save_case("channels last"))[1])
    assert (len(code.parts[0].extents), type(schedules(code)[0])) == (3, Tiled)


def test_transposes_that_cancel_are_a_view():
    models.save(
        """(float[B,1,8,4] x) => (float[8,B,4] y, float[B,8,4] z) {
        a = Transpose<perm=[0,3,1,2]>(x)  b = Squeeze(a, two)  z = Transpose<perm=[0,2,1]>(b)
        y = Transpose<perm=[1,0,2]>(z) }""",
        two=[2],
    )
    model = checked([{"x": noise(n, 1, 8, 4)} for n in (2, 3)])
    assert sorted(stages(model)) == ["chain", "view"]


def layers(count, between="Tanh"):
    lines = [
        f"""a{n} = Mul(x{n}, w{n})  b{n} = {between}(a{n})  s{n} = Shape(a{n})
        c{n}, i{n} = trtbuild.TrtbuildTopK<axis=1>(b{n}, k)  x{n + 1} = Reshape(c{n}, s{n})"""
        for n in range(count)
    ]
    weights = {f"w{n}": noise(6, seed=n) for n in range(count)}
    text = f"(float[N,6] x0) => (float[N,6] x{count}) {{ {' '.join(lines)} }}"
    model = onnx.load(path := models.save(text, k=[6], **weights))
    model.opset_import.append(onnx.helper.make_opsetid("trtbuild", 1))
    onnx.save(model, path)
    return [{"x0": noise(n, 6)} for n in (1, 5)]


def test_layers_share_one_program_and_shapes_keep_no_plan():
    model = checked(layers(3))
    assert [stage for stage in stages(model) if stage != "view"] == ["chain", "topk"] * 3
    assert len({*map(source, codes(model))}) == 1


def test_a_chain_beside_a_node_that_stays_in_tensorrt_stays_too():
    assert not chains(checked(layers(2, between="Atan")))


def test_an_old_opset_is_raised():
    models.save(
        """(float[B,S,5] x) => (float[B,T,5] y) { s = Slice<starts=[1], ends=[9], axes=[1]>(x)
        c = Clip<min=-0.5>(s)  y = Softmax<axis=2>(c) }""",
        opset=9,
    )
    assert stages(checked([{"x": noise(2, n, 5)} for n in (3, 30)])) == ["chain"]


def test_a_bundle_may_have_no_plan():
    feeds = save_case("patches")
    manifest = trtbuild.build("model.onnx", "m.trtb", data=feeds, plugins="elementwise")
    assert [segment.operator for segment in manifest.segments] == ["TrtbuildChain"]
    assert manifest.checked.cpu_error == 0


def test_auto_leaves_chains_where_their_times_are_not_known():
    assert not chains(fused(save_case("patches"), plugins="auto")[1])


def test_what_is_costly_and_broadcast_is_computed_once():
    models.save(
        "(float[B,512,256] x, float[256] a) => (float[B,512,256] y) { c = Cos(a)  y = Mul(x, c) }"
    )
    for batch, kernels in (1, 1), (64, 2):
        feed = {"x": np.broadcast_to(np.float32(0), (batch, 512, 256)), "a": noise(256)}
        assert stages(fused([feed])[1]) == ["chain"] * kernels


def test_a_large_softmax_stays_in_tensorrt():
    models.save("(float[N,4096] x) => (float[N,4096] y) { y = Softmax(x) }")
    for rows, stage in (8, "chain"), (1024, "plan"):
        assert stages(fused([{"x": np.broadcast_to(np.float32(0), (rows, 4096))}])[1]) == [stage]


def test_a_long_chain_is_dealt_to_several_kernels():
    turn = "a{0}, b{0} = Split(x{0})  c{0} = Concat<axis=0>(b{0}, a{0})  x{1} = Sub(c{0}, x{0})"
    lines = " ".join(turn.format(n, n + 1) for n in range(20))
    models.save(f"(int64[6] x0) => (int64[6] x20) {{ {lines} }}")
    assert {*stages(checked([{"x0": np.arange(6)}]))} == {"chain"}


def test_bad_indices_and_shapes_are_refused():
    models.save(
        "(int64[A] ids, float[B,4] x) => (float[A,4] y) { g = Gather(w, ids)  y = Add(g, x) }",
        w=noise(7, 4),
    )
    model = checked([{"ids": np.arange(n) - 1, "x": noise(n, 4)} for n in (2, 5)])
    with pytest.raises(trtbuild.InputError, match="out of range"):
        Executor(model).run({"ids": np.array([0, 7]), "x": noise(2, 4)})
    with pytest.raises(trtbuild.InputError, match="fit together"):
        Executor(model).run({"ids": np.array([0, 1]), "x": noise(3, 4)})


@pytest.mark.parametrize(
    "targets",
    [
        [(0, -1, 2)],
        [(-1, 4, 3)],
        [("n", -1, 2)],
        [(0, 6, 2), ("n", 6, 2)],
        [(-1, 0, 4), (1, -1, 4)],
    ],
)
def test_a_reshape_to_an_input_with_wildcards(targets):
    model = models.save(
        """(float[N,3,4] x, int64[3] target) => (y) {
            r = Reshape(x, target)  t = Transpose<perm=[0,2,1]>(r)  y = Relu(t) }"""
    )
    feeds = [
        {"x": noise(n, 3, 4), "target": np.array([n if size == "n" else size for size in target])}
        for n in (1, 5, 3)
        for target in targets
    ]
    options = {"plugins": "all", "no_check": True, "save_onnx": "m.onnx"}
    manifest = trtbuild.build(model, "m.trtb", data=feeds[: -len(targets)], **options)
    assert [segment.operator for segment in manifest.segments] == ["TrtbuildChain"]
    ours, theirs = trtbuild.load("m.onnx"), trtbuild.load(model)
    for feed in feeds:
        np.testing.assert_array_equal(ours.run(feed)["y"], theirs.run(feed)["y"], strict=True)
