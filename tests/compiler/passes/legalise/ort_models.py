"""Small models of ONNX Runtime's operators and of quantised ones, and the checks that they share."""

from dataclasses import dataclass, field

import numpy as np

import trtbuild
from tests import models
from tests.compiler.units import named, unit_of
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import run_passes
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.model.structure import all_nodes

_TYPES = {"float32": "float", "float64": "double"}


@dataclass
class Case:
    """`body` calls ONNX Runtime's domain `ms`. An axis on which the feeds differ is dynamic.

    `twin` is a body with the same answers, for one that ONNX Runtime does not run on a CPU.
    """

    body: str
    feeds: list
    weights: dict = field(default_factory=dict)
    outputs: str = "float y"
    opset: int = 17
    tolerance: float = 2e-6
    twin: str | None = None

    def save(self, body=None, path="model.onnx"):
        inputs = []
        for name, first in self.feeds[0].items():
            sizes = zip(*(feed[name].shape for feed in self.feeds), strict=True)
            dims = [str(n[0]) if len(set(n)) == 1 else "n" + "_".join(map(str, n)) for n in sizes]
            kind = _TYPES.get(first.dtype.name, first.dtype.name)
            inputs.append(f"{kind}{'[' + ','.join(dims) + ']' if dims else ''} {name}")
        outputs = self.outputs.replace(", ", ",").replace(" ", "[] ")
        body = (body or self.body).replace("ms.", "com.microsoft.")
        text = f"({', '.join(inputs)}) => ({outputs}) {{ {body} }}"
        return models.save(text, path, self.opset, **self.weights)

    def assert_answers(self, run, tolerance):
        original = Executor(load_model(self.save(self.twin, "twin.onnx")).ir, literal=True)
        for feed in self.feeds:
            results = run(feed)
            for name, want in original.run(feed).items():
                got = results[name]
                assert (got.shape, got.dtype) == (want.shape, want.dtype), name
                gap = np.linalg.norm(np.float64(got) - np.float64(want))
                assert gap <= tolerance * np.linalg.norm(np.float64(want)), name

    def legalised(self, magnitudes=None, **options):
        normalise(model := load_model(self.save()).ir)
        unit = unit_of(model, **{"backend": ("tensorrt-rtx", "1.6.1")} | options)
        unit.magnitudes = magnitudes
        return run_passes(unit, named("legalise-contrib", "legalise-quantised"))

    def check_rewrite(self):
        unit = self.legalised()
        kinds = {(node.domain, node.op_type) for node in all_nodes(unit.model.graph)}
        foreign = ("Quant", "QLinear", "Integer", "Simplified")
        assert not [k for domain, k in kinds if domain or any(word in k for word in foreign)]
        self.assert_answers(Executor(unit.model, literal=True).run, self.tolerance)
        return unit

    def build(self, output="m.engine", **options):
        """Build a stock plan, which is not shown the second feed."""
        data = [self.feeds[0], *self.feeds[2:]]
        return trtbuild.build(self.save(), output, data=data, **{"plugins": "none"} | options)

    def check_engine(self, precision, tolerance):
        self.build(precision=precision, check=False)
        with trtbuild.load("m.engine") as session:
            self.assert_answers(session.run, max(tolerance, self.tolerance))


SIZES = ((1, 3), (2, 6), (3, 9))


def feeds(**makers):
    """A feed for each batch and length. A maker is a function of those, or the further axes."""

    def make(maker, seed, b, s):
        return maker(b, s) if callable(maker) else models.noise(b, s, *maker, seed=seed + s)

    return [
        {name: np.asarray(make(maker, 100 * n, b, s)) for n, (name, maker) in enumerate(makers.items())}
        for b, s in SIZES
    ]  # fmt: skip


def weights(**shapes):
    return {
        name: models.noise(*np.atleast_1d(shape), seed=seed, scale=0.3)
        for seed, (name, shape) in enumerate(shapes.items(), 1000)
    }


def levels(dtype, *shape, low=None, high=None, seed=0):
    info = np.iinfo(dtype)
    ends = info.min if low is None else low, info.max if high is None else high
    return np.random.default_rng(seed).integers(*ends, shape, dtype, endpoint=True)
