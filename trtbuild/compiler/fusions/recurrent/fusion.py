"""Recurrent layers."""

from trtbuild.compiler.unit import Pass

fuse_recurrent = Pass("fuse-recurrent", lambda unit: None, lambda unit: False)
