"""Scatters with a reduction, and the operators that undo a pooling or an im2col."""

from trtbuild.plugins.scatter.col2im import Col2Im
from trtbuild.plugins.scatter.max_pool import MaxPool
from trtbuild.plugins.scatter.max_unpool import MaxUnpool
from trtbuild.plugins.scatter.scatter import ScatterElements, ScatterND

OPERATORS = (ScatterElements, ScatterND, Col2Im, MaxPool, MaxUnpool)
