"""Test cases, comparisons and searches. Nothing here loads or builds an engine."""
