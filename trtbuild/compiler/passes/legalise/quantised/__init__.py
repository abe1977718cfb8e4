"""Quantised models, in their three forms."""
