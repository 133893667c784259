"""Kernels that test the harness itself: wrong ones, honest ones, and ones of known duration."""
