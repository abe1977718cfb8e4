"""Our operators. This folder installs as `trtbuild.plugins`."""
