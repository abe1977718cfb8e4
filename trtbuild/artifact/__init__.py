"""Manifests, bundles and fingerprints, as plain data."""
