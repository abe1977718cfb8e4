"""The steps joined: collect, build, run, verify and bench."""
