"""TopK, exact for any K."""

from trtbuild.plugins.topk.topk import TopK

OPERATORS = (TopK,)
