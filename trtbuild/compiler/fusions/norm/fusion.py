"""Norms."""

from trtbuild.compiler.unit import Pass

fuse_norms = Pass("fuse-norms", lambda unit: None, lambda unit: False)
fuse_norm_inputs = Pass("fuse-norm-inputs", lambda unit: None, lambda unit: False)
