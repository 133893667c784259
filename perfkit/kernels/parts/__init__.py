"""What several operations share: checks of operands, tilings, generic kernels, and probes."""
