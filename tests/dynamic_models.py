"""Models whose shapes depend on each other or on data, or that branch or loop."""

from dataclasses import dataclass, field

import numpy as np

from tests.models import noise, save

W = noise(8, 8, seed=5, scale=0.4)


@dataclass
class Case:
    """`later` are calls that the build is not shown. `kinds` are the segments' first letters."""

    text: str
    feeds: list
    later: list
    kinds: str
    weights: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def save(self):
        return save(self.text, **self.weights)


def rows(n, **how):
    return {"x": noise(n, 8, seed=n, **how)}


def cached(new, past, mask=None):
    total = new + past if mask is None else mask
    return {"x": noise(new, 8), "past": noise(past, 8, seed=1), "mask": noise(total, 1, seed=2)}


def merged(new, past, is_cached):
    return cached(new, past, None if is_cached else new) | {"cached": np.array([is_cached])}


def padded(*lengths, stride=1):
    frames = (max(lengths) - 1) // stride + 1
    return {"x": noise(len(lengths), frames), "lengths": np.array(lengths)}


def durations(*frames):
    return {"x": noise(len(frames), 8), "d": np.float32(frames)}


def window(n, start, end):
    return rows(n) | {"at": np.float32([start, end])}


CASES = {
    "a mask as long as the cache and the new rows": Case(
        """(float[N,8] x, float[P,8] past, float[T,1] mask) => (float[A,8] y, float[A,8] present) {
        present = Concat<axis=0>(past, x)  m = Mul(present, mask)  y = MatMul(m, w) }""",
        [cached(5, 0), cached(1, 5), cached(12, 0), cached(1, 20)],
        [cached(8, 0), cached(3, 9), cached(18, 30)],
        "t",
        {"w": W},
        {"headroom": "50%"},
    ),
    "a table that the longest prompt and cache together would outrun": Case(
        """(float[N,8] x, float[P,8] past, float[T,1] mask) => (float[A,8] y) {
        c = Concat<axis=0>(past, x)  s = Shape<end=1>(c)  p = Slice(table, zero, s, zero)
        a = Add(c, p)  y = Mul(a, mask) }""",
        [cached(5, 0), cached(20, 0), cached(1, 5), cached(1, 23), cached(1, 9)],
        [cached(11, 0), cached(1, 17)],
        "t",
        {"table": noise(24, 8), "zero": [0]},
    ),
    "a merged decoder that is given a dummy cache at first": Case(
        """(float[N,8] x, float[P,8] past, float[T,1] mask, bool[1] cached) => (float[A,8] y) {
        r = If(cached) <
          then_branch = later() => (float[A,8] a) {
            c = Concat<axis=0>(past, x)  m = Mul(c, mask)  a = MatMul(m, w) },
          else_branch = first() => (float[A,8] a) { m = Mul(x, mask)  a = MatMul(m, w) }>
        y = Relu(r) }""",
        [merged(5, 1, False), merged(9, 1, False), merged(1, 5, True), merged(1, 14, True)],
        [merged(7, 1, False), merged(1, 11, True)],
        "bttt",
        {"w": W},
    ),
    "branches of unequal width that the data chooses, in FP16": Case(
        """(float[N,8] x) => (float[N,A] y) {
        m = ReduceMean<keepdims=0>(x)  is = Greater(m, zero)
        r = If(is) <then_branch = t() => (float[N,3] a) { a = MatMul(x, w) },
                    else_branch = e() => (float[N,8] b) { b = Identity(x) }>
        y = Tanh(r) }""",
        [{"x": noise(2, 8) + 3}, {"x": noise(6, 8) - 3}],
        [{"x": noise(4, 8) - 3}, {"x": noise(5, 8) + 3}],
        "tbttt",
        {"w": W[:, :3], "zero": 0.0},
        {"precision": "fp16"},
    ),
    "a branch on a size, inside a branch on a mode": Case(
        """(float[N,8] x, int64 rate) => (float[N,8] y) {
        fast = Equal(rate, high)  n = Size(x)
        y = If(fast) <
          then_branch = t() => (float[N,8] a) {
            few = Less(n, some)
            a = If(few) <then_branch = tt() => (float[N,8] c) { c = MatMul(x, w) },
                         else_branch = te() => (float[N,8] d) { d = Gemm<transB=1>(x, w) }> },
          else_branch = e() => (float[N,8] b) { b = Neg(x) }> }""",
        [rows(1) | {"rate": 16}, rows(7) | {"rate": 16}],
        [rows(3) | {"rate": 8}, rows(2) | {"rate": 16}, rows(5) | {"rate": 16}],
        "bbttt",
        {"w": W, "high": 16, "some": 24},
    ),
    "a branch with a node on the host": Case(
        """(float[N,8] x, bool is) => (float[A,8] y) {
        y = If(is) <then_branch = t() => (float[A,8] a) { p = MatMul(x, w)  a = Unique<axis=0>(p) },
                    else_branch = e() => (float[N,8] b) { b = MatMul(x, w) }> }""",
        [rows(2) | {"is": True}, rows(6) | {"is": False}],
        [rows(4) | {"is": False}, rows(5) | {"is": True}],
        "btht",
        {"w": W},
    ),
    "a while loop with a scan output, which may not run at all": Case(
        """(float[N,8] x) => (float[A,N,8] y, float[N,8] end) {
        a = Abs(x)  top = ReduceMax<keepdims=0>(a)  go = Greater(top, half)
        end, steps = Loop(most, go, a) <body = b(int64 i, bool c, float[N,8] h) =>
            (bool more, float[N,8] next, float[N,8] step) {
          next = Mul(h, half)  m = ReduceMax<keepdims=0>(next)  more = Greater(m, half)
          step = Neg(next) }>
        y = MatMul(steps, w) }""",
        [rows(2, scale=3), rows(5, scale=90)],
        [rows(3, scale=900), rows(4, scale=0.01)],
        "tltt",
        {"w": W, "half": 0.5, "most": 20},
    ),
    "decoding with a cache that grows until the data ends it": Case(
        """(float[N,8] x, float limit) => (float[A,8] y) {
        y, spent = Loop(, yes, x, zero) <body = b(int64 i, bool c, float[A,8] cache, float used) =>
            (bool more, float[B,8] longer, float total) {
          mean = ReduceMean<axes=[0]>(cache)  p = MatMul(mean, w)  new = Tanh(p)
          longer = Concat<axis=0>(cache, new)  total = Add(used, one)  more = Less(total, limit) }>
        }""",
        [rows(2) | {"limit": 3.0}, rows(5) | {"limit": 6.0}],
        [rows(3) | {"limit": 1.0}, rows(5) | {"limit": 11.0}],
        "lt",
        {"w": W, "one": 1.0, "zero": 0.0, "yes": True},
    ),
    "a counted loop that slices by its counter": Case(
        """(float[N,8] x) => (float[N,8] y) {
        s = Shape(x)  n = Gather(s, first)
        y = Loop(n, yes) <body = b(int64 i, bool c) => (bool more, float[8] row) {
          more = Identity(c)  j = Add(i, one)  to = Unsqueeze(j, axes)  seen = Slice(x, axes, to, axes)
          p = MatMul(seen, w)  row = ReduceMax<axes=[0], keepdims=0>(p) }> }""",
        [rows(2), rows(6)],
        [rows(4)],
        "lt",
        {"w": W, "one": 1, "first": 0, "axes": [0], "yes": True},
    ),
    "a mask from the longest length, after a stride": Case(
        """(float[B,T] x, int64[B] lengths) => (float[B,T] y) {
        most = ReduceMax<keepdims=0>(lengths)  up = Add(most, three)  frames = Div(up, four)
        at = Range(zero, frames, one)  first = Mul(at, four)  column = Unsqueeze(lengths, last)
        is = Less(first, column)  mask = Cast<to=1>(is)  y = Mul(x, mask) }""",
        [padded(14, stride=4), padded(33, 9, 20, stride=4)],
        [padded(36, 2, stride=4), padded(13, stride=4), padded(5, 21, stride=4)],
        "tt",
        {"zero": 0, "one": 1, "three": 3, "four": 4, "last": [1]},
    ),
    "a mask from the longest length, in a batch of fixed size": Case(
        """(float[2,T] x, int64[2] lengths) => (float[2,T] y) {
        most = ReduceMax<keepdims=0>(lengths)  at = Range(zero, most, one)
        column = Unsqueeze(lengths, last)  is = Less(at, column)  mask = Cast<to=1>(is)
        y = Mul(x, mask) }""",
        [padded(4, 2), padded(3, 9)],
        [padded(7, 1), padded(9, 9)],
        "t",
        {"zero": 0, "one": 1, "last": [1]},
    ),
    "padding that may be none": Case(
        """(float[N,8] x, float[2] at) => (float[A,8] y) {
        top = ReduceMax(at)  more = Cast<to=7>(top)  pads = Concat<axis=0>(none, none, more, none)
        longer = Pad(x, pads)  y = MatMul(longer, w) }""",
        [window(2, 1, 3), window(5, 5, 2)],
        [window(3, 0, 0), window(4, 9, 0)],
        "tt",
        {"w": W, "none": [0]},
    ),
    "a branch inside a loop, which may lengthen its state": Case(
        """(float[N,8] x) => (float[A,8] y) {
        y = Loop(six, yes, x) <body = b(int64 i, bool c, float[A,8] h) => (bool d, float[B,8] g) {
          m = ReduceMean<keepdims=0>(h)  is = Greater(m, zero)  d = Less(m, nine)
          g = If(is) <then_branch = t() => (float[A,8] u) { u = MatMul(h, w) },
                      else_branch = e() => (float[B,8] v) { v = Concat<axis=0>(h, x) }> }> }""",
        [rows(2), rows(4), rows(5)],
        [rows(3)],
        "ltbtt",
        {"w": W, "six": 6, "yes": True, "zero": 0.0, "nine": 9.0},
    ),
    "frames that the model predicts, before a convolution": Case(
        """(float[N,8] x, float[N] d) => (float[1,8,A] y) {
        ends = CumSum(d, axis)  total = ReduceSum<keepdims=0>(d)  at = Range(zero, total, one)
        column = Unsqueeze(at, last)  is = Less(column, ends)  path = Cast<to=1>(is)
        h = MatMul(path, x)  t = Transpose(h)  u = Unsqueeze(t, first)  y = Conv(u, k) }""",
        [durations(4, 5), durations(3, 3, 4.5, 2)],
        [durations(9, 9, 7), durations(1, 2)],
        "tt",
        {"zero": 0.0, "one": 1.0, "last": [1], "first": [0], "axis": 0, "k": noise(8, 8, 3)},
    ),
    "a window whose ends are data": Case(
        """(float[N,8] x, float[2] at) => (float[A,8] y) {
        ends = Cast<to=7>(at)  start, end = Split(ends)  part = Slice(x, start, end, axes, two)
        y = MatMul(part, w) }""",
        [window(4, 1, 3), window(9, 2, 7)],
        [window(9, 0, 99), window(6, -5, -1), window(5, 4, 2)],
        "tt",
        {"w": W, "axes": [0], "two": [2]},
    ),
    "a speaker's number that the length depends on": Case(
        """(float[N,8] x, int64[1] speaker) => (float[A,8] y) {
        voice = Gather(w, speaker)  h = Add(x, voice)  s = Sigmoid(h)  sum = ReduceSum(s)
        n = Cast<to=7>(sum)  times = Reshape(n, flat)  both = Concat<axis=0>(times, once)
        y = Tile(voice, both) }""",
        [rows(2) | {"speaker": [0]}, rows(4) | {"speaker": [0]}],
        [rows(3) | {"speaker": [7]}],
        "tt",
        {"w": W, "flat": [1], "once": [1]},
    ),
}
