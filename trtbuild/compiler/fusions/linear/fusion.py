"""Linear layers."""

from trtbuild.compiler.unit import Pass

fuse_linear = Pass("fuse-linear", lambda unit: None, lambda unit: False)
