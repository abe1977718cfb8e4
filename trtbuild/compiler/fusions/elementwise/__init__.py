"""What lies between kernels."""
