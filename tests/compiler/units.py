"""Run passes on a model, with no builder."""

import numpy as np

from trtbuild.artifact.backends import Backend
from trtbuild.compiler.normalise import normalise
from trtbuild.compiler.pipeline import PASSES, run_passes
from trtbuild.compiler.unit import Unit
from trtbuild.cpu.executor import Executor
from trtbuild.model.load import load_model
from trtbuild.options.build import BuildOptions
from trtbuild.shapes.ranges import Range


def unit_of(model, profile=None, *, backend=("tensorrt", "10.16"), lacks=True, **options):
    """For a bundle, from a normalised model."""
    options, backend = BuildOptions(**options), Backend(*backend)
    return Unit(model, profile or {}, options, backend, True, lambda kind: lacks)


def named(*names):
    return [each for each in PASSES if each.name in names]


def after_pass(name, feed, path="model.onnx", **options):
    """Run one pass, fail if the answers to `feed` change, and return the operators left."""
    normalise(model := load_model(path).ir)
    expected = Executor(model, literal=True).run(feed)
    profile = {key: Range.exactly(array.shape) for key, array in feed.items()}
    model = run_passes(unit_of(model, profile, **options), named(name)).model
    np.testing.assert_equal(Executor(model, literal=True).run(feed), expected)
    return [node.op_type for node in model.graph]
