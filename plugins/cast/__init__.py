"""Casts between integers, for a bundle's inputs and outputs of types that TensorRT lacks."""

from trtbuild.plugins.cast.integers import CastIntegers

OPERATORS = (CastIntegers,)
