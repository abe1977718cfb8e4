"""Rewrites that put an operator of ours in the place of some nodes, one kind a file."""
