"""One operation a file: its reference and cost, then its kernels from simple to fast.

Each rung is a plain function of device arrays: `softmax.tuned(x, out, stream=None)`.
`parts/` holds what the operations share.
"""
