"""Run passes on a model, with no builder."""

from trtbuild.artifact.backends import Backend
from trtbuild.compiler.pipeline import PASSES
from trtbuild.compiler.unit import Unit
from trtbuild.options.build import BuildOptions


def unit_of(model, profile=None, *, backend=("tensorrt", "10.16"), lacks=True, **options):
    """For a bundle, from a normalised model."""
    options, backend = BuildOptions(**options), Backend(*backend)
    return Unit(model, profile or {}, options, backend, True, lambda kind: lacks)


def named(*names):
    return [each for each in PASSES if each.name in names]
