"""One attention block, with its mask put together from the ways in which people spell one."""

import numpy as np

from tests import models
from tests.models import noise

LOWEST = float(np.finfo(np.float32).min)
LEVELS = (-np.inf, LOWEST, -1e30, -1e4)

_HEAD = """
    kt = Transpose<perm=[0,1,3,2]>(k)  raw = MatMul(q, kt)  s0 = Mul(raw, scale)
    rows = Shape<start=2, end=3>(q)  keys = Shape<start=2, end=3>(k)
    both = Concat<axis=0>(rows, keys)  r = Squeeze(rows)  n = Squeeze(keys)  past = Sub(n, r)
    own = Range(zero, r, one)  row = Unsqueeze(own, last)  key = Range(zero, n, one)
    wide = Unsqueeze(pad, middle)"""
CONDITIONS = {  # Each makes the boolean `c#`, which is true where a key is seen.
    "padding": "c# = Cast<to=9>(wide)",
    "expanded": "e# = Expand(wide, both)  z# = Equal(e#, zero)  c# = Not(z#)",
    "causal": "c# = LessOrEqual(key, row)",
    "cached": "a# = Add(row, past)  h# = Greater(key, a#)  c# = Not(h#)",
    "strict": "c# = Greater(row, key)",
    "tril": "o# = ConstantOfShape<value=float[1]{1}>(both)  t# = Trilu<upper=0>(o#)  c# = Cast<to=9>(t#)",
    "table": "a# = Concat<axis=0>(past1, zero1)  b# = Concat<axis=0>(keys, keys)  c# = Slice(triangle, a#, b#)",
    "window": "d# = Sub(row, key)  a# = Less(d#, five)  b# = GreaterOrEqual(d#, zero)  c# = And(a#, b#)",
    "local": "d# = Sub(key, row)  a# = Abs(d#)  c# = LessOrEqual(a#, five)",
    "causal padding": "p# = Cast<to=9>(wide)  t# = GreaterOrEqual(row, key)  c# = And(t#, p#)",
    "either": "p# = Equal(wide, zero)  t# = Less(row, key)  o# = Or(t#, p#)  c# = Not(o#)",
    "stripes": "d# = Sub(key, row)  m# = Mod(d#, five)  c# = Greater(m#, zero)",
    "prefix": "t# = LessOrEqual(key, row)  p# = Less(key, five)  c# = Or(t#, p#)",
}
USES = {  # Each makes the scores `@out` from `@in`, with the constant `level#`.
    "where": "@out = Where(c#, @in, level#)",
    "masked_fill": "n# = Not(c#)  @out = Where(n#, level#, @in)",
    "added": "w# = Where(c#, nothing, level#)  @out = Add(w#, @in)",
    "one minus": "f# = Cast<to=1>(c#)  i# = Sub(unit, f#)  w# = Mul(i#, finite#)  @out = Add(@in, w#)",
    "subtracted": "n# = Not(c#)  f# = Cast<to=1>(n#)  g# = Neg(finite#)  w# = Mul(g#, f#)  @out = Sub(@in, w#)",
    "log": "f# = Cast<to=1>(c#)  w# = Log(f#)  @out = Add(@in, w#)",
    "in a bias": "u# = Slice(table, zeros, both, last2)  w# = Where(c#, u#, level#)  @out = Add(@in, w#)",
    "beside a bias": "u# = Slice(table, zeros, both, last2)  v# = Add(@in, u#)  @out = Where(c#, v#, level#)",
    "counts": "f# = Cast<to=1>(wide)  i# = Sub(unit, f#)  w# = Mul(i#, finite#)  @out = Add(@in, w#)",
    "given": "@out = Add(@in, given)",
    "then scaled": "w# = Where(c#, @in, level#)  @out = Mul(w#, scale)",
    "then clamped": "w# = Where(c#, nothing, level#)  v# = Add(@in, w#)  @out = Max(v#, lowest)",
}


def masked(steps, *, guard=True, longest=24, size=16, path="model.onnx"):
    """Each step is a key of CONDITIONS, one of USES, and a level."""
    body, weights = _HEAD + "  past1 = Sub(keys, rows)", {}
    for number, (condition, use, level) in enumerate(steps):
        text = f" {CONDITIONS[condition]} {USES[use]}".replace("#", f"_{number}")
        body += text.replace("@in", f"s{number}").replace("@out", f"s{number + 1}")
        weights |= {f"level_{number}": level, f"finite_{number}": max(level, LOWEST)}
    body += f" p = Softmax(s{len(steps)})"
    body += " bad = IsNaN(p)  g = Where(bad, nothing, p)" if guard else " g = Identity(p)"
    heads = f"float[B,2,Q,{size}] q, float[B,2,K,{size}] k, float[B,2,K,{size}] v"
    return models.save(
        f"({heads}, int64[B,K] pad, float[B,1,Q,K] given) => (float[B,2,Q,{size}] y) "
        f"{{ {body} y = MatMul(g, v) }}",
        path,
        **weights,
        zero=0,
        one=1,
        five=5,
        zero1=[0],
        zeros=[0, 0],
        last=[-1],
        middle=[1, 2],
        last2=[-2, -1],
        nothing=0.0,
        unit=1.0,
        lowest=LOWEST,
        scale=size**-0.5,
        triangle=np.tri(longest, dtype=bool),
        table=noise(2, longest, longest, seed=9),
    )


def feed(rows, keys, size=16):
    """Sequences that are whole, padded on the right, on the left, full of holes, and empty."""
    at = np.arange(keys)
    pad = np.int64([at >= 0, at < keys // 2, at >= keys * 2 // 3, at % 3 > 0, at < 0])
    lengths = {"q": rows, "k": keys, "v": keys}
    seen = (noise(5, 1, rows, keys, seed=rows) > 0) & (pad[:, None, None] > 0)
    return {
        **{name: noise(5, 2, n, size, seed=ord(name)) for name, n in lengths.items()},
        "pad": pad,
        "given": np.where(seen, noise(rows, keys), LOWEST).astype(np.float32),
    }
