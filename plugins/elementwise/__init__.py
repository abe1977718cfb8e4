"""What lies between the dense kernels: views, and chains of elementwise nodes and layouts."""

from trtbuild.plugins.elementwise.view import View

OPERATORS = (View,)
