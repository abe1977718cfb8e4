"""Deformable convolution: a kernel samples the columns, and TensorRT multiplies them."""

from trtbuild.plugins.deform.columns import DeformColumns
from trtbuild.plugins.deform.mmcv import MmcvDeformConv, MmcvModulatedDeformConv

OPERATORS = (DeformColumns, MmcvDeformConv, MmcvModulatedDeformConv)
