"""Kernel traces, hardware counters, and the findings that follow from them."""
