"""Attention blocks and their masks."""
