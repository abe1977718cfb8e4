"""Recurrent layers with any mix of ONNX's options, inside what exporters write around them."""

import numpy as np

from tests import models

WIDTH = 6
TAILS = {
    "none": "y = Relu(all)",
    "joined": "moved = Transpose<perm=[0,2,1,3]>(all)  y = Reshape(moved, join)",
    "split": "y = Transpose<perm=[2,0,1,3]>(all)",
    "batch first": """moved = Transpose<perm=[0,2,1,3]>(all)  flat = Reshape(moved, join)
        y = Transpose<perm=[1,0,2]>(flat)""",
    "scrambled": "flat = Reshape(all, join)  y = Transpose<perm=[1,0,2]>(flat)",
    "interleaved": "moved = Transpose<perm=[0,2,3,1]>(all)  y = Reshape(moved, join)",
}


def weights(kind, count, hidden, width=WIDTH, seed=0):
    rows = (4 if kind == "LSTM" else 3) * hidden
    return {
        "w": models.noise(count, rows, width, seed=seed + 1, scale=width**-0.5),
        "r": models.noise(count, rows, hidden, seed=seed + 2, scale=hidden**-0.5),
        "b": models.noise(count, 2 * rows, seed=seed + 3, scale=0.5),
    }


def layer(seed, hidden=5):
    """Save a seeded layer, and return a function from the steps and the batch to its inputs."""
    random = np.random.default_rng(seed)
    kind, tail = ("LSTM", "GRU", "GRU")[seed % 3], [*TAILS.values()][seed // 3 % len(TAILS)]
    direction = random.choice(["forward", "reverse", "bidirectional", "bidirectional"])
    count, is_swapped = 1 + (direction == "bidirectional"), random.random() < 0.5
    optional = [n if random.random() < 0.6 else '""' for n in "blhc"[: 3 + (kind == "LSTM")]]
    states = ["last_h", "last_c"][: 1 + (kind == "LSTM")]
    declared = {"x": f"float[{'B,T' if is_swapped else 'T,B'},{WIDTH}]", "l": "int32[B]"}
    declared |= dict.fromkeys("hc", f"float[{count},B,{hidden}]")
    declared = {name: text for name, text in declared.items() if name in ("x", *optional)}
    more = ", linear_before_reset=1" * (seed % 3 == 2)
    models.save(
        f"""({", ".join(f"{text} {name}" for name, text in declared.items())})
        => ({", ".join(f"float[] {name}" for name in ("y", *states))}) {{
        steps = {"Transpose<perm=[1,0,2]>" if is_swapped else "Identity"}(x)
        all, {", ".join(states)} = {kind}<hidden_size={hidden}, direction="{direction}"{more}>(
            steps, w, r, {", ".join(optional)})
        {tail}
        }}""",
        join=np.array([0, 0, -1]),
        **weights(kind, count, hidden),
    )

    def feed(steps, batch):
        arrays = {
            "x": models.noise(*(steps, batch)[:: -1 if is_swapped else 1], WIDTH),
            "l": np.linspace(steps, 0, batch).astype(np.int32),
            "h": models.noise(count, batch, hidden, seed=1, scale=0.5),
            "c": models.noise(count, batch, hidden, seed=2),
        }
        return {name: arrays[name] for name in declared}

    return feed


def stacked(hidden=16):
    """Two bidirectional layers, batch first, as PyTorch exports them."""
    second = weights("LSTM", 2, hidden, 2 * hidden, seed=9)
    return models.save(
        f"""(float[B,T,{WIDTH}] x) => (float[B,T,{2 * hidden}] y) {{
        steps = Transpose<perm=[1,0,2]>(x)  batch = Shape<start=1, end=2>(steps)
        size = Concat<axis=0>(four, batch, hidden)  zeros = ConstantOfShape(size)
        first, second = Split<axis=0>(zeros)
        a = LSTM<hidden_size={hidden}, direction="bidirectional">(steps, w, r, b, "", first, first)
        a_moved = Transpose<perm=[0,2,1,3]>(a)  a_flat = Reshape(a_moved, join)
        shape = Shape(second)  spread = Expand(zero, shape)  turned = Transpose<perm=[0,2,1]>(w2)
        c = LSTM<hidden_size={hidden}, direction="bidirectional">(
            a_flat, turned, r2, b2, "", second, spread)
        c_moved = Transpose<perm=[0,2,1,3]>(c)  c_flat = Reshape(c_moved, join)
        y = Transpose<perm=[1,0,2]>(c_flat)
        }}""",
        four=np.array([4]),
        hidden=np.array([hidden]),
        join=np.array([0, 0, -1]),
        zero=0.0,
        w2=second["w"].swapaxes(1, 2),
        r2=second["r"],
        b2=second["b"],
        **weights("LSTM", 2, hidden),
    )
