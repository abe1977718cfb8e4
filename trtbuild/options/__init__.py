"""What can be asked of a build. Each option is one field; see `trtbuild.flags`."""
