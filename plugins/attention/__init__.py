"""Scaled dot-product attention whose scores never reach memory."""

from trtbuild.plugins.attention.attention import Attention

OPERATORS = (Attention,)
