"""Rewrites of what the back end lacks into what it has."""
