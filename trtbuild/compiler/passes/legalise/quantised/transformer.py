"""ONNX Runtime's attention and embeddings, quantised."""

from __future__ import annotations

from trtbuild.compiler.passes.legalise.contrib.attention import SETTINGS, attend
from trtbuild.compiler.passes.legalise.contrib.embedding import embed
from trtbuild.compiler.passes.legalise.contrib.heads import Heads
from trtbuild.compiler.passes.legalise.contrib.parts import expect_known, microsoft
from trtbuild.compiler.passes.legalise.quantised.arithmetic import FLOAT, Arithmetic, type_of
from trtbuild.compiler.passes.legalise.quantised.sums import centred, sums
from trtbuild.compiler.passes.legalise.rewrite import Place, Results
from trtbuild.model.emit import Emitter


@microsoft("QAttention")
def attention(place: Place, emit: Emitter) -> Results:
    expect_known(place, 9, SETTINGS)
    do, dtype = Arithmetic(place, emit), type_of(place.input(2))
    total = sums(do, "MatMul", centred(do, 0, 6), centred(do, 1, 7))
    product = emit.value(do.fold("Mul", total, do.scales(3, 4)))
    product = product if dtype == FLOAT else emit.cast(product, dtype)
    return attend(Heads(place, emit, dtype), product, place.input(5), place.input(8), None)


@microsoft("QEmbedLayerNormalization")
def embed_layer_norm(place: Place, emit: Emitter) -> Results:
    do = Arithmetic(place, emit)
    weights = [
        place.input(index) and do.fold("Mul", centred(do, index, index + 11), do.read(index + 6))
        for index in range(2, 7)
    ]
    return embed(place, emit, weights, None)
