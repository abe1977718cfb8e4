import pytest

from tests import models
from tests.compiler.units import unit_of
from tests.models import noise
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.model.load import load_model
from trtbuild.model.structure import parsed_name
from trtbuild.shapes.ranges import Range


def kernels(path, shape):
    """Each of our kernels but views, with the outputs of the model's nodes that it does."""
    normalise(model := load_model(path).ir)
    unit = unit_of(model, {"x": Range.exactly(shape)}, precision="fp16", plugins="all")
    graph, origins = run_passes(unit).model.graph, unit.report.origins
    return [
        (node.op_type[8:], [name[8:] for name in origins[parsed_name(node)]])
        for node in graph
        if node.op_type in ("TrtbuildConv", "TrtbuildLinear", "TrtbuildAttention")
    ]


def test_what_is_folded_and_fused_goes_with_its_convolution():
    first, second, *_ = kernels(models.convnet(), (2, 3, 16, 16))
    assert (first, second) == (("Conv", ["a", "r"]), ("Conv", ["c", "n", "s"]))


@pytest.mark.parametrize("bias", ["Add(m, b)", "Add(b, m)"])
def test_products_keep_their_own_nodes_around_attention(bias):
    text = f"""(float[2,16,64] x) => (float[2,16,64] y) {{
        m = MatMul(x, wq)  q = {bias}  k = MatMul(x, wk)  v = MatMul(x, wv)
        q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4)  kt = Transpose<perm=[0,2,3,1]>(k4)  vt = Transpose<perm=[0,2,1,3]>(v4)
        s = MatMul(qt, kt)  p = Softmax<axis=-1>(s)  o = MatMul(p, vt)
        ot = Transpose<perm=[0,2,1,3]>(o)  f = Reshape(ot, flat)  h = MatMul(f, wq)  y = Relu(h)
    }}"""
    weights = {f"w{n}": noise(64, 64, seed=ord(n), scale=0.1) for n in "qkv"}
    path = models.save(text, b=noise(64), heads=[2, 16, 2, 32], flat=[2, 16, 64], **weights)
    *projections, attention, last = kernels(path, (2, 16, 64))
    assert {"m", "q", "k", "v"} <= {n for _, own in projections for n in own}
    assert attention[0] == "Attention" and {"s", "p", "o"} <= {*attention[1]}
    assert last[1][0] == "h" and "y" in last[1]
