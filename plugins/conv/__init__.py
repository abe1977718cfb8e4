"""Convolution with channels last, and what keeps a network in that layout."""

from trtbuild.plugins.conv.conv import Conv
from trtbuild.plugins.conv.excite import SqueezeExcite
from trtbuild.plugins.conv.excited import ExcitedConv
from trtbuild.plugins.conv.global_pool import GlobalPool
from trtbuild.plugins.conv.interpolate import Interpolate
from trtbuild.plugins.conv.join import JoinChannels
from trtbuild.plugins.conv.pool import Pool

OPERATORS = (Conv, Pool, JoinChannels, GlobalPool, SqueezeExcite, ExcitedConv, Interpolate)
