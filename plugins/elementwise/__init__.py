"""What lies between the dense kernels: views, and chains of elementwise nodes and layouts."""

from trtbuild.plugins.elementwise.chain import Chain
from trtbuild.plugins.elementwise.view import View

OPERATORS = (Chain, View)
