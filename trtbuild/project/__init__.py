"""trtbuild.toml, staleness, the engine cache, reports and exports."""
