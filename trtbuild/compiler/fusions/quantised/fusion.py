"""Quantised products."""

from trtbuild.compiler.unit import Pass

fuse_quantised = Pass("fuse-quantised", lambda unit: None, lambda unit: False)
fuse_quantising = Pass("fuse-quantising", lambda unit: None, lambda unit: False)
