"""Quantised products in our own kernels, with their rounding done by the kernel before."""
