"""Fused convolutions, and the channels-last layout around them."""
