"""INT8 and FP8 products, and the rounding of their inputs."""

from trtbuild.plugins.quantised.conv import QuantisedConv
from trtbuild.plugins.quantised.linear import QuantisedLinear
from trtbuild.plugins.quantised.rounding import Quantise, QuantisedPool

OPERATORS = (QuantisedLinear, QuantisedConv, Quantise, QuantisedPool)
