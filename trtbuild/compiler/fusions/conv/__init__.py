"""Convolutions, and the NHWC regions around them."""
