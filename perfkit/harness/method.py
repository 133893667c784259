"""The version of the measuring method, which every run records."""

# A recording of another version is stale. Raise this when a change can move a time or alter what
# the gate decides. tests/test_method.py notices every change to the measuring code, and asks.
METHOD_VERSION = 2
