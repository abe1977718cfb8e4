"""The forms of Resize that TensorRT lacks."""

from trtbuild.plugins.resize.resize import Resize

OPERATORS = (Resize,)
