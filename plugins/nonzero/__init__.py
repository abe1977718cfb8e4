"""NonZero, from which Compress is made too."""

from trtbuild.plugins.nonzero.nonzero import NonZero

OPERATORS = (NonZero,)
