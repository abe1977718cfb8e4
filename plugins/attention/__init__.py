"""Scaled dot-product attention whose scores never reach memory."""

from trtbuild.plugins.attention.attention import Attention
from trtbuild.plugins.attention.rotary import Rotary

OPERATORS = (Attention, Rotary)
