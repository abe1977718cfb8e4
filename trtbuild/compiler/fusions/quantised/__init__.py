"""Quantised products."""
