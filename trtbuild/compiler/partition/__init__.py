"""A bundle's segments, and the ranges at their cuts."""
