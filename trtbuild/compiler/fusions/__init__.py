"""Regions of a graph that an operator of ours can replace, by family."""
