"""Layer norms, RMS norms and group norms, with the sums and lookups before them."""

from trtbuild.plugins.norm.embedding import Embedding
from trtbuild.plugins.norm.group import GroupNorm
from trtbuild.plugins.norm.norm import Norm

OPERATORS = (Norm, Embedding, GroupNorm)
