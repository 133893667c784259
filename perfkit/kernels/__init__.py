"""The built-in operations. Each has its reference and cost, then its kernels from simple to fast.

A variant is a plain function of device arrays: `softmax.tuned(x, out, stream=None)`. One whose name
ends in `_pdl` uses programmatic dependent launch (PDL): it starts while the previous launch ends.
`parts/` holds what the operations share.
"""
