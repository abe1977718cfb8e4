"""A matrix product with constant weights, and its epilogue."""

from trtbuild.plugins.linear.linear import Linear

OPERATORS = (Linear,)
